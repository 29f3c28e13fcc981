#!/usr/bin/env bats
# A full quota on the NFS server. A client learns of it only when it flushes or closes a file.
# shellcheck disable=SC2016

load helpers

# start SCRIPT: the job's output has its blocks in advance, so that messages still arrive once the quota is full.
start() {
    touch job.out
    fallocate --keep-size --length 1M job.out
    id=$(submit --rng-ckpt=state -N2 -n4 "$1")
}

fails_for_the_quota() {
    wait_until job_has_ended "$id"
    expect "$(job_state "$id") $(restarts)" "FAILED 0"
    has_lines "$1" "Disk quota exceeded" job.out
    quota 0
}

@test "a save fails on every rank with the cause, and the job goes on from the save before" {
    start "srun driver loop,ck,7,5,0 0:say,waiting await,$gate loop,ck,20,5,0 print"
    wait_until has_lines 1 waiting job.out
    quota 1
    open_gate
    fails_for_the_quota 4
    rng-ckpt verify state
    run -0 srun --rng-ckpt=state -N2 -n4 driver loop,ck,20,5,0 print
    says "resumed at 5"
    is_exact "$(results <<<"$output")" 4 20 5
}

@test "a stop that cannot save ends in a job that visibly failed" {
    start "srun driver draw,5 checkpoint,ck listen,ck,10000,0,100"
    wait_until has_lines 1 "resumed at 5" job.out
    quota 1
    scancel --signal=USR1 "$id"
    fails_for_the_quota 4
    run -0 srun --rng-ckpt=state -N2 -n4 driver loop,ck,20,5,0 print
    says "resumed at 5"
    is_exact "$(results <<<"$output")" 4 20 5
}

@test "marks that cannot be stored are reported, and those stored before are kept" {
    start "srun driver draw,2 mark store draw,1 mark say,marked await,$gate kill"
    wait_until has_lines 4 marked job.out
    quota 1
    open_gate
    fails_for_the_quota 1
    is_exact "$(srun --rng-ckpt=state -n4 driver unmark draw,3 print | results)" 4 5 2
}
