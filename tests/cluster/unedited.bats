#!/usr/bin/env bats
# A script of each kind that never names rng-ckpt, on three ranks, is killed and requeued.
# shellcheck disable=SC2154

load helpers

script=$source_root/tests/unedited/scripts.py
export OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo MASTER_ADDR=127.0.0.1

all_wait_or_have_ended() { [[ -e waiting-0 && -e waiting-1 && -e waiting-2 ]] || job_has_ended "$id"; }

# is_exact NAME OPTION...: the uninterrupted run and the control, which goes on from the same files, have no flag.
# $control names the control's script, if NAME does not resume without the flag.
is_exact() {
    mkdir flag && cd flag || return
    id=$(submit -N3 --rng-ckpt "srun python $script $* dies=11 || { scontrol requeue \$SLURM_JOB_ID; sleep 60; }")
    wait_until all_wait_or_have_ended
    cp -a . ../control
    scancel --signal=KILL "$id.0"
    finish "$id"
    expect "$(restarts_of "$id")" 1
    expect "$(count '^rng-ckpt: resumed from step [0-9]*: verified (.* on 3 ranks)$' job.out)" 1
    expect "$(count 'no checkpoint is recorded' job.out)" 0
    rng-ckpt status "rng-ckpt-$id"

    cd .. && mkdir whole
    srun -N3 --chdir=whole python "$script" "$@" >whole.out 2>&1
    srun -N3 --chdir=control python "$script" "${control:-$1}" "${@:2}" >control.out 2>&1
    expect "$(<flag/result)" "$(<whole/result)"
    [[ -s control/result && $(<control/result) != "$(<whole/result)" ]]
}

@test "a plain script that saves on rank 0 at each epoch's end" {
    is_exact plain validate=True workers=1 persistent=True
}

# bats test_tags=full
@test "a plain script with fully_shard" { is_exact sharded every=4; }

# bats test_tags=full
@test "an Accelerate script that calls skip_first_batches" { is_exact accelerate every=4; }

# bats test_tags=full
@test "a Fabric script" { is_exact fabric every=4; }

# bats test_tags=full
@test "a Trainer script that names no checkpoint" { control=trainer_with_last_checkpoint is_exact trainer every=4; }

# bats test_tags=full
@test "a Lightning script under ModelParallelStrategy that names no checkpoint" {
    control=lightning_with_last_checkpoint is_exact lightning every=4
}

# bats test_tags=full
@test "the stop signal requeues a plain script that is waiting, which goes on from its last save" {
    id=$(submit -N3 --rng-ckpt "srun python $script plain dies=11")
    wait_until all_wait_or_have_ended
    scancel --signal=USR1 "$id"
    finish "$id"
    expect "$(restarts_of "$id")" 1
    expect "$(count '^rng-ckpt: resumed from step [0-9]*: verified (.* on 3 ranks)$' job.out)" 1
}

# bats test_tags=full
@test "a loop with no checkpoint code outlasts its time limit with the flag alone" {
    sed 's/sleep(0.1)/sleep(0.45)/' "$source_root/examples/plain/train.py" >slow.py
    sed 's/sleep(0.1)/sleep(0)/' "$source_root/examples/plain/train.py" >quick.py
    id=$(sbatch --parsable --rng-ckpt --time=1 --output=job.out --wrap 'srun python slow.py')
    patience=300 finish "$id"
    (($(restarts_of "$id") > 0))
    expect "$(count '^rng-ckpt: resumed from step [0-9]*: verified' job.out)" "$(restarts_of "$id")"
    expect "$(results job.out)" "$(srun python quick.py | results)"
    expect "$(find . -name '*.snapshot')" ""
}

# rehearses KIND OPTION...: the run would never end by itself.
rehearses() {
    run rng-ckpt rehearse -- srun -N2 python "$script" "$@" epochs=1000000
    echo "$output"
    expect "$status" 0
    expect "$(count ': verified (.* on 2 ranks)$' - <<<"$output")" 2
}

# bats test_tags=full
@test "a plain script is rehearsed from its own first save" { rehearses plain; }

# bats test_tags=full
@test "a Trainer script is rehearsed, and leaves no checkpoint" {
    rehearses trainer every=2
    expect "$(find . -name 'checkpoint-*')" ""
}

# bats test_tags=full
@test "a requeued job runs the source that it started with, and what it generates as it is" {
    echo 'import torch, generated; print("runs first", generated.START)' >train.py
    id=$(submit --rng-ckpt "echo START = \${SLURM_RESTART_COUNT:-0} >generated.py; srun python -B train.py
        [ -n \"\$SLURM_RESTART_COUNT\" ] || { sed -i s/first/edited/ train.py; scontrol requeue \$SLURM_JOB_ID; sleep 60; }")
    finish "$id"
    expect "$(count '^runs first 1$' job.out) $(count 'train.py has changed since' job.out)" "1 1"
}
