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
    expected=$(uninterrupted 4 20)
    finish "$(submit -J on -N2 -n4 "srun driver draw,10 checkpoint,-")"
    finish "$(submit -J on -N2 -n4 "srun driver resume draw,10 print exchange")"
    expect "$(results job.out)" "$expected"
    expect "$(count 'exchange .* connected 0' job.out)" 4

    finish "$(submit -J on -N2 -n4 --no-rng-ckpt 'srun driver draw,10 print; srun env')"
    [[ $(results job.out) != "$expected" ]]
    expect "$(count '^RNGCKPT_DIR=\|^PMIX_RANK=' job.out)" 0
}

@test "with default=on, srun alone has it, and one step of a job can opt out" {
    configure_plugin default=on "dir=$PWD/state"
    expect "$(seen RNGCKPT_DIR)" "$PWD/state"
    expect "$(seen PMIX_RANK)" unset
    expect "$(seen PMIX_RANK --rng-ckpt)" 0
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

@test "default=on keeps a user's own RNGCKPT_DIR, and its leniency reaches no job or step that has asked" {
    configure_plugin default=on "dir=$PWD/site"
    printf '#!/bin/sh\necho "${RNGCKPT_DIR##*/},$RNGCKPT_SITE_DEFAULT,$RNGCKPT_ON_MISMATCH,${PYTHONHASHSEED:+seed}"\n' >show
    chmod +x show
    finish "$(submit './show; srun ./show; RNGCKPT_DIR=own srun ./show; srun --rng-ckpt ./show; srun --no-rng-ckpt ./show
        RNGCKPT_ON_MISMATCH=error srun --rng-ckpt=flag ./show
        for flag in --rng-ckpt=child --no-rng-ckpt --quiet; do sbatch -Q $flag --output=$flag.out ./show; done')"
    wait_until queue_is_empty
    expect "$(grep -hv ^rng-ckpt: job.out ./--{rng-ckpt=child,no-rng-ckpt,quiet}.out | xargs)" \
        "site,1,warn, site,1,warn, own,,, site,,,seed ,,, flag,,error,seed child,,,seed ,,, site,1,warn,"
    expect "$(RNGCKPT_DIR=$PWD/own srun ./show)" "own,,,"

    # A script's own directory is strict even where no step starts.
    RNGCKPT_DIR=own srun -n2 driver checkpoint,-
    run ! finish "$(submit 'RNGCKPT_DIR=own driver resume')"
    has_lines 1 "error 9" job.out
}

@test "default=on changes no signal, process or array variable, and needs no directory that can be written" {
    facts='grep ^Sig[BIC] /proc/self/status; cat /proc/$PPID/comm; echo $SLURM_MPI_TYPE $SLURM_ARRAY_TASK_ID'
    configure_plugin
    plain=$(SLURM_ARRAY_TASK_ID=3 srun sh -c "$facts")
    configure_plugin default=on
    expect "$(SLURM_ARRAY_TASK_ID=3 srun sh -c "$facts")" "$plain"
    id=$(submit "srun driver say,open await,go")
    wait_until has_lines 1 open job.out
    scancel --signal=USR1 "$id"
    run ! finish "$id"
    expect "$(restarts_of "$id")" 0

    mkdir -m 555 closed && cd closed
    as_user srun --mpi=pmix -n2 --chdir="$OLDPWD" driver checkpoint,model
    rng-ckpt verify ../model
}

@test "default_partitions= and default_accounts= turn it on only there, and the flag works anywhere" {
    configure_plugin default_partitions=ma,urgent,mains default_accounts=physics "dir=$PWD/state"
    expect "$(seen RNGCKPT_SITE_DEFAULT -p urgent) $(seen RNGCKPT_DIR -p main)" "1 unset"
    expect "$(seen RNGCKPT_SITE_DEFAULT -A physics) $(seen RNGCKPT_DIR -A biology)" "1 unset"
    expect "$(seen RNGCKPT_DIR -p main --rng-ckpt)" "$PWD/state"
    for option in --partition=urgent --account=physics --account=biology; do
        finish "$(submit $option 'srun sh -c "echo \${RNGCKPT_SITE_DEFAULT-unset}"')"
    done
    expect "$(xargs <job.out)" "1 1 unset"
}

@test "marks=off, pmix=off and relay=off each leave that part out, and a job still resumes" {
    configure_plugin marks=off pmix=off relay=off
    expect "$(seen RNGCKPT_MARK_MEMORY --rng-ckpt) $(seen PMIX_RANK --rng-ckpt) $(seen RNGCKPT_RELAY_SOCKET --rng-ckpt)" \
        "none unset unset"
    finish "$(submit --rng-ckpt=state -N2 -n2 'srun driver draw,3 checkpoint,-; srun driver resume draw,2 print exchange')"
    expect "$(results job.out) $(count 'connected 0' job.out)" "$(uninterrupted 2 5) 2"
}

# bats test_tags=full
@test "idle_requeues= ends a job that stops again and again without progress" {
    build stopper tests/programs/stopper.c
    configure_plugin idle_requeues=1
    id=$(submit --rng-ckpt "srun stopper stuck")
    run ! finish "$id"
    expect "$(job_state "$id") $(restarts_of "$id") $(count "is requeued" job.out)" "CANCELLED 1 1"
    has_lines 1 "stopped 2 times in a row without progress" job.out
}

@test "the marks of 128 tasks are stored on a slow file system, by a few helpers within one budget" {
    cc -shared -fPIC -o slow_disk.so "$source_root/tests/programs/slow_disk.c"
    printf '#!/bin/sh\necho >>%s/helpers\nLD_PRELOAD=%s/slow_disk.so exec %s "$@"\n' "$PWD" "$PWD" \
        "$RNGCKPT_CLUSTER/prefix/libexec/rng-ckpt/task-exit" >helper
    chmod 755 helper
    configure_plugin "helper=$PWD/helper"
    run ! srun --rng-ckpt=state --mpi=none -N1 -n128 --overcommit driver draw,1 mark kill
    expect "$(find state -name 'rank-*.json' | wc -l) $(count "may be lost")" "128 0"
    (($(wc -l <helpers) <= 4))
}

@test "a helper that is started again after a SIGKILL skips the marks that are stored" {
    cat >helper <<END
#!/bin/sh
$RNGCKPT_CLUSTER/prefix/libexec/rng-ckpt/task-exit "\$@"
ls -i $PWD/state/default.marks/rank-0.json >>$PWD/inodes
! mkdir $PWD/killed 2>/dev/null || kill -KILL \$\$
END
    chmod 755 helper
    configure_plugin "helper=$PWD/helper"
    run ! srun --rng-ckpt=state driver draw,1 mark kill
    expect "$(uniq -c inodes | awk '{ print $1 }')" 2
    expect "$(srun --rng-ckpt=state driver unmark print)" "$(uninterrupted 1 1)"
}

# bats test_tags=full
@test "marks are stored although the SIGKILL of a cancelled job hits the helper again and again" {
    printf '#!/bin/sh\n[ "$1 $2" != "after-tasks 0" ] || sleep 3 || kill -KILL $$\nexec %s "$@"\n' \
        "$RNGCKPT_CLUSTER/prefix/libexec/rng-ckpt/task-exit" >helper
    chmod 755 helper
    configure_plugin "helper=$PWD/helper"
    id=$(submit --rng-ckpt=state -N1 -n8 "srun sh -c 'trap \"\" TERM; exec driver mark say,marked await,go'")
    wait_until has_lines 8 marked job.out
    scancel "$id"
    wait_until job_has_ended "$id"
    expect "$(find state -name 'rank-*.json' | wc -l) $(sinfo -h -t drain -o %N)" "8 "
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
    # One limit for each of these tasks would be more than the 30 s.
    run -0 as_user timeout 30 srun --rng-ckpt -N1 -n40 driver mark exit,0
    says "rng-ckpt: $(as_user id -un) 2097152"
    expect "$(count "did not end within")" 1
    expect "$(sinfo -h -t drain -o %N)" ""
}

has_ended() { ! grep -qs slurmd "/proc/$1/cmdline"; }

@test "a bad argument is logged once, when slurmd starts, and stops no job" {
    local bad=(defualt=on default=yes python= timeout=0 helper_timeout=soon dir=%q helper=relative shim=relative %s%n marks=no idle_requeues=-1 default_accounts=)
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
