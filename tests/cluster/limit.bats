#!/usr/bin/env bats
# The flag alone carries a job through its time limit and through preemption.
# shellcheck disable=SC2016,SC2154

load helpers
load stopping

# alone NAME [SBATCH OPTION...] SCRIPT: as `start`, with no other option than the flag.
alone() { sbatch --parsable --rng-ckpt="state/$1" --output="$1.out" "${@:2:$#-2}" --wrap="${*: -1}" >"$1.id"; }

# ends_in SECONDS NAME...: SIGCONT, as after a suspension, has the relays ask for the end at once. The job "direct"
# has no step.
ends_in() {
    for name in "${@:2}"; do
        listening 1 "$name.out"
        scontrol update job "$(<"$name.id")" EndTime="now+$1"
        if [[ $name == direct ]]; then
            scancel --batch --signal=CONT "$(<"$name.id")"
        else
            scancel --signal=CONT "$(<"$name.id")"
        fi
    done
}

# partition NAME MODE: one with a GraceTime.
partition() {
    scontrol show partition "$1" &>/dev/null ||
        scontrol create PartitionName="$1" Nodes=ALL PriorityTier=1 GraceTime=60 PreemptMode="$2"
}

teardown_file() { for name in grace-requeue grace-cancel; do scontrol delete PartitionName=$name 2>/dev/null || true; done; }

preempt() { sbatch -Q -p urgent -N "$(sinfo -h -p urgent -o %D)" --exclusive --output=/dev/null --wrap=true; }

# Slurm 24.05 and later remember a GraceTime through a requeue.
remembers_grace() { [[ $(scontrol --version) != *\ 2[23].* ]]; }

@test "the flag implies --requeue and --open-mode=append, unless the user or the script says otherwise" {
    printf '#!/bin/sh\n#SBATCH --no-requeue --open-mode=truncate\necho new\n' >otherwise
    for name in implied otherwise plain; do echo old >$name.out; done
    alone implied "echo new"
    sbatch --parsable --rng-ckpt --output=otherwise.out otherwise >otherwise.id
    sbatch -Q --output=plain.out --wrap="echo new"
    wait_until queue_is_empty
    expect "$(count old implied.out) $(count old otherwise.out) $(count old plain.out)" "1 0 0"
    expect "$(squeue -h -t all -j "$(<otherwise.id)" -O Requeue | xargs)" 0
}

# bats test_tags=full
@test "before its live end a job saves and is requeued, with all its programs and all its output" {
    alone step --time=10 -N2 -n4 "srun --output=step.out driver listen,-,2000,0,$pace print; echo afterwards"
    alone direct --time=10 "stopper; echo afterwards"
    alone both --time=10 -n2 'for name in a b; do RNGCKPT_NAME=$name srun -n1 --exact stopper & done; wait'
    listening 2 both.out
    ends_in 8 step direct both
    take step
    stops_once_and_ends_exact step.out
    take direct
    stops_once_and_ends_exact direct.out 1
    expect "$(told direct.out)" "$(requeued_and_resumed)"$'\n'afterwards
    finish "$(<both.id)"
    expect "$(count "stopped at" both.out) $(count "resumed at" both.out)" "2 2"
}

# bats test_tags=full
@test "no stop comes to a job whose end has moved away, that has its own --signal, cannot be requeued, or has not worked" {
    alone extended --time=10 "srun stopper"
    alone own --time=10 --signal=USR2@1 "srun stopper"
    alone fixed --time=10 --no-requeue "srun stopper"
    alone idle --time=10 "srun driver say,listening await,go"
    ends_in 16 extended own fixed idle
    sleep 1
    scontrol update job "$(<extended.id)" TimeLimit=10
    sleep 12
    for name in extended own fixed idle; do
        expect "$name $(count "stopped at" $name.out) $(restarts_of "$(<$name.id)")" "$name 0 0"
    done
}

# bats test_tags=full
@test "a slow step makes the stop come earlier" {
    alone slow --time=10 "srun driver stop,-,5000"
    alone quick --time=10 "srun driver stop,-,0"
    ends_in 70 slow quick
    patience=45 wait_until has_lines 1 "stopped at" slow.out
    sleep 5
    expect "$(count "stopped at" quick.out)" 0
    wait_until has_lines 1 "stopped at" quick.out
}

# bats test_tags=full
@test "a job with more work than its time limit ends as if it had had none" {
    alone long --time=1 -N2 -n2 "srun driver listen,-,1800,0,50 print"
    take long
    patience=300 finish "$id"
    (($(restarts_of "$id") >= 2))
    expect "$(results long.out)" "$(uninterrupted 2 1800)"
}

# bats test_tags=full
@test "a program that saves and never resumes is not requeued for ever" {
    alone loop "srun driver stop,-"
    take loop
    for run in 1 2 3 4 5 6 7; do
        wait_until eval 'job_has_ended "$id"; has_lines $run listening loop.out'
        sleep "0.$run"
        scancel --signal=USR1 "$id"
    done
    wait_until job_has_ended "$id"
    expect "$(job_state "$id") $(count "6 times in a row without progress" loop.out)" "CANCELLED 1"
}

# survives_preemptions COUNT NAME...: each job is preempted so often, and then runs to its end, once.
survives_preemptions() {
    local run name
    for ((run = 1; run <= $1; run++)); do
        for name in "${@:2}"; do wait_until eval 'job_has_ended "$(<$name.id)"; has_lines $run listening $name.out'; done
        ((run < $1)) || touch quick
        preempt
    done
    for name in "${@:2}"; do
        take "$name"
        wait_until job_has_ended "$id"
        state=COMPLETED
        if remembers_grace && [[ $name == cancel ]]; then state=PREEMPTED; fi
        expect "$name $(job_state "$id") $(count "was preempted.* is requeued" "$name.out")" "$name $state $1"
        expect "$(count began "$name.out") $(count afterwards "$name.out") $(count "a task failed" "$name.out")" "$(($1 + 1)) 1 0"
        expect "$(results "$name.out")" "$(uninterrupted 2 2000)"
    done
}

start_preemptible() {
    partition grace-requeue REQUEUE
    partition grace-cancel CANCEL
    alone requeue -p grace-requeue -N2 -n2 "echo began; srun stopper term; echo afterwards"
    alone cancel -p grace-cancel -N2 -n2 "echo began; srun --kill-on-bad-exit stopper term; echo afterwards"
}

# bats test_tags=full
@test "in its GraceTime a job is requeued, whether its program saves, is killed, or has no relay" {
    start_preemptible
    alone killed -p grace-requeue -N2 -n2 "echo began; srun driver listen,-,2000,500,$pace print; echo afterwards"
    RNGCKPT_RELAY=0 alone bare -p grace-requeue -N2 -n2 "echo began; srun stopper term; echo afterwards"
    survives_preemptions 1 requeue cancel killed bare
    has_lines 1 "was preempted, has saved, and is requeued" requeue.out
}

# bats test_tags=full
@test "six preemptions in a row, under REQUEUE and CANCEL" {
    start_preemptible
    survives_preemptions 6 requeue cancel
    expect "$(count "resumed at" requeue.out) $(count "resumed at" cancel.out)" "6 6"
}

# bats test_tags=full
@test "SIGTERM without a preemption requeues nothing, and a requeue is not called a failure" {
    alone term -N2 -n2 "srun stopper term; echo afterwards"
    alone plain -N2 -n2 "srun driver listen,-,2000,500,$pace"
    for name in term plain; do listening 1 $name.out; done
    scancel --signal=TERM "$(<term.id)"
    scontrol requeue "$(<plain.id)"
    for name in term plain; do finish "$(<$name.id)"; done
    expect "$(restarts_of "$(<term.id)") $(count "a task failed" plain.out) $(count "is being requeued" plain.out)" "0 0 1"
}
