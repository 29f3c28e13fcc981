# shellcheck shell=bash disable=SC2154
# One job, hit again and again at random moments, must end with the bits of one that ran through.

dev_soak() {
    local file=soak.bats kills=200
    if [[ ${1:-} == lightning ]]; then
        file=resume.bats kills=30
        need_python
        shift
    fi
    need_packages bats
    [[ ${1:-$kills} =~ ^[1-9][0-9]*$ ]] || die "soak takes lightning or nothing, and then a number of kills"
    SOAK_KILLS=${1:-$kills} with_cluster bats --timing --show-output-of-passing-tests --filter "random kills" \
        "$root/tests/cluster/$file"
}
