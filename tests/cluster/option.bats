#!/usr/bin/env bats
# The flag: where it is taken, what a task gets, and that a job without it sees nothing.
# shellcheck disable=SC2016

load helpers

show='echo "$RNGCKPT_DIR $RNGCKPT_RESTART ${PMIX_RANK:+pmix}"'

@test "sbatch, salloc and srun list the flag in their help" {
    for command in sbatch salloc srun; do
        run "$command" --help
        says "--rng-ckpt=[DIR]"
    done
}

@test "on srun it gives each task the directory and PMIx" {
    run srun --rng-ckpt=state -N2 -n2 bash -c "$show"
    expect "$(count "^$PWD/state 0 pmix$")" 2
}

@test "on sbatch, in an SBATCH line and on salloc it reaches the inner srun, after a cd" {
    printf '#!/bin/sh\n#SBATCH --rng-ckpt=line\ncd /\nsrun bash -c %s\n' "'$show'" >job.sh
    finish "$(sbatch --parsable -o job.out job.sh)"
    expect "$(count "^$PWD/line 0 pmix$" job.out)" 1
    finish "$(sbatch --parsable -o job.out --rng-ckpt=flag job.sh)"
    expect "$(count "^$PWD/flag 0 pmix$" job.out)" 1
    run salloc --rng-ckpt=alloc sh -c "cd /; srun bash -c '$show'"
    expect "$(count "^$PWD/alloc 0 pmix$")" 1
}

@test "--export=NONE loses nothing, in the script or in its steps" {
    finish "$(submit --rng-ckpt=state "$(no_export)" "$show; export SLURM_CONF=$SLURM_CONF PATH=$PATH; cd /; srun /bin/bash -c '$show'")"
    expect "$(count "^$PWD/state 0 $" job.out)" 1
    expect "$(count "^$PWD/state 0 pmix$" job.out)" 1
}

@test "the default is one directory for each job and each array task" {
    id=$(submit --rng-ckpt "$show")
    finish "$id"
    expect "$(head -n 1 job.out)" "$PWD/rng-ckpt-$id 0 "
    finish "$(submit --rng-ckpt --array=1-3 "$show")"
    expect "$(grep "^$PWD/rng-ckpt-" job.out | sort -u | wc -l)" 4
}

@test "tasks of an array, jobs from a job, and a job whose id comes again do not resume each other's work" {
    work='driver loop,-,5,5,0; echo "dir $RNGCKPT_DIR"'
    finish "$(submit --rng-ckpt=array --array=1-2%1 "$work")"
    printf '#!/bin/sh\n%s\n' "$work" >job.sh
    finish "$(submit --rng-ckpt=parent "$work; sbatch --parsable --open-mode=append -o job.out job.sh >child")"
    finish "$(<child)"
    id=$(submit --hold --rng-ckpt "$work; srun printenv RNGCKPT_DIR")
    RNGCKPT_DIR=rng-ckpt-$id driver checkpoint,-
    scontrol release "$id"
    finish "$id"
    other=$(echo "rng-ckpt-$id"-*)
    expect "$(sed -n "s|^dir $PWD/||p" job.out | xargs)" "array/task-1 array/task-2 parent parent/job-$(<child) $other"
    expect "$(tail -n 1 job.out) $(count resumed job.out)" "$PWD/$other 0"
    has_lines 1 "to go on with this job's work, give it --rng-ckpt=$PWD/parent" job.out

    # Without a script. The next job's id is known, since nothing else submits.
    RNGCKPT_DIR=rng-ckpt-$((++id)) driver checkpoint,-
    run -0 srun --rng-ckpt -N2 -n2 driver resume
    says "rng-ckpt-$id is from another job with the same id"
}

# bats test_tags=full
@test "a job has one PYTHONHASHSEED, in its script, its steps and its next run, and other jobs have others" {
    show='printenv PYTHONHASHSEED'
    id=$(submit --rng-ckpt --array=1-2 --output=%a.out "$show; srun $show; srun --rng-ckpt=own $show 2>/dev/null
        if [ \$SLURM_ARRAY_TASK_ID\$RNGCKPT_RESTART = 10 ]; then
            sbatch -Q -o child.out --wrap '$show'; scontrol requeue \$SLURM_ARRAY_JOB_ID''_1; sleep 60
        fi")
    finish "$id"
    wait_until queue_is_empty
    expect "$(for name in 1 2 child; do grep -x '[0-9]*' $name.out; done | uniq -c | awk '{ print $1 }' | xargs)" "6 3 1"
    expect "$(cat ./*.out | grep -x '[0-9]*' | sort -u | wc -l)" 3
    expect "$(PYTHONHASHSEED=random srun --rng-ckpt printenv PYTHONHASHSEED 2>/dev/null)" random
}

@test "periodic checkpoints are removed when the job has finished, and only then" {
    cp "$source_root/tests/golden/v1/run.json" .
    make='mkdir -p $RNGCKPT_DIR/periodic $RNGCKPT_DIR/runs/a/1; touch $RNGCKPT_DIR/other $RNGCKPT_DIR/periodic/a.1.1.ckpt
        sed s/\"60\"/\"$SLURM_JOB_ID\"/ run.json >$RNGCKPT_DIR/runs/a/1/1.json'
    others='sed s/60/0/ run.json >shared/runs/a/1/2.json; touch shared/periodic/lattice shared/periodic/a.1.2.ckpt'
    submit --rng-ckpt=shared "$make; $others"
    submit --rng-ckpt=finished "$make; mkdir -p finished/periodic/a.1.1.ckpt.d/7/rank-0; touch finished/periodic/a.1.1.ckpt.d/7/x"
    submit --rng-ckpt=alone-%j 'mkdir -p $RNGCKPT_DIR/periodic/any/7; touch $RNGCKPT_DIR/periodic/any/7/x $RNGCKPT_DIR/other'
    submit --rng-ckpt=failed "$make; exit 1"
    submit --rng-ckpt=step-failed "$make; srun false; true"
    submit --rng-ckpt=cancelled "$make; trap 'exit 0' TERM; scancel \$SLURM_JOB_ID; sleep 60 & wait"
    submit --rng-ckpt=linked "mkdir linked mine; ln -s ../mine linked/periodic; $make"
    wait_until queue_is_empty
    expect "$(ls alone-*)" other
    expect "$(echo finished/[op]* shared/periodic/*)" "finished/other shared/periodic/a.1.2.ckpt shared/periodic/lattice"
    expect "$(echo ./*/periodic/a.1.1.ckpt | sed 's|/periodic/a.1.1.ckpt||g')" "./cancelled ./failed ./linked ./step-failed"
}

@test "DIR's codes are expanded, and a % in the submit directory is not" {
    mkdir '50%j' && cd '50%j'
    id=$(submit --rng-ckpt='%u/%x-%A_%a%%' --array=7 --job-name=a/b --output="$OLDPWD/job.out" "srun -J other bash -c '$show'")
    finish "$id"
    expect "$(head -n 1 ../job.out)" "$PWD/$(id -un)/a_b-${id}_7% 0 pmix"
}

@test "a step can name its own directory, or opt out" {
    finish "$(submit --rng-ckpt=state "mkdir sub; cd sub; for flag in --rng-ckpt=state --rng-ckpt --no-rng-ckpt; do
        srun \$flag bash -c '$show'; done")"
    expect "$(grep -v ^rng-ckpt: job.out)" "$PWD/sub/state 0 pmix"$'\n'"$PWD/state 0 pmix"$'\n'"  "
}

@test "a bad DIR is refused at submit, with its cause" {
    touch file
    mkdir -m 555 closed
    ln -s nowhere dangling
    while IFS='|' read -r dir cause; do
        for command in "sbatch --wrap=true" "salloc true" "srun true"; do
            # shellcheck disable=SC2086
            run ! as_user ${command% *} "--rng-ckpt=$dir" ${command#* }
            says "$cause"
        done
    done <<END
file|file is not a directory
file/below|file is not a directory
closed/%j|cannot write in $PWD/closed: Permission denied
dangling|No such file
a%zb|%z is not one of
trailing%|is not one of
|is empty
~/state|nothing expands ~
$(printf 'x%.0s' {1..300})|longer than
END
    queue_is_empty
}

@test "a job without the flag has the environment and descriptors that it has without the plugin" {
    sed "s|^PlugStackConfig=.*|PlugStackConfig=/dev/null|" "$SLURM_CONF" >bare.conf
    names='env | cut -d= -f1 | sort; echo "${SLURM_MPI_TYPE:-} ${PYTHONPATH:-}"; ls /proc/$$/fd'
    run srun bash -c "$names" --rng-ckpt
    expect "$output" "$(SLURM_CONF=$PWD/bare.conf srun bash -c "$names")"
    expect "$(grep -vx 'RNGCKPT_\(CLUSTER\|PYTHON\|SLURM\)' <<<"$output" | grep -c -e RNGCKPT -e PMIX_RANK -e /shim -e ^100$)" 0
    run srun echo --rng-ckpt
    expect "$output" --rng-ckpt
    expect "$(ls -A)" bare.conf
}

@test "another MPI plugin, chosen by the user or by the site, stays" {
    type='echo "$SLURM_MPI_TYPE ${PMIX_RANK:-no}"'
    expect "$(srun --rng-ckpt --mpi=pmi2 bash -c "$type" 2>/dev/null)" "pmi2 no"
    expect "$(SLURM_MPI_TYPE=pmi2 srun --rng-ckpt bash -c "$type" 2>/dev/null)" "pmi2 no"
    sed "s/^MpiDefault=.*/MpiDefault=pmi2/" "$SLURM_CONF" >site.conf
    SLURM_CONF=$PWD/site.conf run -0 srun --rng-ckpt -n2 driver checkpoint,- exchange
    expect "$(count "connected 0")" 2
    SLURM_CONF=$PWD/site.conf run -0 srun --rng-ckpt --mpi=pmix -n2 driver checkpoint,-
}

@test "where Slurm has no PMIx the flag still breaks no job" {
    plugins=$(scontrol show config | sed -n 's/^PluginDir *= //p')
    mkdir plugins && ln -s "$plugins"/*.so plugins/ && rm plugins/mpi_pmix*
    { cat "$SLURM_CONF" && echo "PluginDir=$PWD/plugins"; } >site.conf
    SLURM_CONF=$PWD/site.conf run -0 srun --rng-ckpt=state -n2 bash -c "$show"
    expect "$(count "^$PWD/state 0 $")" 2
}

@test "the shim goes to the end of PYTHONPATH, once" {
    finish "$(PYTHONPATH=/mine submit --rng-ckpt 'srun printenv PYTHONPATH')"
    expect "$(head -n 1 job.out)" "/mine:$RNGCKPT_CLUSTER/prefix/share/rng-ckpt/shim"
}

@test "a job that does not use the flag is warned once, and gets no directory" {
    finish "$(submit --rng-ckpt=state -N2 -n4 "srun true; srun true")"
    expect "$(count "nothing used it" job.out)" 1
    run -0 srun --rng-ckpt=state -N2 -n4 true
    expect "$(count "nothing used it")" 1
    [[ ! -e state ]]
}

@test "a job that uses it in one of its steps is told nothing" {
    finish "$(submit --rng-ckpt=state -N2 -n4 "srun true; srun driver checkpoint,-; srun true")"
    expect "$(cat job.out)" ""
    expect "$(ls -A state)" $'default.checks\ndefault.lock\ndefault.rng.json\ndefault.saves'
}

@test "when tasks fail on several nodes, the newest complete checkpoint is named once" {
    run ! finish "$(submit --rng-ckpt=state -N4 -n8 \
        "srun driver draw,1 checkpoint,ck@ draw,1 checkpoint,ck@ draw,1 save,ck@ exit,3")"
    expect "$(grep ^rng-ckpt: job.out)" "rng-ckpt: a task failed; the newest complete checkpoint is $PWD/ck2 (step 2)"
    run ! srun --rng-ckpt=state -N4 -n8 driver agree 7:exit,3
    expect "$(count "newest complete checkpoint is $PWD/ck2")" 1
}

@test "it is named after SIGKILL and SIGTERM too, when srun is behind with the task's output" {
    srun --rng-ckpt=state driver draw,1 checkpoint,ck
    for signal in KILL TERM; do
        run ! srun --rng-ckpt=state --label bash -c 'yes "" | head -n 20000 >&2; kill -"$1" $$' - "$signal"
        expect "$(count "newest complete checkpoint is $PWD/ck")" 1
    done
}
