#!/usr/bin/env bats
# Stopping on notice. A job's first run is far too slow to finish, and its second is quick.
# shellcheck disable=SC2016

load helpers

pace='$((SLURM_RESTART_COUNT + 0 > 0 ? 0 : 50))'

stops_once_and_ends_exact() {
    finish "$id"
    expect "$(count "stopped at" "$1")" 4
    expect "$(grep "stopped at" "$1" | cut -d' ' -f4 | sort -u)" "$(sed -n 's/^resumed at //p' "$1")"
    expect "$(results "$1")" "$(uninterrupted 4 2000)"
}

@test "a signal to one rank stops all at one step, with no scontrol in the task, and the script does not go on" {
    for exchange in auto files; do
        rm -rf job.out ck*
        id=$(RNGCKPT_EXCHANGE=$exchange submit --rng-ckpt -N2 -n4 \
            "srun env PATH=/nowhere $programs/driver listen,ck,2000,0,$pace print; echo afterwards")
        wait_until has_lines 1 listening job.out
        kill -USR1 "$(job_pids "$id" driver | tail -n 1)"
        stops_once_and_ends_exact job.out
        expect "$(count afterwards job.out)" 1
    done
}

@test "the time limit's --signal" {
    id=$(submit --rng-ckpt -N2 -n4 --time=10 --signal=USR1@120 "srun driver listen,ck,2000,0,$pace print")
    # Slurm sends it only once, so it must not fall due before the step is there.
    wait_until has_lines 1 listening job.out
    scontrol update job "$id" TimeLimit=2
    stops_once_and_ends_exact job.out
}

@test "only the array task that had the signal is requeued, even the one with the array's own id" {
    array=$(submit --rng-ckpt --array=1-2 -n4 --output=%a.out "srun driver listen,-,2000,0,$pace print")
    for task in 1 2; do wait_until has_lines 1 listening $task.out; done
    scancel --signal=USR1 "${array}_2"
    id=${array}_2
    stops_once_and_ends_exact 2.out
    job_is "${array}_1" RUNNING
    expect "$(cat 1.out)" listening
}

@test "without the plugin the library requeues the job itself" {
    id=$(RNGCKPT_DIR=state RNGCKPT_SIGNAL=USR2,TERM submit -N2 -n4 "srun --mpi=pmix driver listen,-,2000,0,$pace print")
    wait_until has_lines 1 listening job.out
    scancel --signal=USR2 "$id"
    stops_once_and_ends_exact job.out
}

@test "a cancelled job that saves on TERM is not brought back" {
    id=$(RNGCKPT_SIGNAL=TERM submit --rng-ckpt=state "exec driver listen,-,2000,0,50")
    wait_until has_lines 1 listening job.out
    scancel "$id"
    wait_until job_has_ended "$id"
    job_is "$id" CANCELLED
    expect "$(count "stopped at" job.out) $(count resumed job.out)" "1 0"
    rng-ckpt verify state
}
