#!/usr/bin/env bats
# shellcheck disable=SC2154
# The Debian packages. This runs as root in a container with only Slurm, where they were installed by the
# guide's commands. The last test removes them.

bats_require_minimum_version 1.5.0
load guide

root=$BATS_TEST_DIRNAME/../..
cluster=/tmp/cluster
export SLURM_CONF=$cluster/slurm.conf

setup_file() {
    mkdir -m 755 "$cluster"
    echo "include /etc/slurm/plugstack.conf" >"$cluster/plugstack.conf"
    "$root/etc/cluster/local-cluster" start "$cluster" 4
}

teardown_file() { "$root/etc/cluster/local-cluster" stop "$cluster"; }

setup() { cd ~user || return; }

# as_user SCRIPT
as_user() { setpriv --reuid=user --regid=user --init-groups env HOME="$PWD" USER=user root="$root" bash -ec "$1"; }

@test "the guide's check passes" {
    # shellcheck disable=SC2016
    run -0 as_user 'source "$root/tests/packaging/guide.bash"; follow Check'
    [[ $output == *"ok    run"* && $output != *warn* ]]
}

@test "the plugin depends on this release of Slurm" {
    release=$(scontrol --version | grep -o '[0-9]\+\.[0-9]\+')
    # shellcheck disable=SC2016
    run -0 dpkg-query -W -f '${Depends}' rng-ckpt-slurm
    [[ $output == *"basic-plugins (>= $release)"*"basic-plugins (<< $release.99)"* ]]
}

@test "the demo's Lightning job, requeued, ends with the same bits, and without the flag it does not" {
    # shellcheck disable=SC2016
    run -0 as_user 'source "$root/scripts/lib/common.sh"; source "$root/scripts/demo.sh"
        export DEMO_PYTHON=$RNGCKPT_PYTHON OMP_NUM_THREADS=1
        demo_lightning; echo "$table"; ((${#surprises[@]} == 0))'
    [[ $output == *reference*identical*differs* ]]
}

@test "after their removal Slurm works without a word, and a purge leaves nothing" {
    packages=(rng-ckpt-slurm rng-ckpt librngckpt-dev librngckpt0)
    RNGCKPT_DIR=state PYTHONPATH=/usr/share/rng-ckpt/shim python3 -c 'import rngckpt_start as s; s.load("rngckpt")'
    dpkg --remove "${packages[@]}"
    run -0 as_user 'srun -N2 echo ran'
    [[ $output == $'ran\nran' ]]
    run ! as_user 'srun --rng-ckpt true'
    dpkg --purge rng-ckpt-slurm
    run -0 find /etc /usr -iname '*rng*ckpt*'
    [[ -z $output ]]
}
