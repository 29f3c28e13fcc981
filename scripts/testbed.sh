# shellcheck shell=bash disable=SC2154
# A cluster of virtual machines, with cgroups and NFS. Like the local cluster it lives in a temporary folder, to which
# build/testbed is a link, and runs a copy of build/prefix.

# shellcheck source=scripts/lib/debootstrap.sh
source "$root/scripts/lib/debootstrap.sh"

testbed_link=$build/testbed
testbed_tool=$root/etc/testbed/machines

# The machines have no compiler.
testbed_programs=(tests/programs/driver.c examples/c/monte_carlo.c examples/c/marks.c)

# testbed_install SHARE: what the machines copy into /opt and /etc when they start.
testbed_install() {
    local file opt=/opt/rng-ckpt
    mkdir -p "$1/opt" "$1/etc/slurm"
    cp -a "$prefix" "$1$opt"
    mkdir "$1$opt/programs"
    for file in "${testbed_programs[@]}"; do
        cc -O1 -o "$1$opt/programs/$(basename "$file" .c)" "$root/$file" -I"$prefix/include" -L"$prefix/lib" \
            -Wl,-rpath,$opt/lib -lrngckpt
    done
    plugstack_line $opt >"$1/etc/slurm/plugstack.conf"
    chmod -R a+rX "$1"
}

# testbed_up NODES [OWNER]
testbed_up() {
    local dir image
    [[ $1 =~ ^[2-9]$ ]] || die "NODES is $1; give a number from 2 to 9"
    [[ ! $slurm_prefix ]] || die "the test bed runs Debian's Slurm; unset RNGCKPT_SLURM"
    [[ $(uname -m) == x86_64 ]] || die "the test bed needs an x86-64 machine"
    need_packages qemu-system-x86 openssh-client socat e2fsprogs
    need_image testbed "$root/etc/testbed/make-image"
    build_and_install
    testbed_down
    dir=$(mktemp -d /tmp/rng-ckpt-testbed.XXXXXX)
    ln -sfn "$dir" "$testbed_link"
    testbed_install "$dir/share"
    say "Starting a head machine and $1 nodes in $dir"
    if ! (umask 022 && "$testbed_tool" start "$dir" "$image" "$@"); then
        testbed_down
        die "the test bed did not start"
    fi
}

testbed_down() {
    local dir
    dir=$(readlink "$testbed_link") || return 0
    if [[ -d $dir ]]; then
        say "Stopping the test bed in $dir"
        "$testbed_tool" stop "$dir"
        rm -rf "$dir"
    fi
    rm -f "$testbed_link"
}

testbed_exec() {
    local dir
    if ! dir=$(readlink "$testbed_link") || ! "$testbed_tool" alive "$dir"; then
        die "no test bed is running; start one with ./dev testbed up"
    fi
    "$testbed_tool" exec "$dir" "$@"
}

# testbed_test [BATS OPTION...]: on machines of its own, which are stopped however that ends.
testbed_test() {
    testbed_link=$build/testbed.$$
    trap testbed_down EXIT
    trap 'exit 130' INT TERM HUP
    testbed_up 2 $$
    # bash runs a trap at once only while it is in `wait`.
    testbed_exec bats --timing "$@" /src/tests/testbed &
    wait $!
}

dev_testbed() {
    case ${1:-test} in
    test) testbed_test "${@:2}" ;;
    up) testbed_up "${2:-2}" ;;
    down) testbed_down ;;
    exec) testbed_exec "${@:2}" ;;
    *) die "testbed takes test, up, exec or down" ;;
    esac
}
