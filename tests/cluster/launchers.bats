#!/usr/bin/env bats
# The plain PyTorch example under each launcher. Three ranks show DDP's bucket layout, and have 4 steps to an epoch.
# shellcheck disable=SC2154

load helpers

train=$source_root/examples/pytorch/train.py

# launch CMD...: the ranks meet through a file, so that nothing listens beyond loopback.
launch() {
    RENDEZVOUS=file://$(mktemp -u "$PWD/rendezvous.XXXXXX") timeout 180 "$@" >job.out 2>&1
}

# torchrun NODES RANKS ARGUMENT...: a command that starts RANKS ranks, less Slurm's task number, on this node.
write_torchrun() {
    cat >torchrun <<'END'
#!/bin/sh
nodes=$1 ranks=$(($2 - ${SLURM_PROCID:-0}))
shift 2
exec python -m torch.distributed.run --nnodes="$nodes" --nproc-per-node="$ranks" --local-addr=127.0.0.1 \
    --rdzv-backend=c10d --rdzv-conf=store_type=file --rdzv-endpoint="${RENDEZVOUS#file://}.agents" "$@"
END
    chmod +x torchrun
}

field() { rng-ckpt export "$2" | python -c 'import json, sys; print(json.load(sys.stdin)[sys.argv[1]])' "$1"; }

ended_exactly() {
    expect "$(results job.out)" "$1"
    expect "$(count rng-ckpt:.*exact job.out)" 0
}

setup_file() {
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 FIRST=$BATS_FILE_TMPDIR
    cd "$FIRST" || return
    launch srun --rng-ckpt=dir -N3 python "$train" || { cat job.out && false; }
    WHOLE=$(results job.out)
    export WHOLE
}

@test "srun's ranks exchange over PMIx, and their streams differ" {
    expect "$(field exchange "$FIRST/checkpoints/step-2.pt")" pmix
    expect "$(cut -d' ' -f3 <<<"$WHOLE" | sort -u | wc -l)" 3
}

# bats test_tags=full
@test "a checkpoint passes exactly from srun to srun around torchrun, to torchrun alone, and back to srun" {
    write_torchrun
    # Two tasks hold three ranks, so Slurm's ranks are not torch's.
    launch srun --rng-ckpt=dir -N2 ./torchrun 2 2 "$train" "$FIRST/checkpoints/step-2.pt"
    ended_exactly "$WHOLE"
    expect "$(field exchange checkpoints/step-4.pt) $(field world_size checkpoints/step-4.pt)" "direct 3"

    mv checkpoints second
    launch ./torchrun 1 3 "$train" second/step-4.pt
    ended_exactly "$WHOLE"
    expect "$(field exchange checkpoints/step-6.pt)" direct

    mv checkpoints third
    launch srun --rng-ckpt=dir -N2 -n3 python "$train" third/step-6.pt
    ended_exactly "$WHOLE"
    expect "$(field exchange checkpoints/step-8.pt)" pmix
}

# bats test_tags=full
@test "one process resumes exactly under srun, and without its manifest diverges and says so" {
    launch python "$train"
    local whole
    whole=$(results job.out)
    expect "$(field exchange checkpoints/step-14.pt)" single
    mv checkpoints first

    launch srun --rng-ckpt=dir -n1 python "$train" first/step-14.pt
    ended_exactly "$whole"

    rm first/step-14.pt.rng.json
    launch python "$train" first/step-14.pt
    [[ $(results job.out) == "0 result "* && $(results job.out) != "$whole" ]]
    expect "$(count 'resumed from step 14: not exact: .*no-states' job.out)" 1
}

# bats test_tags=full
@test "a loop that asks should_stop saves on USR1, is requeued by the plugin and ends exact" {
    local id
    id=$(sbatch --parsable --output=job.out -N3 "$source_root/examples/pytorch/job.sh" "$train" --pause 0.8)
    wait_until test -e checkpoints/step-2.pt
    scancel --signal=USR1 "$id"
    finish "$id"
    expect "$(count 'resumed at step [3-7]$' job.out)" 3
    ended_exactly "$WHOLE"
}
