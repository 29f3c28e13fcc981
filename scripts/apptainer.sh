# shellcheck shell=bash disable=SC2154
# Jobs inside Apptainer, on the local cluster. The image is a folder, so nothing needs a loop device or FUSE.

# shellcheck source=scripts/lib/debootstrap.sh
source "$root/scripts/lib/debootstrap.sh"

need_apptainer() {
    local tool
    [[ ! -e $cache/apptainer/.installed ]] || return 0
    tool=$(conda_tool) || die "installing Apptainer needs micromamba or conda"
    say "Installing Apptainer into $cache/apptainer"
    rm -rf "$cache/apptainer"
    quietly apptainer "$tool" create -y -p "$cache/apptainer" --override-channels -c conda-forge apptainer
    touch "$cache/apptainer/.installed"
}

# apptainer_image BASE DIR: BASE with the C library and the wheel, as a user would build it. The test Python is too large
# to copy, so the tests mount it at /opt/python.
apptainer_image() {
    local python
    python=$(test_python)
    quietly apptainer apptainer build --disable-cache --sandbox "$2" "$1/tree"
    mkdir "$2/opt/python"
    cp -P "$prefix"/lib/librngckpt.so* "$2/usr/lib"
    cc -O1 -o "$2/usr/local/bin/driver" "$root/tests/programs/driver.c" -I"$prefix/include" -L"$prefix/lib" -lrngckpt
    quietly wheel "$python" -m pip install --no-index --no-deps --no-build-isolation --target "$2/opt/site" "$root"
    # shellcheck disable=SC2016
    echo 'export PATH=/opt/python/bin:$PATH PYTHONPATH=/opt/site OMP_NUM_THREADS=1' >"$2/.singularity.d/env/90-environment.sh"
}

apptainer_tests() {
    local python
    python=$(test_python)
    say "Making the image"
    apptainer_image "$1" "$RNGCKPT_CLUSTER/image"
    PYTHON_PREFIX=${python%/bin/*} bats --timing "${@:2}" "$root/tests/apptainer"
}

# ./dev apptainer [BATS OPTION...]
dev_apptainer() {
    local image python
    need_packages bats
    need_python
    python=$(test_python)
    [[ -d ${python%/bin/*}/conda-meta ]] || die "only a conda Python runs inside the image, and $python is not one"
    need_apptainer
    PATH=$PATH:$cache/apptainer/bin
    need_image apptainer "$root/tests/apptainer/make-image"
    with_cluster apptainer_tests "$image" "$@"
}
