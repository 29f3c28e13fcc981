# shellcheck shell=bash disable=SC2154
# Building with autotools, each variant in its own folder under build/.

# configured NAME [ARGUMENT...]: make sure that build/NAME has a Makefile.
configured() {
    if [[ ! -x $root/configure ]]; then
        mkdir -p "$root/build-aux/m4"
        quietly autoreconf autoreconf --install "$root"
    fi
    mkdir -p "$build/$1"
    [[ -f $build/$1/Makefile ]] || quietly configure env -C "$build/$1" "$root/configure" "${@:2}"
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
