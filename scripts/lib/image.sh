# shellcheck shell=bash disable=SC2154
# Building and running container images, with podman or docker.

# Sets the arrays `engine` (the command) and `engine_limits`.
choose_engine() {
    local name=${RNGCKPT_ENGINE:-}
    if [[ ! $name ]]; then
        name=podman
        # A docker client can be installed with no engine behind it, so on Debian it is the daemon that counts.
        if ! command -v podman >/dev/null && { command -v dockerd || ! command -v dpkg-query; } >/dev/null; then
            name=docker
        fi
    fi
    [[ $name =~ ^(podman|docker)$ ]] || die "RNGCKPT_ENGINE is $name; use podman or docker"
    [[ $name == docker ]] || command -v podman >/dev/null || need_packages podman runc uidmap
    command -v "$name" >/dev/null || die "$name is not installed; the container needs podman or docker"
    engine=("$name")
    # crun, podman's first choice, fails where cgroups v1 and v2 are both mounted.
    if [[ $name == podman && -d /sys/fs/cgroup/unified ]]; then
        need_packages runc
        engine+=(--runtime runc)
    fi
    # An engine's own defaults can be above what this machine allows, or so high that Slurm spends seconds closing files.
    engine_limits=(--ulimit nofile=4096:4096 --ulimit nproc=4096:4096)
}

# read_base_option [--base SUITE|IMAGE] ...: sets `wanted`.
read_base_option() {
    wanted=trixie
    [[ ${1:-} != --base ]] || wanted=${2:-}
    [[ $wanted ]] || die "--base needs a Debian suite or an image"
}

# The mirror from which this machine gets Debian, if it does.
debian_mirror() {
    command -v apt-get >/dev/null || return 0
    # shellcheck disable=SC2016
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

# choose_base SUITE|IMAGE: sets `base` to an image, and `flavour` to a word for tags. A suite's image is made from this
# machine's Debian mirror, so that no registry is needed.
choose_base() {
    local mirror line options=()
    flavour=${1//[^A-Za-z0-9_.]/-}
    base=$1
    [[ $1 =~ ^[a-z]+$ ]] || return 0
    base=localhost/rng-ckpt-base:$1
    ! "${engine[@]}" image inspect "$base" >/dev/null 2>&1 || return 0
    if ! grep -qsx ID=debian /etc/os-release; then
        base=debian:$1
        return
    fi
    need_packages mmdebstrap
    [[ $(debian_mirror) ]] || quietly apt as_root apt-get update
    mirror=$(debian_mirror)
    [[ $mirror ]] || die "apt knows no Debian mirror; name an image, as in --base debian:$1"
    # What apt needs here to reach the mirror, it needs in the image too.
    while read -r line; do
        options+=(--aptopt="$line")
    done < <(apt-config dump | grep -iE '^Acquire::(Check-Valid-Until|Check-Date|https?::Proxy) ')
    say "Making a base image of Debian $1"
    quietly base mmdebstrap --variant=minbase --dpkgopt=force-unsafe-io "${options[@]}" "$1" "$build/base.tar" "$mirror"
    quietly import "${engine[@]}" import "$build/base.tar" "$base"
    rm "$build/base.tar"
}

# build_image STAGE [FILE FROM]: sets `image`. The default is a stage of etc/container/Containerfile on `base`.
build_image() {
    image=localhost/rng-ckpt-$1:$flavour
    say "Building $image"
    quietly "image-$1" "${engine[@]}" build --network=host "${engine_limits[@]}" --build-arg BASE="${3:-$base}" \
        --target "$1" --tag "$image" --file "$root/${2:-etc/container/Containerfile}" "$root"
}

# run_image [OPTION...] IMAGE [CMD...]. The image has no PyTorch, so it borrows the test Python if that is a conda
# environment, which runs on any distribution.
run_image() {
    local options=() python
    python=$(test_python)
    if [[ -d ${python%/bin/*}/conda-meta ]]; then
        options+=(--volume "${python%/bin/*}:/opt/python:ro" --env RNGCKPT_PYTHON=/opt/python/bin/python)
    fi
    [[ ! -t 0 || ! -t 1 ]] || options+=(--tty)
    "${engine[@]}" run --rm --interactive --network=none --hostname=localhost --shm-size=1g "${engine_limits[@]}" \
        --env CI "${options[@]}" "$@"
}
