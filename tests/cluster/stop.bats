#!/usr/bin/env bats
# The stop signal.
# shellcheck disable=SC2016,SC2154

load helpers
load stopping

@test "a signal to one rank stops all at one step, with no scontrol in the task, and the script does not go on" {
    for exchange in auto files; do
        RNGCKPT_EXCHANGE=$exchange start $exchange --rng-ckpt -N2 -n4 \
            "srun env PATH=/nowhere $programs/driver listen,ck-$exchange,2000,0,$pace print; echo afterwards"
    done
    for exchange in auto files; do
        listening 1 $exchange.out
        kill -USR1 "$(job_pids "$(<$exchange.id)" driver | tail -n 1)"
    done
    for exchange in auto files; do
        take $exchange
        stops_once_and_ends_exact $exchange.out
        expect "$(told $exchange.out)" "$(requeued_and_resumed)"$'\n'afterwards
    done
}

# Slurm looks at time limits every 30 s.
# bats test_tags=full
@test "the time limit's --signal" {
    id=$(submit --rng-ckpt -N2 -n4 --time=10 --signal=USR1@120 "srun driver listen,ck,2000,0,$pace print")
    # Slurm sends it only once, so it must not fall due before the step is there.
    listening
    scontrol update job "$id" TimeLimit=2
    stops_once_and_ends_exact
}

# bats test_tags=full
@test "only the array task that had the signal is requeued, even the one with the array's own id" {
    array=$(submit --rng-ckpt --array=1-2 -n4 --output=%a.out "srun driver listen,-,2000,0,$pace print")
    for task in 1 2; do listening 1 $task.out; done
    scancel --signal=USR1 "${array}_2"
    id=${array}_2
    stops_once_and_ends_exact 2.out
    job_is "${array}_1" RUNNING
    expect "$(cat 1.out)" listening
}

# bats test_tags=full
@test "a heterogeneous job is requeued, and where Slurm would cancel it for a step that goes on, that is said" {
    work="srun --het-group=0,1 driver listen,-,2000,0,$pace print; echo afterwards"
    parts=(-n1 -w n1 : -n3 -w n2)
    sbatch --parsable --rng-ckpt=state/alone --output=alone.out "${parts[@]}" --wrap="$work" >alone.id
    sbatch --parsable --rng-ckpt=state/busy --output=busy.out "${parts[@]}" \
        --wrap="[ \$RNGCKPT_RESTART = 0 ] && srun --overlap sleep 300 & $work" >busy.id
    for name in alone busy; do
        listening 1 $name.out
        kill -USR1 "$(job_pids "$(<$name.id)" driver | tail -n 1)"
    done
    for name in alone busy; do
        take $name
        wait_until job_has_ended "$id"
        if [[ $name == busy && $(scontrol --version) == *" 26.05."* ]]; then
            expect "$(job_state "$id" | sort -u) $(count "cannot be requeued" busy.out) $(count "and is requeued" busy.out)" "CANCELLED 1 0"
        else
            expect "$(count afterwards $name.out) $(count "and is requeued" $name.out)" "1 1"
            expect "$(results $name.out)" "$(uninterrupted 4 2000)"
        fi
    done
}

# bats test_tags=full
@test "without the plugin, and without the relay, the job is requeued too, whatever squeue says" {
    work="driver listen,-,2000,0,$pace print; echo afterwards"
    export RNGCKPT_SIGNAL=USR2,TERM
    SQUEUE_PARTITION=urgent SQUEUE_USERS=nobody RNGCKPT_DIR=state start library -N2 -n4 "srun --mpi=pmix $work"
    RNGCKPT_RELAY=0 start helper --rng-ckpt -N2 -n4 "srun $work"
    mkdir broken && ln -s /bin/false broken/squeue
    RNGCKPT_DIR=state-2 start unanswered -N2 -n4 "PATH=$PWD/broken:\$PATH srun --mpi=pmix $work"
    for name in library helper unanswered; do
        listening 1 $name.out
        scancel --signal=USR2 "$(<$name.id)"
    done
    for name in library helper unanswered; do
        take $name
        stops_once_and_ends_exact $name.out
        expect "$(count afterwards $name.out)" 1
    done
    expect "$(count "is requeued" helper.out)" 1
}

# bats test_tags=full
@test "the signal gets past wrappers and launchers, which do not go on as if the program had finished" {
    printf '#!/bin/bash\n"$@"\necho afterwards\n' >wrapper
    # Like torchrun, it closes its child's descriptors, and does not handle the signal.
    printf '#!/usr/bin/env python3\nimport subprocess, sys\nsys.exit(subprocess.call(sys.argv[1:]))\n' >launcher
    chmod +x wrapper launcher
    start cgroup --rng-ckpt -N2 -n2 'srun ./wrapper ./launcher env RNGCKPT_DIR=$PWD/own stopper reopen'
    start linuxproc --rng-ckpt -N2 -n2 "srun ./wrapper driver listen,-,2000,0,$pace print"
    start script --rng-ckpt 'stopper; echo afterwards'
    start marks --rng-ckpt -N2 -n2 'srun ./wrapper stopper marks'
    HYDRA_IFACE=lo start mpich --rng-ckpt -N2 -n2 'mpiexec.mpich stopper && echo afterwards' # a requeue can fail it first
    start batch --rng-ckpt -N2 -n2 'srun stopper; echo afterwards'
    for name in cgroup linuxproc script marks mpich batch; do listening 1 $name.out; done
    for name in cgroup marks mpich; do signal_as_cgroup USR1 "$(<$name.id)"; done
    scancel --signal=USR1 "$(<linuxproc.id)"
    scancel --batch --signal=USR1 "$(<script.id)" "$(<batch.id)"
    for name in cgroup:2 linuxproc:2 script:1 marks:2; do
        out=${name%:*}.out
        take "${name%:*}"
        stops_once_and_ends_exact "$out" "${name#*:}"
        expect "$(count afterwards "$out") $(told "$out" | grep ^rng-ckpt:)" "${name#*:} $(requeued_and_resumed)"
    done
    for name in mpich batch; do
        take $name
        stops_once_and_ends_exact $name.out 2
        expect "$(count afterwards $name.out) $(count "is requeued" $name.out)" "1 1"
    done
}

# bats test_tags=full
@test "a signal during start-up is held, or else the job is requeued without a save" {
    start held --rng-ckpt -N2 -n2 "srun stopper gate"
    start opened --rng-ckpt -N2 -n2 "srun driver say,starting await,go listen,-,2000,0,$pace print"
    start killed --rng-ckpt -N2 -n2 "srun stopper gate; echo afterwards"
    for name in held opened killed; do wait_until has_lines 2 starting $name.out; done
    signal_as_cgroup USR1 "$(<held.id)"
    scancel --signal=USR1 "$(<opened.id)" "$(<killed.id)"
    wait_until has_lines 1 "had the stop signal before it could save, and is requeued" killed.out
    touch go
    for name in held opened; do
        take $name
        stops_once_and_ends_exact $name.out 2
    done
    take killed
    finish "$id"
    expect "$(results killed.out)" "$(uninterrupted 2 2000)"
    expect "$(restarts_of "$id") $(count afterwards killed.out)" "1 1"
}

@test "a program or script with a handler of its own gets each signal once, however it is sent" {
    cat >count.py <<'END'
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
print("ready", sys.argv[1], flush=True)
while signal.sigwait([signal.SIGUSR1, signal.SIGUSR2]) == signal.SIGUSR1:
    print("caught in", sys.argv[1], flush=True)
END
    id=$(submit --rng-ckpt "trap 'echo trapped' USR1; srun python3 count.py step & until wait; do :; done")
    wait_until has_lines 1 ready job.out
    signal_as_cgroup USR1 "$id"
    wait_until has_lines 1 "caught in" job.out
    scancel --signal=USR1 "$id"
    wait_until has_lines 2 "caught in" job.out
    scancel --batch --signal=USR1 "$id"
    wait_until has_lines 1 trapped job.out
    signal_as_cgroup USR2 "$id"
    finish "$id"
    expect "$(count "caught in" job.out) $(count trapped job.out) $(restarts_of "$id")" "2 1 0"

    id=$(submit --rng-ckpt "exec python3 count.py script")
    wait_until has_lines 2 ready job.out
    scancel --full --signal=USR1 "$id"
    wait_until has_lines 1 "caught in script" job.out
    scancel --batch --signal=USR2 "$id"
    finish "$id"
    expect "$(count "caught in script" job.out)" 1

    # Such a script sees to its own restart.
    id=$(submit --rng-ckpt "trap : USR1; echo ready; sleep 60 & wait")
    wait_until has_lines 3 ready job.out
    scancel --batch --signal=USR1 "$id"
    run ! finish "$id"
    expect "$(job_state "$id") $(restarts_of "$id")" "FAILED 0"
}

@test "a script that traps the signal decides what its steps get" {
    id=$(submit --rng-ckpt "trap 'echo trapped' USR1; srun driver listen,-,20,0,50 & until wait; do :; done")
    listening
    scancel --batch --signal=USR1 "$id"
    finish "$id"
    expect "$(count trapped job.out) $(count "stopped at" job.out) $(restarts_of "$id")" "1 0 0"
}

# bats test_tags=full
@test "the requeue waits for other steps and tasks that are still saving" {
    start steps --rng-ckpt -n2 'for kind in quick slow; do RNGCKPT_NAME=$kind srun -n1 --exact stopper $kind & done; wait'
    RNGCKPT_EXCHANGE=single start tasks --rng-ckpt -N2 -n2 'srun sh -c "exec stopper \$([ \$SLURM_PROCID = 0 ] || echo slow)"'
    for name in steps tasks; do
        listening 2 $name.out
        signal_as_cgroup USR1 "$(<$name.id)"
    done
    for name in steps tasks; do wait_until has_lines 1 "stopped at" $name.out; done
    sleep 1.5 # a requeue that does not wait comes after half a second
    for name in steps tasks; do expect "$(restarts_of "$(<$name.id)")" 0; done
    touch written
    for name in steps tasks; do
        finish "$(<$name.id)"
        expect "$(count "stopped at" $name.out) $(count "resumed at" $name.out) $(count "is requeued" $name.out)" "2 2 1"
    done
}

# bats test_tags=full
@test "a job that stops and is not requeued ends visibly, and says how to go on" {
    start fixed --rng-ckpt=state/fixed --no-requeue -n2 "srun stopper; echo afterwards"
    start unsaved --rng-ckpt=state/unsaved -n2 "srun stopper unsaved; true"
    start failed --rng-ckpt=state/failed -n2 "srun driver listen,/dev/null/ck,2000,0,50; true"
    start nowhere --rng-ckpt=state/nowhere -n2 "srun stopper; true"
    listening 1 nowhere.out
    rm -r state/nowhere && touch state/nowhere
    for name in fixed unsaved failed nowhere; do
        listening 1 $name.out
        signal_as_cgroup USR1 "$(<$name.id)"
    done
    take fixed
    ends_unfinished CANCELLED fixed.out
    has_lines 1 "job $id cannot be requeued: .*disabled" fixed.out
    take unsaved
    ends_unfinished FAILED unsaved.out
    take failed
    ends_unfinished FAILED failed.out
    take nowhere
    ends_unfinished CANCELLED nowhere.out

    run -75 srun --rng-ckpt=state/alone -n2 stopper stuck
    says "only a job from sbatch can be"
    says "submit it again with --rng-ckpt=$PWD/state/alone"
}

# bats test_tags=full
@test "a save on SIGTERM: a cancelled job stays cancelled, and one that Slurm requeues is requeued once" {
    for name in cancelled requeued; do start $name --rng-ckpt=state/$name -N2 -n2 "srun stopper; echo afterwards"; done
    start grace --rng-ckpt -N2 -n2 "srun bash -c 'stopper; true'; echo afterwards"
    for name in cancelled requeued grace; do listening 1 $name.out; done
    scancel "$(<cancelled.id)"
    scontrol requeue "$(<requeued.id)"
    signal_as_cgroup TERM "$(<grace.id)" # as at the start of a preemption's GraceTime
    take cancelled
    ends_unfinished CANCELLED cancelled.out
    expect "$(restarts_of "$id")" 0
    rng-ckpt verify state/cancelled
    for name in requeued grace; do
        take $name
        stops_once_and_ends_exact $name.out 2
        expect "$(told $name.out)" "$(requeued_and_resumed)"$'\n'afterwards
    done
}

# bats test_tags=full
@test "a save on SIGTERM: a preempted job is requeued once" {
    id=$(submit --rng-ckpt -N2 -n4 "srun stopper")
    listening
    srun -p urgent -N4 --exclusive true
    stops_once_and_ends_exact
    expect "$(told job.out)" "$(requeued_and_resumed)"
}

# bats test_tags=full
@test "at its time limit a job ends TIMEOUT and says how to go on, whether or not it saves on SIGTERM" {
    start saving --rng-ckpt=state/saving --no-requeue --time=10 -N2 -n2 "srun stopper; echo afterwards"
    start plain --rng-ckpt=state/plain --no-requeue --time=10 -N2 -n2 "srun driver listen,-,9000,1,50"
    for name in saving plain; do
        listening 1 $name.out
        scontrol update job "$(<$name.id)" EndTime=now+2
    done
    for name in saving plain; do
        take $name
        ends_unfinished TIMEOUT $name.out
        expect "$(restarts_of "$id") $(count "reached its time limit" $name.out)" "0 1"
    done
    rng-ckpt verify state/saving
}
