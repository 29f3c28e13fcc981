#!/usr/bin/env bats
# The RPM packages in dist/rpm. They are built on Debian, so they are only inspected.

bats_require_minimum_version 1.5.0

setup() { cd "$BATS_TEST_DIRNAME/../../dist/rpm" || return; }

@test "the plugin requires this release of Slurm" {
    release=$(slurmd -V | grep -o '[0-9]\+\.[0-9]\+')
    run -0 rpm -qp --requires rng-ckpt-slurm-[0-9]*.rpm
    [[ $output == *"slurm >= $release"* && $output == *"slurm < $release.99"* ]]
}

@test "the snippet names the plugin where the package puts it, and is kept across upgrades" {
    run -0 rpm -qp --configfiles rng-ckpt-slurm-[0-9]*.rpm
    [[ $output == /etc/slurm/plugstack.conf.d/rng-ckpt.conf ]]
    plugin=$(rpm2archive - <rng-ckpt-slurm-[0-9]*.rpm | tar -xzO ".$output" | sed -n 's/^optional //p')
    rpm -qpl rng-ckpt-slurm-[0-9]*.rpm | grep -qxF "${plugin:?}"
}

@test "unpacked, the command runs and the Python package finds its library" {
    for package in *.rpm; do rpm2archive - <"$package" | tar -xz -C "$BATS_TEST_TMPDIR"; done
    cd "$BATS_TEST_TMPDIR"
    usr/bin/rng-ckpt --version
    RNGCKPT_DIR=state PYTHONPATH=usr/share/rng-ckpt/python python3 -c 'import rngckpt; rngckpt.save(None, 7)'
    run -0 usr/bin/rng-ckpt verify state
    [[ $output == *"step 7"* ]]
}
