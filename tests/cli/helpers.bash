# shellcheck shell=bash disable=SC2154
# Shared by the tests that need the installed tree but no cluster. Each runs in a copy of the golden files.

bats_require_minimum_version 1.5.0
source_root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# shellcheck source=tests/assertions.bash
source "$source_root/tests/assertions.bash"

setup() {
    cp -r "$source_root/tests/golden/v1/." "$BATS_TEST_TMPDIR"
    chmod -R u+w "$BATS_TEST_TMPDIR"
    cd "$BATS_TEST_TMPDIR" || return
}

need_driver() {
    local flags
    PATH=$BATS_RUN_TMPDIR:$PATH
    read -ra flags < <(pkg-config --cflags --libs rngckpt)
    [[ -x $BATS_RUN_TMPDIR/driver ]] || cc -o "$BATS_RUN_TMPDIR/driver" "$source_root/tests/programs/driver.c" "${flags[@]}"
}
