#!/usr/bin/env bats
# shellcheck disable=SC2154,SC2016
# The plugin's arguments in plugstack.conf.

load helpers
load plugstack

# seen VARIABLE [SRUN OPTION...]: its value in a task, or "unset".
seen() { srun "${@:2}" sh -c "echo \${$1-unset}" 2>/dev/null; }

@test "dir= is the directory of a bare flag, and a user's own wins" {
    configure_plugin "dir=$PWD/site/%u/%x"
    expect "$(seen RNGCKPT_DIR --rng-ckpt -J name)" "$PWD/site/$(id -un)/name"
    expect "$(seen RNGCKPT_DIR --rng-ckpt=mine)" "$PWD/mine"
    expect "$(seen RNGCKPT_DIR)" unset
    configure_plugin "dir=.states/%x"
    expect "$(seen RNGCKPT_DIR --rng-ckpt -J name)" "$PWD/.states/name"
}

@test "default=on makes a job without the flag resume exactly, and --no-rng-ckpt opts out" {
    configure_plugin default=on "dir=$PWD/%x"
    whole=$(uninterrupted 4 20)
    finish "$(submit -J on -N2 -n4 "srun driver draw,10 checkpoint,-")"
    finish "$(submit -J on -N2 -n4 "srun driver resume draw,10 print exchange")"
    expect "$(results job.out)" "$whole"
    expect "$(count 'exchange pmix' job.out)" 4

    finish "$(submit -J on -N2 -n4 --no-rng-ckpt 'srun driver draw,10 print; srun env')"
    [[ $(results job.out) != "$whole" ]]
    expect "$(count '^RNGCKPT_DIR=\|^PMIX_RANK=' job.out)" 0
}

@test "with default=on, srun alone has it, and one step of a job can opt out" {
    configure_plugin default=on "dir=$PWD/state"
    expect "$(seen RNGCKPT_DIR)" "$PWD/state"
    expect "$(seen PMIX_RANK)" 0
    expect "$(seen RNGCKPT_DIR --no-rng-ckpt)" unset
    expect "$(seen PMIX_RANK --no-rng-ckpt)" unset
    finish "$(submit 'srun --no-rng-ckpt sh -c "echo \${RNGCKPT_DIR-unset}"; srun printenv RNGCKPT_DIR')"
    expect "$(<job.out)" "unset"$'\n'"$PWD/state"
}

@test "with default=on, a job that does not use it is told nothing and gets no directory" {
    configure_plugin default=on
    finish "$(submit "srun echo hello")"
    expect "$(<job.out)" hello
    expect "$(ls -A)" job.out
    touch file
    configure_plugin default=on "dir=$PWD/file/%j"
    run -0 srun echo hello
    expect "$output" hello
}

@test "with default=on an inexact resume only warns, unless the user gave the flag" {
    configure_plugin default=on "dir=$PWD/state"
    srun -n2 driver draw,5 checkpoint,saved
    run -0 srun -n3 driver restore,saved
    says "saved by 2 ranks"
    run -1 srun -n3 --rng-ckpt driver restore,saved
    says "error 9"
    run -1 env RNGCKPT_ON_MISMATCH=error srun -n3 driver restore,saved
}

@test "python=off leaves PYTHONPATH alone, and shim= names what is added" {
    export PYTHONPATH=/mine
    configure_plugin shim=/site/shim
    expect "$(seen PYTHONPATH --rng-ckpt)" /mine:/site/shim
    configure_plugin python=off
    expect "$(seen PYTHONPATH --rng-ckpt)" /mine
    expect "$(seen RNGCKPT_DIR --rng-ckpt=state)" "$PWD/state"
}

@test "timeout= limits the wait for a rank, and a user's own limit wins" {
    configure_plugin timeout=1
    run ! srun --rng-ckpt -N2 -n2 --kill-on-bad-exit driver agree 1:sleep,30000 save,- exit,1
    says "0 error 12"
    run -0 env RNGCKPT_TIMEOUT=30 srun --rng-ckpt -N2 -n2 driver agree 1:sleep,2000 save,-
}

@test "helper= runs as the user, and helper_timeout= ends it without failing the job" {
    printf '#!/bin/sh\necho "$(id -un) $(ulimit -v)"\nexec sleep 60\n' >helper
    chmod 755 helper
    configure_plugin "helper=$PWD/helper" helper_timeout=1
    run -0 as_user timeout 30 srun --rng-ckpt true
    says "rng-ckpt: $(as_user id -un) 2097152"
    says "did not end within 1 s"
    expect "$(sinfo -h -t drain -o %N)" ""
}

has_ended() { ! grep -qs slurmd "/proc/$1/cmdline"; }

@test "a bad argument is logged once, when slurmd starts, and stops no job" {
    local bad=(defualt=on default=yes python= timeout=0 helper_timeout=soon dir=%q helper=relative shim=relative %s%n)
    local log=$RNGCKPT_CLUSTER/log/n1.log pid
    configure_plugin "dir=$PWD/state" "${bad[@]}"
    pid=$(<"$RNGCKPT_CLUSTER/n1/slurmd.pid")
    kill "$pid"
    wait_until has_ended "$pid"
    "$source_root/etc/cluster/local-cluster" start-node "$RNGCKPT_CLUSTER" n1
    wait_until has_lines 2 'slurmd started on' "$log"

    finish "$(submit --rng-ckpt -w n1 -n2 "srun driver checkpoint,- say,saved")"
    expect "$(sort job.out)" $'0 saved\n1 saved'
    rng-ckpt latest state
    run -0 srun -w n1 echo plain
    expect "$output" plain
    for argument in "${bad[@]}"; do
        expect "$(grep -cF "ignoring \"$argument\" in plugstack.conf" "$log")" 1
    done
}
