# shellcheck shell=bash disable=SC2154

# shellcheck source=scripts/lib/image.sh
source "$root/scripts/lib/image.sh"

dev_container() {
    local wanted=trixie
    if [[ ${1:-} == --base ]]; then
        wanted=${2:-}
        [[ $wanted ]] || die "--base needs a Debian suite or an image"
        shift 2
    fi
    case ${1:-} in
    "" | test) ;;
    exec) (($# > 1)) || die "container exec needs a command" ;;
    *) die "container takes [--base SUITE|IMAGE], and then test, exec CMD... or nothing" ;;
    esac
    choose_engine
    choose_base "$wanted"
    build_image cluster
    if [[ ${1:-} == test ]]; then
        run_image --entrypoint tini "$image" -- ./dev test "${2:-cluster}" "${@:3}" </dev/null
    else
        run_image "$image" "${@:2}"
    fi
}
