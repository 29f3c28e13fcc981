#!/usr/bin/env bats
# Lightning scripts that name no checkpoint go on by themselves. All seeded ones of one rank compute the same.
# shellcheck disable=SC2016,SC2154

load helpers

jobs=$source_root/tests/python/jobs
again='|| { scontrol requeue $SLURM_JOB_ID; sleep 60; }'

setup_file() {
    export PYTHONPATH=$jobs RNGCKPT_STOP_INTERVAL=0.000001
    cd "$BATS_FILE_TMPDIR" || return
    EXPECTED=$(SEED=1 python "$jobs/plain.py" 2>/dev/null | results)
    export EXPECTED
}

plan() {
    export PLAN=$PWD/plan
    printf '%s\n' "$@" >plan
}

waits_or_has_ended() { [[ -e plan.waiting ]] || job_has_ended "$id"; }

# while_waiting CMD...: run it while the job waits in its step.
while_waiting() {
    wait_until waits_or_has_ended
    test -e plan.waiting
    "$@"
    sleep 1
    rm plan.waiting
}

# went_on STEPS [FILE...]: the starts began at these steps, and the job ended with the bits of one that ran through.
went_on() {
    (($# > 1)) || set -- "$1" job.out
    expect "$(sed -n 's/^training from step //p' "${@:2}" | xargs)" "$1"
    expect "$(results "${@:2}")" "${EXPECTED:?}"
    expect "$(cat "${@:2}" | count 'not exact\|afresh\|from nothing' -)" 0
}

# bats test_tags=full
@test "a Hydra script that is killed goes on from another output folder, and without the flag diverges" {
    plan "10 kill"
    hydra="python $jobs/with_hydra.py +seed=1 +model.lr=0.01 hydra.job.chdir=true"
    keep='mkdir control; cp outputs/*/*/checkpoints/*.ckpt control/hpc_ckpt_1.ckpt' # Lightning loads this name
    finish "$(submit --rng-ckpt=dir "srun $hydra || { $keep; false; } $again")"
    went_on "0 8"
    expect "$(count '^rng-ckpt: resuming from .*/outputs/.*/epoch=1-step=8.ckpt (step 8)$' job.out)" 1
    expect "$(find dir -name '*.ckpt')" ""

    # shellcheck disable=SC2086
    PLAN='' TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 srun $hydra hydra.run.dir=control >control.out
    expect "$(count 'training from step 8\| result ' control.out)" 2
    [[ $(results control.out) != "$EXPECTED" ]]
}

# bats test_tags=full
@test "a LightningCLI script saves on the SIGTERM of scontrol requeue, and goes on from that step" {
    plan "5 wait"
    id=$(submit --rng-ckpt "srun python $jobs/with_cli.py fit --seed_everything=1 --model.settings='{lr: 0.01}'")
    while_waiting scontrol requeue "$id"
    finish "$id"
    went_on "0 6"
    expect "$(restarts_of "$id")" 1
}

# bats test_tags=full
@test "a submitit job saves on USR2 before submitit requeues it" {
    plan "6 wait"
    id=$(python "$jobs/with_submitit.py")
    while_waiting scancel --signal=USR2 "$id"
    finish "$id"
    went_on "0 7" submitit/*_log.{out,err}
}

# bats test_tags=full
@test "scancel leaves a checkpoint and no requeue, and a new job with the directory goes on" {
    plan "2 wait"
    id=$(SEED=1 submit --rng-ckpt=dir "srun python $jobs/plain.py")
    while_waiting scancel "$id"
    wait_until job_has_ended "$id"
    expect "$(job_state "$id") $(restarts_of "$id")" "CANCELLED 0"
    plan
    finish "$(SEED=1 submit --rng-ckpt=dir "srun python $jobs/plain.py")"
    went_on "0 3"
}

# bats test_tags=full
@test "the time limit leaves a checkpoint" {
    plan "2 wait"
    id=$(SEED=1 submit --rng-ckpt=dir --no-requeue --time=10 "srun python $jobs/plain.py")
    wait_until test -e plan.waiting
    scontrol update job "$id" EndTime=now+2
    wait_until has_lines 1 "JOB .* DUE TO TIME LIMIT" job.out
    sleep 0.5
    rm plan.waiting
    wait_until job_has_ended "$id"
    expect "$(job_state "$id") $(rng-ckpt show dir | sed -n 's/^step *//p')" "TIMEOUT 3"
}

# bats test_tags=full
@test "the hpc_ckpt of a stop is not loaded into the validation after the fit, nor by another job" {
    plan "5 wait"
    expected=$(PLAN='' SEED=1 python "$jobs/plain.py" --test 2>/dev/null | results)
    id=$(SEED=1 submit --rng-ckpt "srun python $jobs/plain.py --test")
    while_waiting scancel --signal=USR1 "$id"
    finish "$id"
    EXPECTED=$expected went_on "0 6"
    rm job.out
    plan
    finish "$(SEED=2 submit --rng-ckpt "srun python $jobs/plain.py")"
    expect "$(count '^training from step 0\|starting afresh: .*hpc_ckpt_1.ckpt was saved by another run' job.out)" 2
}

# bats test_tags=full
@test "unseeded steps that differ only in a variable, in turn and at once, each begin alike and resume their own" {
    plan "10 wait"
    finish_all="FOLD=0 PLAN= srun python $jobs/plain.py
        for fold in \$(seq 2 | sort \${SLURM_RESTART_COUNT:+-r}); do
            cp plan plan\$fold; FOLD=\$fold PLAN=\$PWD/plan\$fold srun --overlap python $jobs/plain.py &
        done; wait"
    id=$(submit --rng-ckpt "$finish_all")
    wait_until test -e plan1.waiting -a -e plan2.waiting
    scontrol requeue "$id"
    sleep 1
    rm plan?.waiting
    finish "$id"
    expect "$(sed -n 's/^training from step //p' job.out | xargs)" "0 0 0 16 11 11"
    expect "$(grep 'began with' job.out | sort | uniq -c | awk '{ print $1, $2 }' | xargs)" "2 0 2 1 2 2"
    expect "$(awk '/began with/ { print $4 }' job.out | sort -u | wc -l)" 3
    expect "$(grep ' result ' job.out | sort -u | wc -l) $(count 'not exact\|afresh\|will not' job.out)" "3 0"
}

# bats test_tags=full
@test "behind torchrun the stop signal ends in a save and a requeue" {
    torchrun="python -m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=$((30000 + RANDOM % 2000))"
    EXPECTED=$(SEED=1 $torchrun "$jobs/plain.py" --devices=2 2>/dev/null | results)
    plan "2 wait"
    id=$(SEED=1 submit --rng-ckpt "srun $torchrun $jobs/plain.py --devices=2")
    while_waiting signal_as_cgroup USR1 "$id"
    finish "$id"
    went_on "0 3"
}

# `./dev soak lightning` does it 30 times.
# bats test_tags=full
@test "random kills and signals end bit-identical" {
    RANDOM=${SOAK_SEED:-1}
    kills=${SOAK_KILLS:-4}
    train="srun -K -N2 --ntasks-per-node=1 python $jobs/plain.py --workers=1 --pause=0.1 --epochs=$((8 * kills + 8))"
    EXPECTED=$(SEED=1 $train 2>/dev/null | results)
    id=$(SEED=1 RNGCKPT_EVERY=0.3 submit --rng-ckpt -N2 "echo starting; $train $again")
    for ((hit = 1; hit <= kills; hit++)); do
        wait_until has_lines "$hit" ^starting job.out
        begun=$(count '^training from' job.out)
        if ((RANDOM % 6)); then wait_until has_lines $((begun + 1)) '^training from' job.out; else sleep 4; fi
        sleep "0.$((RANDOM % 10))$((RANDOM % 10))"
        mapfile -t pids < <(job_pids "$id" python)
        case $((RANDOM % 6)) in
        0) echo requeue && scontrol requeue "$id" ;;
        1) echo USR1 && signal_as_cgroup USR1 "$id" ;;
        2) echo TERM && signal_as_cgroup TERM "$id" ;;
        3) echo "KILL to one" && { kill -KILL "${pids[RANDOM % ${#pids[@]}]}" || scontrol requeue "$id"; } ;;
        *) echo "KILL to all" && { kill -KILL "${pids[@]}" || true; } ;;
        esac
        until has_lines $((hit + 1)) ^starting job.out; do
            if job_has_ended "$id"; then false; fi
            sleep 0.1
        done
    done
    finish "$id"
    starts=$(sed -n 's/^training from step //p' job.out)
    echo "$kills kills and signals; training began at the steps $(xargs <<<"$starts")"
    sort -nc <<<"$starts"
    (($(tail -n 1 <<<"$starts") > 0))
    expect "$(results job.out) $(count 'afresh\|this resume is not exact' job.out)" "$EXPECTED 0"
}
