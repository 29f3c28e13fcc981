# shellcheck shell=bash disable=SC2154
# Compiler warnings are errors in every build that ./dev makes; the rest is here.

sources() { git ls-files --cached --others --exclude-standard -- "$@"; }

lint_c() {
    local flags mpi
    need_build_packages
    need_packages clang-format clang-tidy libgsl-dev libopenmpi-dev g++
    configured release --prefix="$prefix" --enable-werror
    say "clang-format"
    sources '*.c' '*.h' '*.cpp' '*.hpp' | xargs clang-format --dry-run --Werror
    say "clang-tidy"
    make -s -C "$build/release" Makefile >/dev/null
    mapfile -t flags < <(make -s -C "$build/release" print-flags)
    read -ra mpi < <(pkg-config --cflags ompi-c | sed 's/-I/-isystem/g')
    sources '*.c' | xargs -P "$(nproc)" -I{} clang-tidy --quiet {} -- -std=c11 "${flags[@]}" "${mpi[@]}" 2>&1 |
        { grep -v ' generated\.$' || true; }
    sources '*.cpp' | xargs -I{} clang-tidy --quiet {} -- -Ilib/include 2>&1 | { grep -v ' generated\.$' || true; }
}

lint_shell() {
    need_packages shellcheck
    say "shellcheck"
    { sources '*.sh' '*.bash' '*.bats' && git grep -lE '^#!/(usr/bin/env |bin/)(ba)?sh' -- ':!*.md' ':!*.py'; } |
        sort -u | xargs shellcheck --external-sources
}

lint_python() {
    need_python
    say "ruff and mypy"
    "$(test_python)" -m ruff check
    "$(test_python)" -m ruff format --check
    "$(test_python)" -m mypy
}

# ./dev lint [c] [shell] [python]
dev_lint() {
    local language languages=("$@")
    (($#)) || languages=(c shell python)
    need_packages git
    cd "$root" || exit
    for language in "${languages[@]}"; do
        declare -F "lint_$language" >/dev/null || die "lint takes c, shell or python"
        "lint_$language"
    done
}
