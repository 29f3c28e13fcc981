# shellcheck shell=bash disable=SC2154
# Each kind of package is built into dist/, and then tested by its file in tests/packaging.

# shellcheck source=scripts/lib/image.sh
source "$root/scripts/lib/image.sh"

dist=$root/dist

# Sets `tarball`.
make_tarball() {
    [[ ! ${tarball:-} ]] || return 0
    build_and_install
    say "Making the tarball"
    rm -f "$build"/release/rng-ckpt-*.tar.gz "$dist"/rng-ckpt-*.tar.gz
    quietly dist make -C "$build/release" dist
    mv "$build"/release/rng-ckpt-*.tar.gz "$dist"
    tarball=$(echo "$dist"/rng-ckpt-*.tar.gz)
}

package_tarball() {
    need_packages bats man-db python3
    make_tarball
    with_cluster bats "$root/tests/packaging/tarball.bats"
}

make_wheel() {
    need_build_packages
    need_packages bats git jq
    need_python
    say "Making the wheel"
    mkdir -p "$dist"
    rm -f "$dist"/*.whl
    quietly wheel "$(test_python)" -m pip wheel --no-index --no-build-isolation --wheel-dir "$dist" "$root"
}

package_wheel() {
    make_wheel
    with_cluster bats "$root/tests/packaging/wheel.bats"
}

# From the tarball, so that a file which is missing from it shows.
run_packager() { run_image "$image" bash -c "$(<"$root/etc/packaging/build")" build "$1" <"$tarball" | tar -x -C "$dist/$1"; }

# make_packages deb|rpm: into dist/deb or dist/rpm. Leaves `image` at the one that they were built in.
make_packages() {
    make_tarball
    choose_engine
    choose_base "$wanted"
    build_image tools
    build_image packager etc/packaging/Containerfile "$flavour"
    say "Making the packages in dist/$1"
    rm -rf "${dist:?}/$1"
    mkdir "$dist/$1"
    quietly "$1" run_packager "$1"
}

package_deb() {
    need_python
    make_packages deb
    build_image slurm
    build_image installed etc/packaging/Containerfile "$flavour"
    run_image "$image" bats tests/packaging/deb.bats </dev/null
}

package_rpm() {
    make_packages rpm
    run_image --volume "$root:/source:ro" "$image" bats /source/tests/packaging/rpm.bats </dev/null
}

dev_package() {
    local wanted kind tarball=
    read_base_option "$@"
    [[ ${1:-} != --base ]] || shift 2
    (($#)) || set -- tarball wheel deb rpm
    for kind; do
        [[ $kind =~ ^(tarball|wheel|deb|rpm)$ ]] || die "there is no package $kind; use tarball, wheel, deb or rpm"
    done
    mkdir -p "$dist"
    for kind; do
        "package_$kind"
    done
    say "The packages are in $dist"
}
