# shellcheck shell=bash disable=SC2154
# Building with autotools, each variant in its own folder under build/.

# RNGCKPT_SLURM is the prefix of a Slurm to use in place of the system's. A plugin fits only one release, so that Slurm
# gets a build folder of its own.
slurm_prefix=${RNGCKPT_SLURM:+$(realpath -m "$RNGCKPT_SLURM")}
if [[ $slurm_prefix ]]; then
    [[ -x $slurm_prefix/sbin/slurmd ]] || die "RNGCKPT_SLURM is $RNGCKPT_SLURM, which has no sbin/slurmd"
    build=$build/slurm-$(echo "$slurm_prefix $("$slurm_prefix/sbin/slurmd" -V)" | sha256sum | cut -c1-8)
    prefix=$build/prefix
    PATH=$slurm_prefix/bin:$slurm_prefix/sbin:$PATH
fi

# configured NAME [ARGUMENT...]: make sure that build/NAME has a Makefile.
configured() {
    if [[ ! -x $root/configure ]]; then
        mkdir -p "$root/build-aux/m4"
        quietly autoreconf autoreconf --install "$root"
    fi
    mkdir -p "$build/$1"
    [[ -f $build/$1/Makefile ]] ||
        quietly configure env -C "$build/$1" "$root/configure" ${slurm_prefix:+"--with-slurm=$slurm_prefix"} "${@:2}"
}

build_and_install() {
    need_build_packages
    say "Building"
    configured release --prefix="$prefix" --enable-werror
    quietly make make -C "$build/release" -j"$(nproc)" install
}

# use_prefix DIR: put an installed tree and the test Python on this shell's paths.
use_prefix() {
    local python
    python=$(test_python)
    export PATH=$1/bin:${python%/*}:$PATH
    export PKG_CONFIG_PATH=$1/lib/pkgconfig${PKG_CONFIG_PATH:+:$PKG_CONFIG_PATH}
    export LD_LIBRARY_PATH=$1/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$1/share/rng-ckpt/python
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
}
