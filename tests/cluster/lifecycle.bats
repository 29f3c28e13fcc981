#!/usr/bin/env bats
# What a cluster does to a job. In its first run each job saves step 5, goes on, and waits to be hit.
# shellcheck disable=SC2016

load helpers

job='if [ "$RNGCKPT_RESTART" = 0 ]; then srun driver loop,ck,7,5,0 0:say,waiting await,go; fi
srun driver loop,ck,20,5,0 print'

start() {
    id=$(submit --rng-ckpt -N2 -n4 "$@" "$job")
    wait_until has_lines 1 waiting job.out
}

ends_exact() {
    finish "$id"
    expect "$(count "^resumed at 5$" job.out)" 1
    expect "$(results job.out)" "$(uninterrupted 4 20)"
}

# bats test_tags=full
@test "scontrol requeue" {
    start
    scontrol requeue "$id"
    ends_exact
}

# bats test_tags=full
@test "scontrol requeuehold, then release" {
    start
    scontrol requeuehold "$id"
    wait_until job_is "$id" PENDING
    scontrol release "$id"
    ends_exact
}

# bats test_tags=full
@test "preemption by a partition of higher priority" {
    start
    srun -p urgent -N4 --exclusive true
    ends_exact
}

# bats test_tags=full
@test "a node whose slurmd, slurmstepd and tasks are killed" {
    start --nodelist=n1,n2
    mapfile -t victims < <(
        find /proc/[0-9]*/fd -maxdepth 1 -lname "$RNGCKPT_CLUSTER/log/n2.log" 2>/dev/null | cut -d/ -f3
        job_pids "$id" driver n2
    )
    ((${#victims[@]} >= 3))
    kill -KILL "${victims[@]}"
    scontrol update nodename=n2 state=down reason=test
    "$source_root/etc/cluster/local-cluster" start-node "$RNGCKPT_CLUSTER" n2
    ends_exact
}

# bats test_tags=full
@test "a suspension longer than the time limit, in the middle of a save" {
    id=$(RNGCKPT_TIMEOUT=5 submit --rng-ckpt -N2 -n4 'srun driver agree 0:say,waiting 3:await,go loop,ck,20,5,0 print')
    wait_until has_lines 1 waiting job.out
    scontrol suspend "$id"
    sleep 9 # Slurm stops the tasks two seconds after it has asked them to
    touch go
    scontrol resume "$id"
    finish "$id"
    expect "$(results job.out)" "$(uninterrupted 4 20)"
}

# Slurm's PMIx server on the other node is then trying to reach the dead one, and srun is waiting for it.
# bats test_tags=full
@test "a slurmstepd that dies during saves over PMIx does not harm the next run" {
    id=$(RNGCKPT_EXCHANGE=pmix submit --rng-ckpt -w n3,n4 -n4 'srun driver loop,ck,300,5,$((RNGCKPT_RESTART ? 30 : 100)) print')
    wait_until test -e ck
    for pid in $(pgrep -f "^slurmstepd: \[$id\.0\]"); do
        [[ ! $(find "/proc/$pid/fd" -lname "$RNGCKPT_CLUSTER/log/n4.log") ]] || kill -KILL "$pid"
    done
    sleep 2 # for the next save to begin
    scontrol requeue "$id"
    finish "$id"
    expect "$(results job.out)" "$(uninterrupted 4 300)"
}

# bats test_tags=full
@test "one task of an array is requeued, and each resumes its own" {
    id=$(submit --rng-ckpt --array=1-2 -n2 --output=%a.out 'n=$SLURM_ARRAY_TASK_ID
        if [ "$RNGCKPT_RESTART" = 0 ]; then srun driver loop,-,$n,1,0 0:say,waiting await,go; fi
        srun driver loop,-,9,1,0 print')
    for task in 1 2; do wait_until has_lines 1 waiting $task.out; done
    scontrol requeue "${id}_2"
    wait_until job_is "${id}_2" PENDING
    touch go
    finish "$id"
    for task in 1 2; do
        expect "$(grep ^resumed $task.out)" "resumed at $task"
        expect "$(results $task.out)" "$(uninterrupted 2 9)"
    done
}

@test "steps in turn and at once resume by their names" {
    script='step() { RNGCKPT_NAME=$1 srun --overlap -n2 driver "loop,-,$2,1,20" print >"$1.out"; }
        step first $((3 + more)); step second $((4 + more)) & step third $((5 + more)); wait'
    for more in 0 10; do finish "$(more=$more submit --rng-ckpt=state -n2 "$script")"; done
    steps=3
    for name in first second third; do
        expect "$(grep ^resumed $name.out)" "resumed at $steps"
        expect "$(results $name.out)" "$(uninterrupted 2 $((10 + steps)))"
        ((++steps))
    done
}

@test "several programs in turn in one task" {
    run -0 srun --rng-ckpt=state -N3 -n7 bash -c 'for steps in 1 2 3 4 5; do driver loop,-,$steps,1,0 print || exit; done'
    expect "$(count ^resumed)" 4
    expect "$(results <<<"$output")" "$(uninterrupted 7 5)"
}

@test "a program that forks, and ranks that finish at different times" {
    for exchange in pmix direct files; do
        RNGCKPT_EXCHANGE=$exchange run -0 timeout 60 srun --rng-ckpt=$exchange -N2 -n4 \
            driver mark loop,-,2,1,0 fork loop,-,4,1,0 1:sleep,500 print
        expect "$(count "child save 2 mark 2")" 4
        expect "$(results <<<"$output")" "$(uninterrupted 4 4)"
    done
}

# bats test_tags=full
@test "a user other than root, with --export=NONE" {
    # For NONE, newer releases hold the job of a user who has no login shell. NIL drops the same variables.
    if [[ $(scontrol --version) == *" 22."* ]]; then nothing=NONE; else nothing=NIL; fi
    id=$(as_user sbatch --parsable --requeue --open-mode=append -o job.out --rng-ckpt --export=$nothing -N2 -n4 \
        --wrap "export SLURM_CONF=$SLURM_CONF PATH=$PATH; ${job//driver/$programs/driver}")
    wait_until has_lines 1 waiting job.out
    scontrol requeue "$id"
    ends_exact
    expect "$(stat -c %U "rng-ckpt-$id"/* ck.rng.json | sort -u)" "$(as_user id -un)"
}

# Slurm 26.05 cancels such a job if it is requeued while a step runs, also without the plugin.
@test "a heterogeneous job is one group with one directory" {
    job='if [ "$RNGCKPT_RESTART" = 0 ]; then srun driver loop,ck,7,5,0; echo waiting; sleep 60; fi
        srun driver loop,ck,20,5,0 print'
    id=$(sbatch --parsable --requeue --open-mode=append -o job.out --rng-ckpt -n1 -w n1 : -n3 -w n2 \
        --wrap "${job//srun/srun --het-group=0,1}")
    wait_until has_lines 1 waiting job.out
    scontrol requeue "$id"
    ends_exact
    expect "$(echo rng-ckpt-*)" "rng-ckpt-$id"
}

@test "a heterogeneous step gets PMIx only from Slurm 24.11 on, since an older srun can hang at its end" {
    release=$(scontrol --version | sed 's/[^0-9]*\([0-9]*\)\.\([0-9]*\).*/\1\2/')
    if ((release < 2411)); then exchange=direct; else exchange=pmix; fi
    finish "$(sbatch --parsable -o job.out --rng-ckpt -n1 -w n1 : -n3 -w n2 --wrap "srun --het-group=0,1 driver checkpoint,ck")"
    srun --rng-ckpt=state -n1 -w n1 driver checkpoint,own : -n3 -w n2 driver checkpoint,own
    expect "$(recorded ck) $(recorded own)" "$exchange $exchange"
}

# bats test_tags=full
@test "a requeued job that starts from nothing although it has a checkpoint is told so" {
    job='srun driver draw,5 checkpoint,ck 0:say,waiting "await,go"'
    start
    expect "$(count "starting from nothing" job.out)" 0
    scontrol requeue "$id"
    wait_until job_is "$id" PENDING
    touch go
    finish "$id"
    expect "$(count "starting from nothing, although it has the checkpoint $PWD/ck of step 5" job.out)" 1
}

@test "a second live job on one directory is refused, and a dead one blocks nothing" {
    start --rng-ckpt=state
    run -1 srun --rng-ckpt=state -n4 driver checkpoint,ck
    expect "$(count "error 13 .*another live program in job $id")" 4
    RNGCKPT_NAME=other srun --rng-ckpt=state -n2 driver checkpoint,-
    scancel "$id"
    wait_until job_has_ended "$id"
    expect "$(srun --rng-ckpt=state -n4 driver loop,ck,20,5,0 print | results)" "$(uninterrupted 4 20)"
}
