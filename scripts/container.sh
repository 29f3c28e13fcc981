# shellcheck shell=bash disable=SC2154

# shellcheck source=scripts/lib/image.sh
source "$root/scripts/lib/image.sh"

dev_container() {
    local wanted
    read_base_option "$@"
    [[ ${1:-} != --base ]] || shift 2
    case ${1:-} in
    "" | test) ;;
    exec) (($# > 1)) || die "container exec needs a command" ;;
    *) die "container takes [--base SUITE|IMAGE], and then test, exec CMD... or nothing" ;;
    esac
    choose_engine
    choose_base "$wanted"
    if [[ ${1:-} == test ]]; then
        build_image tests
        run_image "$image" ./dev test "${2:-cluster}" "${@:3}" </dev/null
    else
        build_image cluster
        run_image "$image" "${@:2}"
    fi
}
