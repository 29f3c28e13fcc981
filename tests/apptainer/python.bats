#!/usr/bin/env bats
# An unedited Lightning job of two ranks inside Apptainer, with the wheel in the image and no scontrol.

load helpers

# start CONTAINER [SBATCH OPTION...]
start() {
    cp "$BATS_TEST_DIRNAME/train.py" .
    id=$(MASTER_ADDR=127.0.0.1 submit "${@:2}" -N2 --ntasks-per-node=1 -n2 "srun $1 python train.py")
}

setup_file() {
    cd "$(mktemp -d "$RNGCKPT_CLUSTER/test.XXXXXX")" || return
    start "$inside"
    finish "$id"
    EXPECTED=$(results job.out)
    export EXPECTED
    expect "$(cut -d' ' -f4 <<<"$EXPECTED" | sort -u | wc -l)" 2
}

has_restarted() { (($(restarts) > 0)) || job_has_ended "$id"; }

# interrupted requeue|stop CONTAINER [SBATCH OPTION...]: the job is interrupted once, resumes and completes.
interrupted() {
    touch slow
    start "${@:2}"
    wait_until has_lines 2 waiting job.out
    if [[ $1 == stop ]]; then scancel --signal=USR1 "$id"; else scontrol requeue "$id"; fi
    wait_until has_restarted
    wait_until eval "! job_is $id COMPLETING"
    rm slow
    finish "$id"
    expect "$(restarts) $(count 'starts at [1-9]' job.out) $(results job.out | wc -l)" "1 2 2"
}

ends_exact() {
    interrupted "$@" --rng-ckpt
    expect "$(results job.out)" "$EXPECTED"
}

@test "Python: a requeue" { ends_exact requeue "$inside"; }
@test "Python: a requeue, with --cleanenv" { ends_exact requeue "$inside_clean"; }
@test "Python: a stop" { ends_exact stop "$inside"; }
@test "Python: a stop, with --cleanenv" { ends_exact stop "$inside_clean"; }

@test "Python: the control without the flag diverges" {
    interrupted requeue "$inside"
    expect "$(results job.out | grep -cxF "$EXPECTED")" 0
}

@test "Python: a job that lacks DIR is warned, and its checkpoint still holds its states" {
    interrupted requeue "$inside" --rng-ckpt="$PWD.state"
    has_lines 1 "rng-ckpt.*$PWD.state" job.out
    expect "$(results job.out)" "$EXPECTED"
}

@test "Python: a job without the variables is warned" {
    cp "$BATS_TEST_DIRNAME/train.py" .
    id=$(submit --rng-ckpt -n1 "srun $without_variables python train.py")
    finish "$id"
    has_lines 1 "$unused_warning" job.out
}
