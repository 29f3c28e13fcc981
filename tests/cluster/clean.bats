#!/usr/bin/env bats
# rng-ckpt clean asks Slurm which jobs may still need their directories.

load helpers

@test "clean keeps the directory of a job that waits to run again, and removes it once the job has ended" {
    id=$(submit --rng-ckpt=state 'driver save,- && echo saved && sleep 600')
    wait_until has_lines 1 saved job.out
    scontrol requeuehold "$id"
    wait_until job_is "$id" PENDING
    SQUEUE_PARTITION=none run -0 rng-ckpt clean --older-than 0 --delete
    says "(job $id is still in the queue)"
    run -0 rng-ckpt verify state
    scancel "$id"
    wait_until job_has_ended "$id"
    run -0 rng-ckpt clean --older-than 0 --delete
    [[ ! -e state && -e job.out ]]
}
