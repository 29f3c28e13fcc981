#!/usr/bin/env bats
# Marks: each rank goes on from its own.
# shellcheck disable=SC2016

load helpers

@test "task_exit keeps the last mark of each killed task" {
    run ! srun --rng-ckpt=state -N2 -n4 bash -c 'exec driver draw,1 mark draw,$SLURM_PROCID mark draw,50 kill'
    expect "$(count "last marks are kept in $PWD/state")" 1
    run -0 srun --rng-ckpt=state -N4 -n4 bash -c 'driver unmark draw,$((9 - SLURM_PROCID)) print'
    expect "$(results <<<"$output")" "$(uninterrupted 4 10)"
}

@test "a rank whose last mark could not be stored is warned when it starts again, and no other" {
    block='(mkdir -p state/default.marks/rank-1.json; touch go) &'
    run ! srun --rng-ckpt=state -n2 bash -c "((SLURM_PROCID)) && $block exec driver draw,1 mark await,go kill"
    rmdir state/default.marks/rank-1.json
    run srun --rng-ckpt=state -n2 driver unmark
    expect "$(count "last mark was not stored") $(count "rank 1's last mark was not stored.*it has none")" "1 1"
}

@test "the example, killed at random while it marks without a pause, ends with the uninterrupted result" {
    build marks examples/c/marks.c
    expected=$(srun --rng-ckpt=whole -N2 -n4 marks 300000 2>/dev/null | results)
    RANDOM=1
    for _ in 1 2 3 4 5 6; do
        run srun --rng-ckpt=state -N2 -n4 timeout -s KILL "0.0$((40 + RANDOM % 60))" marks 300000
    done
    run -0 srun --rng-ckpt=state -N2 -n4 marks 300000
    expect "$(count "starts at [1-9]")" 4
    expect "$(results <<<"$output")" "$expected"
    expect "$(cut -d' ' -f3 <<<"$expected" | sort -u | wc -l)" 4
}

# bats test_tags=full
@test "marks survive a requeue" {
    id=$(submit --rng-ckpt -N2 -n4 'if [ "$RNGCKPT_RESTART" = 0 ]; then srun driver draw,3 mark say,waiting await,go; fi
        srun driver unmark draw,2 print')
    wait_until has_lines 4 waiting job.out
    scontrol requeue "$id"
    finish "$id"
    expect "$(results job.out)" "$(uninterrupted 4 5)"
}

@test "where task_exit never ran, a rank goes on from what it stored, or from a later save" {
    # A process that has lost the plugin's memory is what is left of one on a lost node.
    # The node writes its output, because srun may drop the last lines of a killed task.
    lose=(srun --rng-ckpt=state -n2 --output=%t.out env -u RNGCKPT_MARK_MEMORY driver)
    run ! "${lose[@]}" draw,2 mark store draw,2 mark kill
    has_lines 1 "a kill will lose the marks since the last rngckpt_store_mark" 0.out
    expect "$(srun --rng-ckpt=state -n2 driver unmark print | results)" "$(uninterrupted 2 2)"
    run ! "${lose[@]}" unmark draw,3 checkpoint,- draw,1 mark kill
    run srun --rng-ckpt=state -n2 driver resume unmark print
    expect "$(count "error 1 .*older than the restored checkpoint")" 2
    expect "$(results <<<"$output")" "$(uninterrupted 2 5)"
}

@test "a program's marks are kept when another follows it in the task" {
    run ! srun --rng-ckpt=state -n2 bash -c 'RNGCKPT_NAME=a driver draw,1 mark kill; RNGCKPT_NAME=b driver draw,2 mark kill'
    expect "$(RNGCKPT_NAME=a srun --rng-ckpt=state -n2 driver unmark print | results)" "$(uninterrupted 2 1)"
    expect "$(RNGCKPT_NAME=b srun --rng-ckpt=state -n2 driver unmark print | results)" "$(uninterrupted 2 2)"
}

@test "a damaged mark, or one of another job size, is refused by name" {
    srun --rng-ckpt=state -n2 driver draw,1 mark
    run -1 srun --rng-ckpt=state -n1 driver unmark
    says "made in a job of 2 ranks, but this job has 1"
    sed -i 's/"step":1/"step":2/' state/default.marks/rank-1.json
    run -1 srun --rng-ckpt=state -n2 driver unmark
    says "1 error 5 cannot use the mark $PWD/state/default.marks/rank-1.json: its checksum differs"
}

@test "two threads that make their first marks at once each keep their own" {
    build threads tests/programs/threads.c cc -pthread
    # Each run finds a killed program's large mark in the plugin's memory, and takes a while to store it.
    run -0 srun --rng-ckpt=state bash -c 'for _ in 1 2 3; do driver ballast,4000000 mark kill; threads marks; done'
    expect "$(count "a restored a") $(count "b restored b")" "3 3"
}
