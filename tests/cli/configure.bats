#!/usr/bin/env bats

load helpers

@test "configure names every missing dependency at once" {
    PKG_CONFIG_LIBDIR=$PWD PKG_CONFIG_PATH="" run -1 "$source_root/configure" --with-slurm="$PWD/none"
    for name in libjansson-dev nettle-dev libpmix-dev none/include/slurm/spank.h libcmocka-dev; do says "$name"; done
}
