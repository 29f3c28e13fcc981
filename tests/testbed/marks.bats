#!/usr/bin/env bats
# Marks, which the plugin's helper stores over NFS after each task.
# shellcheck disable=SC2016

load helpers

# go_on RANKS STEPS: the results of ranks that take their marks and draw STEPS more.
go_on() { srun --rng-ckpt=state -n "$1" driver unmark "draw,$2" print | results; }

@test "the example, requeued while it marks, ends exact" {
    expected=$(srun --rng-ckpt=uninterrupted -N2 -n4 marks 5000 2>/dev/null | results)
    id=$(submit --rng-ckpt -N2 -n4 'srun marks 5000 $((RNGCKPT_RESTART ? 0 : 100000))')
    wait_until has_lines 4 "starts at 0" job.out
    scontrol requeue "$id"
    finish "$id"
    expect "$(count "starts at [1-9]" job.out)" 4
    expect "$(results job.out)" "$expected"
    expect "$(cut -d' ' -f3 <<<"$expected" | sort -u | wc -l)" 4
}

@test "tasks that their cgroup's memory limit kills keep their marks" {
    run ! srun --rng-ckpt=state -N2 -n2 --mem=64 driver draw,3 mark ballast,200000000 checkpoint,-
    says "Out Of Memory"
    is_exact "$(go_on 2 2)" 2 5 3
}

@test "128 cancelled tasks of one node keep their marks" {
    id=$(submit --rng-ckpt=state -N1 -n128 "srun driver draw,3 mark say,marked sleep,900000")
    wait_until has_lines 128 marked job.out
    scancel "$id"
    wait_until job_has_ended "$id"
    is_exact "$(go_on 128 2)" 128 5 3
}

@test "a machine that is switched off goes on from the marks that it stored, and the other from its last" {
    id=$(submit --rng-ckpt=state --no-requeue -N2 -n2 "srun driver draw,2 mark store draw,1 mark say,marked sleep,900000")
    wait_until has_lines 2 marked job.out
    power off n2
    on head "scontrol update nodename=n2 state=down reason=off"
    wait_until job_has_ended "$id"
    is_exact "$(srun --rng-ckpt=state -n2 driver unmark 0:draw,2 1:draw,3 print | results)" 2 5 2
}

@test "a file server that hangs does not hold a cancelled job, or drain its node" {
    id=$(submit --rng-ckpt=state --output=/tmp/hang.out -w n1 -n8 \
        "srun driver draw,2 mark store draw,1 mark say,marked sleep,900000")
    wait_until on n1 '[ "$(grep -sc marked /tmp/hang.out)" = 8 ] && rm /tmp/hang.out'
    on head "fsfreeze -f /shared"
    scancel "$id"
    wait_until job_has_ended "$id"
    expect "$(sinfo -h -R)" ""
}
