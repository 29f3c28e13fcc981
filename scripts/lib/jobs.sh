# shellcheck shell=bash
# Driving batch jobs, for the demo and the cluster tests. Every wait gives up after $patience seconds.

patience=${patience:-120}

# wait_until CMD...
wait_until() {
    local end=$((SECONDS + patience))
    until "$@"; do
        if ((SECONDS > end)); then
            echo "gave up waiting for: $*" >&2
            return 1
        fi
        sleep 0.05
    done
}

# submit [SBATCH OPTION...] SCRIPT: print the id of a job that runs the shell text SCRIPT. All its runs write job.out.
submit() {
    sbatch --parsable --requeue --open-mode=append --output=job.out "${@:1:$#-1}" --wrap="${*: -1}"
}

job_state() { squeue -h -t all -j "$1" -o %T; }
job_is() { [[ $(job_state "$1") == "$2" ]]; }

# A requeued job would wait six seconds for its credential to expire. Half of that is enough, but with no wait at all
# the launch is refused.
job_has_ended() {
    local rows id start reason
    rows=$(SLURM_TIME_FORMAT=%s squeue -h -j "$1" -o '%i %S %r') || return 1
    while read -r id start reason; do
        if [[ $reason == BeginTime && $start =~ ^[0-9]+$ ]] && ((start <= EPOCHSECONDS + 3)); then
            scontrol update job "$id" StartTime=now 2>/dev/null || true
        fi
    done <<<"$rows"
    [[ -z $rows ]]
}

# finish JOB: wait for its end, through requeues, and fail unless it succeeded.
finish() {
    wait_until job_has_ended "$1"
    [[ $(job_state "$1" | sort -u) == COMPLETED ]]
}

# results [FILE]: the ranks' lines "RANK result ...", in order. Of several from one rank the last counts.
results() { awk '$2 == "result" { last[$1] = $0 } END { for (rank in last) print last[rank] }' "$@" | sort -n; }
