# shellcheck shell=bash

dev_cluster() {
    case ${1:-} in
    up) cluster_up "${2:-4}" ;;
    down) cluster_down ;;
    exec)
        (($# > 1)) || die "cluster exec needs a command"
        cluster_enter
        exec "${@:2}"
        ;;
    *) die "cluster takes up, exec or down" ;;
    esac
}
