#!/usr/bin/env bats
# A C job inside Apptainer.
# shellcheck disable=SC2016

load helpers

listen='driver listen,ck,2000,0,$((RNGCKPT_RESTART ? 0 : 50)) print'

# is_exact RESULTS STEPS SAVED: the control goes on from step SAVED without its states.
is_exact() {
    expect "$1" "$(uninterrupted 4 "$2")"
    expect "$({ echo "$1" && uninterrupted 4 $(($2 - $3)); } | cut -d' ' -f3 | sort -u | wc -l)" 8
}

# Each of these takes the words that start the container.

survives_a_requeue() {
    id=$(submit --rng-ckpt -N2 -n4 "srun $1 driver loop,ck,7,5,0 0:say,waiting sleep,\$((RNGCKPT_RESTART ? 0 : 600000)) \
        loop,ck,20,5,0 print")
    wait_until has_lines 1 waiting job.out
    scontrol requeue "$id"
    finish "$id"
    has_lines 1 "^resumed at 5$" job.out
    is_exact "$(results job.out)" 20 5
    expect "$(recorded ck) $(count 'PMIX ERROR\|rng-ckpt: warning' job.out)" "pmix 0"
}

stop() {
    id=$(submit "${@:2}" -N2 -n4 "srun $1 $listen")
    wait_until has_lines 1 listening job.out
    scancel --signal=USR1 "$id"
}

survives_a_stop() {
    stop "$1" --rng-ckpt
    finish "$id"
    expect "$(restarts) $(count "stopped at" job.out)" "1 4"
    is_exact "$(results job.out)" 2000 "$(sed -n 's/^resumed at //p' job.out)"
}

keeps_marks_through_a_kill() {
    local words
    read -ra words <<<"$1"
    run ! srun --rng-ckpt=state -N2 -n4 "${words[@]}" driver draw,3 mark draw,1 kill
    is_exact "$(srun --rng-ckpt=state -N2 -n4 "${words[@]}" driver unmark draw,2 print | results)" 5 3
}

@test "C: a requeue" { survives_a_requeue "$inside"; }
@test "C: a requeue, with --cleanenv" { survives_a_requeue "$inside_clean"; }
@test "C: a stop" { survives_a_stop "$inside"; }
@test "C: a stop, with --cleanenv" { survives_a_stop "$inside_clean"; }
@test "C: marks and a kill" { keeps_marks_through_a_kill "$inside"; }
@test "C: marks and a kill, with --cleanenv" { keeps_marks_through_a_kill "$inside_clean"; }

@test "C: a DIR outside the working directory works once it is mounted, and the job fails without it" {
    dir=$(mktemp -d "$RNGCKPT_CLUSTER/dir.XXXXXX")
    id=$(submit --rng-ckpt="$dir" -N2 -n4 "srun $inside driver loop,-,5,5,0 print")
    run ! finish "$id"
    expect "$(count "^[0-3] error .*$dir" job.out) $(count result job.out)" "4 0"
    for steps in 5 9; do
        finish "$(APPTAINER_BIND=$dir submit --rng-ckpt="$dir" -N2 -n4 "srun $inside driver loop,-,$steps,5,0 print")"
    done
    has_lines 1 "^resumed at 5$" job.out
    is_exact "$(results job.out)" 9 5
}

@test "C: a job whose DIR is only in the container's memory is warned" {
    id=$(APPTAINER_WRITABLE_TMPFS=1 submit --rng-ckpt="$PWD.state" -N2 -n4 "srun $inside driver loop,-,5,5,0 print")
    wait_until job_has_ended "$id"
    has_lines 1 "rng-ckpt: warning: .*$PWD.state" job.out
}

@test "C: a job without the variables is warned" {
    id=$(submit --rng-ckpt -N2 -n4 "srun $without_variables driver loop,-,3,5,0 print")
    wait_until job_has_ended "$id"
    has_lines 4 "set RNGCKPT_DIR" job.out
    has_lines 1 "$unused_warning" job.out
}

# Such a job may be requeued or may fail, but it has not finished.
is_not_taken_for_complete() {
    wait_until job_has_ended "$id"
    has_lines 1 "rng-ckpt: " job.out
    ! job_is "$id" COMPLETED || has_lines 1 result job.out
}

@test "C: a stopped job that lacks DIR does not end COMPLETED unfinished" {
    APPTAINER_WRITABLE_TMPFS=1 stop "$inside" --rng-ckpt="$PWD.state"
    is_not_taken_for_complete
}

@test "C: a stopped job that lacks the variables does not end COMPLETED unfinished" {
    id=$(submit --rng-ckpt -n1 "srun $without_variables $listen")
    wait_until has_lines 1 listening job.out
    scancel --signal=USR1 "$id"
    is_not_taken_for_complete
}
