#!/usr/bin/env bats
# A job that saves all the time under one name is hit at random moments: `./dev soak` does it 200 times.
# shellcheck disable=SC2016

load helpers

# bats test_tags=full
@test "random kills and requeues end bit-identical" {
    RANDOM=${SOAK_SEED:-1}
    # Each run goes on from the last without end, until it is told the last step.
    id=$(RNGCKPT_TIMEOUT=20 submit --rng-ckpt -N4 -n8 'until srun -K driver ballast,10000 resume 0:say,running \
        "loop,ck,$(cat last 2>/dev/null || echo 999999999),1,0" print; do :; done')
    running() { ! job_has_ended "$id" && has_lines "$1" running job.out; }
    for ((hit = 1; hit <= ${SOAK_KILLS:-8}; hit++)); do
        wait_until running $hit
        sleep "0.$((RANDOM % 7))$((RANDOM % 10))"
        ((hit < ${SOAK_KILLS:-8})) || echo 0 >last
        mapfile -t pids < <(job_pids "$id" driver)
        expect "${#pids[@]}" 8
        case $((RANDOM % 4)) in
        0) scontrol requeue "$id" ;;
        1) kill -KILL "${pids[@]}" 2>/dev/null ;;
        *) kill -KILL "${pids[RANDOM % 8]}" ;;
        esac
    done
    finish "$id"
    steps=$(cat ck)
    echo "$((hit - 1)) kills, $(count "JOB .* DUE TO JOB REQUEUE" job.out) of them requeues; $steps saves"
    expect "$(count running job.out)" $hit
    ((steps > hit))
    expect "$(sed -n 's/^resumed at //p' job.out | sort -nc && echo "never goes back")" "never goes back"
    expect "$(results job.out)" "$(uninterrupted 8 "$steps")"
}
