# shellcheck shell=bash disable=SC2016,SC2034
# Shared by the tests of stops. A job's first run is far too slow to finish, and its second is quick.

pace='$((SLURM_RESTART_COUNT + 0 > 0 ? 0 : 50))'

setup_file() { build stopper tests/programs/stopper.c; }

listening() { wait_until has_lines "${1:-1}" listening "${2:-job.out}"; }

# stops_once_and_ends_exact [OUTPUT [RANKS]]
stops_once_and_ends_exact() {
    local out=${1:-job.out} ranks=${2:-4}
    finish "$id"
    expect "$(restarts_of "$id") $(count "stopped at" "$out")" "1 $ranks"
    expect "$(grep "stopped at" "$out" | cut -d' ' -f4 | sort -u)" "$(sed -n 's/^resumed at //p' "$out")"
    expect "$(results "$out")" "$(uninterrupted "$ranks" 2000)"
}

# told OUTPUT: rng-ckpt's lines and the script's last one. The step and the reasons are left out of a verdict.
told() { grep "afterwards\|^rng-ckpt" "$1" | sed 's/^\(rng-ckpt: resumed\) from step [0-9]*\(: [a-z ]*[a-z]\) (.*/\1\2/'; }

requeued_and_resumed() { printf 'rng-ckpt: %s\n' "job $id saved on notice and is requeued" "resumed: unchecked"; }

# ends_unfinished STATE [OUTPUT]
ends_unfinished() {
    wait_until job_has_ended "$id"
    expect "$(job_state "$id") $(count "is requeued\|afterwards" "${2:-job.out}")" "$1 0"
    expect "$(count "is not requeued; to go on .*=$PWD/state" "${2:-job.out}")" 1
}

# start NAME [SBATCH OPTION...] SCRIPT: one of several jobs that a test runs at once, to share the wait for a requeue.
# Its output is NAME.out, and `take NAME` makes it the current one.
start() { submit --output="$1.out" "${@:2}" >"$1.id"; }
take() { id=$(<"$1.id"); }
