# shellcheck shell=bash disable=SC2154
# The test suites. Each installs what it needs.

# shellcheck source=scripts/package.sh
source "$root/scripts/package.sh"

sanitizers=(-O1 -g -fno-omit-frame-pointer '-fsanitize=address,undefined' -fno-sanitize-recover=all)

# Tests that are tagged or marked `full` run only under `./dev test full`.
full=

run_bats() {
    if [[ $full ]]; then bats --timing "$@"; else bats --timing --filter-tags '!full' "$@"; fi
}

check_in() {
    quietly "check-$1" make -C "$build/$1" -j"$(nproc)" check VERBOSE=1
    grep -h '^\[  PASSED  \]' "$build/$1"/tests/unit/*.log
}

suite_unit() {
    build_and_install
    check_in release
}

# The unit tests and the command line's tests again, under ASan and UBSan.
suite_sanitize() {
    need_build_packages
    need_packages bats jq zip
    configured sanitize --disable-shared --enable-static --without-slurm --enable-werror CFLAGS="${sanitizers[*]}"
    check_in sanitize
    PATH=$build/sanitize/cli:$PATH ASAN_OPTIONS=exitcode=99 UBSAN_OPTIONS=exitcode=99 \
        bats "$root"/tests/cli/{commands,variants}.bats
}

# FUZZ_RUNS and FUZZ_SEED make it longer or different.
suite_fuzz() {
    local flags target
    need_build_packages
    need_packages clang libclang-rt-dev
    configured fuzz --disable-shared --enable-static --without-slurm CC=clang \
        CFLAGS="${sanitizers[*]} -fsanitize=fuzzer-no-link"
    quietly fuzz make -C "$build/fuzz" -j"$(nproc)" lib/libcore.la plugin/liblogic.la
    read -ra flags < <(pkg-config --cflags --libs jansson nettle)
    for target in files option; do
        quietly fuzz clang "${sanitizers[@]}" -fsanitize=fuzzer -D_GNU_SOURCE -I"$root/lib/include" -iquote "$root/lib" \
            -iquote "$root/plugin" -o "$build/fuzz/$target" "$root/tests/fuzz/$target.c" \
            "$build"/fuzz/{plugin/.libs/liblogic.a,lib/.libs/libcore.a} "${flags[@]}"
        rm -rf "$build/fuzz/corpus" && mkdir "$build/fuzz/corpus"
        quietly "fuzz-$target" "$build/fuzz/$target" -seed="${FUZZ_SEED:-1}" -runs="${FUZZ_RUNS:-100000}" -max_len=8192 \
            -timeout=60 -dict="$root/tests/fuzz/words.dict" -artifact_prefix="$build/fuzz/" "$build/fuzz/corpus" \
            "$root/tests/golden/v1"
        echo "$target: $(tail -n 1 "$build/fuzz-$target.log")"
    done
}

suite_dist() {
    build_and_install
    quietly distcheck make -C "$build/release" -j"$(nproc)" distcheck CFLAGS=-O0
    tail -n 3 "$build/distcheck.log"
}

suite_cli() {
    need_packages bats jq zip strace binutils
    build_and_install
    (use_prefix "$prefix" && run_bats "$root/tests/cli")
}

# Files of tests/cluster that need Python.
python_bats=("$root"/tests/cluster/{lightning,launchers,resume,unedited}.bats)

suite_cluster() {
    local file files=()
    need_packages bats jq python3 g++ gfortran libgsl-dev libopenmpi-dev openmpi-bin mpich libmpich-dev
    for file in "$root"/tests/cluster/*.bats; do
        [[ " ${python_bats[*]} " == *" $file "* ]] || files+=("$file")
    done
    with_cluster run_bats "${files[@]}"
}

# A cluster whose nodes are separate hosts.
suite_network() {
    if ! unshare --net --mount --uts true 2>/dev/null; then
        [[ ! ${CI:-} ]] || die "the network suite must be allowed to make namespaces"
        say "Nodes on separate hosts are not tested: making their namespaces needs root"
        return
    fi
    need_packages bats iproute2 # the private network reaches no mirror
    need_build_packages
    need_cluster_packages
    # shellcheck disable=SC2016
    "$root/etc/cluster/private-network" run 4 bash -euo pipefail -c \
        'source "$1/scripts/lib/common.sh"; source "$1/scripts/test.sh"; full=$2; with_cluster run_bats "$1/tests/network"' \
        - "$root" "$full"
}

# run_pytest PYTHON FOLDER [OPTION...]
run_pytest() {
    local marks="not full"
    [[ ! $full ]] || marks=
    build_and_install
    env -C "$root" PATH="$prefix/bin:$PATH" PYTHONPATH="$root/python" RNGCKPT_LIBRARY="$prefix/lib/librngckpt.so.0" \
        OMP_NUM_THREADS=1 RNGCKPT_TEST_FULL="$full" \
        "$1" -m pytest -q --numprocesses=logical --maxprocesses=4 -m "$marks" "${@:3}" "tests/$2"
}

suite_python() {
    need_python
    run_pytest "$(test_python)" python
}

# Scripts that never name rng-ckpt, and those for Trainer also on Transformers 4. The loggers need a Python of their own.
suite_unedited() {
    need_python
    run_pytest "$(test_python)" unedited
    PYTHON=$(test_python) "$root/tests/cuda/run" lazy # a second type of device, which needs no GPU
    [[ ! ${RNGCKPT_PYTHON:-} ]] || return 0
    make_python transformers4
    RNGCKPT_TEST_ABSENT="lightning torchdata" run_pytest "$cache/python-transformers4/bin/python" unedited/test_trainer.py
    [[ $full ]] || return 0
    make_python loggers
    run_pytest "$cache/python-loggers/bin/python" loggers
}

# Loops with no checkpoint code, each start a process of its own.
suite_snapshots() {
    need_python
    run_pytest "$(test_python)" snapshots
}

# The oldest supported Python and Lightning. The full set has the quick tests of the tested Python, and all snapshots.
suite_oldest() {
    if [[ ${RNGCKPT_PYTHON:-} ]] || ! conda_tool >/dev/null; then
        [[ ! ${CI:-} || ${RNGCKPT_PYTHON:-} ]] || die "testing the oldest supported Python needs micromamba or conda"
        say "Python 3.9 with Lightning 2.2 is not tested: that needs micromamba or conda, and no RNGCKPT_PYTHON"
        return
    fi
    make_python oldest
    local some=(-k "test_golden or newest_checkpoint or test_tree or test_writer or test_generators")
    [[ ! $full ]] || some=()
    full='' run_pytest "$cache/python-oldest/bin/python" python "${some[@]}"
    [[ $full ]] || some=(-k "epochs_end or test_golden or test_harmless")
    RNGCKPT_TEST_ABSENT="accelerate transformers lightning torchdata fsdp2" \
        full='' run_pytest "$cache/python-oldest/bin/python" unedited "${some[@]}"
    [[ $full ]] || return 0
    RNGCKPT_TEST_ABSENT="accelerate lightning fsdp2" run_pytest "$cache/python-oldest/bin/python" snapshots -k "not compiled"
}

# The newest PyTorch, and the newest Python. conda-forge has no build of the one for the other.
suite_newest() {
    local name folder
    if [[ ${RNGCKPT_PYTHON:-} ]] || ! conda_tool >/dev/null; then
        say "Python 3.13 and 3.14 are not tested: that needs micromamba or conda, and no RNGCKPT_PYTHON"
        return
    fi
    for name in newest python314; do
        make_python "$name"
        for folder in python unedited snapshots; do
            RNGCKPT_TEST_ABSENT="transformers torchdata" full='' run_pytest "$cache/python-$name/bin/python" "$folder"
        done
    done
}

# Frames on each CPython that is supported. They need no package, and the quick run has its two Pythons anyway.
suite_frames() {
    local python pythons version
    need_python
    pythons=("$(test_python)")
    if [[ ! ${RNGCKPT_PYTHON:-} ]] && conda_tool >/dev/null; then
        for version in oldest ${full:+3.10 3.11 3.13 3.14}; do
            make_python "$version"
            pythons+=("$cache/python-$version/bin/python")
        done
    fi
    for python in "${pythons[@]}"; do
        "$python" --version
        PYTHONPATH="$root/python" "$python" -X dev -W ignore -m unittest discover -s "$root/tests/frames"
    done
}

# The newest releases of the frameworks, in place of the pinned ones.
suite_latest() {
    make_python latest
    run_pytest "$cache/python-latest/bin/python" python
    run_pytest "$cache/python-latest/bin/python" unedited
}

# Python jobs on the local cluster.
suite_jobs() {
    need_packages bats jq
    need_python
    with_cluster run_bats "${python_bats[@]}"
}

suite_wheel() {
    make_wheel
    with_cluster run_bats "$root/tests/packaging/wheel.bats"
}

dev_test() {
    local suite suites start
    if [[ ${1:-} == full ]]; then
        full=1
        shift
    fi
    suites=("$@")
    (($#)) || suites=(unit sanitize fuzz ${full:+dist} cli cluster network frames python unedited snapshots oldest ${full:+newest} jobs wheel)
    for suite in "${suites[@]}"; do
        declare -F "suite_$suite" >/dev/null || die "there is no suite $suite; see ./dev --help"
    done
    for suite in "${suites[@]}"; do
        say "Suite: $suite"
        start=$SECONDS
        "suite_$suite"
        say "Suite $suite passed in $((SECONDS - start)) s"
    done
}
