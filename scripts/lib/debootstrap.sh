# shellcheck shell=bash disable=SC2154
# Images of this machine's own Debian suite, in which what was built here runs. They are kept in the user's cache.

# shellcheck source=scripts/lib/image.sh
source "$root/scripts/lib/image.sh"

# need_image NAME MAKER: sets `image` to a folder that `MAKER DIR SUITE MIRROR [MMDEBSTRAP OPTION...]` has filled, as root.
need_image() {
    local suite mirror line lock options=()
    grep -qsx ID=debian /etc/os-release || die "the $1 image can be made only on Debian"
    suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    image=$cache/$1-$suite-$(sha256sum <"$2" | cut -c1-8)
    [[ ! -d $image ]] || return 0
    need_packages mmdebstrap
    [[ $(debian_mirror) ]] || quietly apt as_root apt-get update
    mirror=$(debian_mirror)
    [[ $mirror ]] || die "apt knows no Debian mirror"
    while read -r line; do
        options+=(--aptopt="$line")
    done < <(apt-config dump | grep -iE '^Acquire::(Check-Valid-Until|Check-Date|https?::Proxy) ')
    mkdir -p "$cache"
    exec {lock}<"$cache"
    flock "$lock"
    if [[ ! -d $image ]]; then
        say "Making $image, which takes a few minutes"
        as_root rm -rf --one-file-system "$image.new"
        mkdir "$image.new"
        quietly "$1-image" as_root nice "$2" "$image.new" "$suite" "$mirror" "${options[@]}"
        mv "$image.new" "$image"
    fi
    exec {lock}<&-
}
