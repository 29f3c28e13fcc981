# shellcheck shell=bash disable=SC2154
# One job, hit again and again at random moments, must end with the bits of one that ran through.

dev_soak() {
    need_packages bats
    [[ ${1:-200} =~ ^[1-9][0-9]*$ ]] || die "soak takes a number of kills"
    SOAK_KILLS=${1:-200} with_cluster bats --timing --show-output-of-passing-tests "$root/tests/cluster/soak.bats"
}
