#!/usr/bin/env bats
# An unedited Lightning script on real Slurm. Every run has 2 ranks and must end with the bits of the first.

setup_file() {
    export JOB=$BATS_TEST_DIRNAME/../python/unedited_job.py OMP_NUM_THREADS=1
    cd "$BATS_FILE_TMPDIR" || return
    LAUNCH=whole timeout 120 srun -N2 --ntasks-per-node=1 python "$JOB" --nodes 2 >log 2>&1
    WHOLE=$(<result)
    export WHOLE
}

setup() {
    cd "$BATS_TEST_TMPDIR" || return
}

teardown() {
    if [[ -n ${id:-} ]]; then
        scancel "$id" || true
    fi
    cat log || true
}

await_file() {
    local deadline=$((SECONDS + 180))
    until [[ -e $1 ]]; do
        ((SECONDS < deadline)) || return 1
        [[ -n $(squeue -h -j "$id") || -e $1 ]] || return 1
        sleep 0.3
    done
}

exchange_of() {
    rng-ckpt export "$1" | grep -o '"exchange": *"[^"]*"' | cut -d'"' -f4
}

# stops_and_ends_exact PLACE...
stops_and_ends_exact() {
    export PLACES=$*
    cat >job.sh <<'END'
#!/bin/sh
exec srun python "$JOB" --nodes 2 --signal-in $PLACES
END
    export RNGCKPT_STOP_INTERVAL=0.000001 # the job is over in less than the default
    id=$(LAUNCH=requeue sbatch --parsable --rng-ckpt=dir -N2 --ntasks-per-node=1 -o log --open-mode=append job.sh)
    await_file waiting
    scancel --signal=USR1 "$id"
    sleep 1
    rm waiting
    await_file result
    [[ $(<result) == "$WHOLE" ]]
    [[ $(echo hpc_ckpt_*) == "$(seq -s ' ' -f hpc_ckpt_%g.ckpt $#)" ]]
    [[ $(exchange_of hpc_ckpt_1.ckpt) == pmix ]]
    [[ $(grep -c 'not exact' log) == 0 ]]
}

@test "the stop signal from Slurm ends in a save, a requeue and the same bits" {
    stops_and_ends_exact slurm
}

# bats test_tags=full
@test "so does one that lands in one rank's step, or in its validation" {
    stops_and_ends_exact step validation slurm
}

# bats test_tags=full
@test "a checkpoint from srun, whose ranks end by os._exit, resumes under srun around torchrun" {
    LAUNCH=srun timeout 120 srun --rng-ckpt=dir -N2 --ntasks-per-node=1 \
        python "$JOB" --nodes 2 --steps 10 --sudden-exit >>log 2>&1
    [[ -e survived-0 && -e survived-1 ]]
    [[ $(exchange_of saved.ckpt) == pmix ]]
    mkdir control
    cp saved.ckpt control

    LAUNCH=torchrun TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 timeout 120 srun --rng-ckpt=dir -n1 \
        python -m torch.distributed.run --nproc-per-node=2 --local-addr=127.0.0.1 --rdzv-backend=c10d \
        --rdzv-conf=store_type=file --rdzv-endpoint="$PWD/rendezvous" "$JOB" --devices 2 >>log 2>&1
    [[ $(<result) == "$WHOLE" ]]
    [[ $(exchange_of saved.ckpt) == direct ]]

    (cd control && LAUNCH=control timeout 120 srun -N2 --ntasks-per-node=1 python "$JOB" --nodes 2) >>log 2>&1
    [[ $(<control/result) == "30 "* && $(<control/result) != "$WHOLE" ]]
}

# bats test_tags=full
@test "independent trainers under one srun each save and resume by themselves" {
    mkdir task-0 task-1
    timeout 120 srun --rng-ckpt=dir -N2 -n2 python "$JOB" --independent --steps 10 >>log 2>&1
    rm task-1/saved.ckpt
    timeout 120 srun --rng-ckpt=dir -N2 -n2 python "$JOB" --independent >>log 2>&1
    [[ $(<task-0/result) == "30 "* && $(<task-0/result) == "$(<task-1/result)" ]]
    rng-ckpt export task-1/saved.ckpt | grep -q '"world_size": *1,'
    [[ $(grep -c 'not exact\|will not know' log) == 0 ]]
}
