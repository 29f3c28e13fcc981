#!/usr/bin/env bats
# Runs whose files were lost, moved, copied or linked.

load helpers

export RNGCKPT_DIR=state

# start DIR CHECKPOINT: a run of three saves in DIR.
start() { need_driver && mkdir -p "$1" && (cd "$1" && driver "loop,$2,30,10,0"); }
latest_in() { (cd "$1" && driver latest 2>&1 | sed "s|$BATS_TEST_TMPDIR/||g"); }

@test "a killed run whose manifest is lost does not overwrite its checkpoint, unless told to go on" {
    need_driver
    mkdir run && cd run
    for steps in 10 30; do
        rm -rf ./*
        run driver "loop,model,$steps,10,0" kill
        rm model.rng*
        run -1 driver loop,model,5,5,0
        says "model is there, but its manifest $PWD/model.rng.json is gone"
        expect "$(cat model)" "$steps"
    done
    run -3 rng-ckpt latest state
    RNGCKPT_ON_MISMATCH=warn run -0 driver loop,model,5,5,0
    expect "$(count "warning: starting from nothing")" 1
}

@test "a missing folder is a warning, and in a requeued job an error" {
    start run scratch/ck@
    cd run && mv scratch away
    run -0 driver resume
    says "warning: starting from nothing, although $PWD/state records a save: the folder of $PWD/scratch/ck30 is gone"
    RNGCKPT_RESTART=1 run -1 driver resume
    says "bring it back"
    RNGCKPT_RESTART=1 run -0 driver save,other
    says "this job was requeued and is starting from nothing"
}

@test "periodic checkpoints go without a word" {
    start run state/periodic/ck@
    rm -r run/state/periodic
    expect "$(RNGCKPT_RESTART=1 latest_in run)" "0 error 1 no checkpoint is recorded in run/state"
    run -1 rng-ckpt latest run/state
}

@test "verify fails when the newest save of a directory cannot be used, while latest goes back" {
    start run ck@
    for harm in "truncate -s 100" rm; do
        $harm run/ck30.rng.json
        run -1 rng-ckpt verify run/state
        says "the newest save in $PWD/run/state cannot be used"
        expect "$(rng-ckpt verify --json run/state 2>/dev/null | jq .ok)" false
        expect "$(rng-ckpt latest run/state 2>/dev/null)" "$PWD/run/ck20"
    done
}

@test "a record that is emptied or zeroed is no first run, and the next save replaces it" {
    start run ck@
    cd run
    for size in 0 300; do
        head -c $size /dev/zero >state/default.saves
        run -3 rng-ckpt latest state
        run -0 driver checkpoint,new
        says "a new one was begun"
        expect "$(rng-ckpt latest state) $(stat -c %s state/default.saves.damaged)" "$PWD/new $size"
    done
}

@test "a directory that is removed under a live program is made again" {
    need_driver
    mkdir run && cd run
    coproc driver checkpoint,ck say,saved await,go draw,1 checkpoint,ck 2>&1
    pid=$COPROC_PID
    exec {said}<&"${COPROC[0]}"
    read -ru "$said"
    rm -r state && touch go
    [[ $(cat <&"$said") == *"was removed while the job ran"* ]]
    wait "$pid"
    expect "$(rng-ckpt latest --json state | jq .step)" 1
}

@test "a copy never resumes from the original's files" {
    start A ck@
    cp -r A B && cp -al A linked
    expect "$(latest_in B) $(latest_in linked)" "0 latest B/ck30 30 0 latest linked/ck30 30"
    rm B/ck30*
    expect "$(latest_in B)" "0 latest B/ck20 20"
    rm B/ck*
    [[ $(latest_in B) == *"error 1 no checkpoint recorded in B/state is left"* ]]
    cp -r A/state A/branch
    [[ $(RNGCKPT_DIR=branch latest_in A) == *"error 5 "*"A/ck30 belongs to A/state, of which this directory is a copy" ]]
    mkdir C scratch && ln -s ../scratch C/out && start C out/ck && cp -a C D
    [[ $(latest_in D) == *"error 5 "*"is a copy" ]]
    start other ck@ && cp -r A/state other
    [[ $(latest_in other) == *"error 5 "*"other/ck30 was saved by another run" ]]
}

@test "a copy of a run that was killed between a save and its checkpoint has the checkpoint's states" {
    start A ck
    [[ $(stat -c %W A/ck) != 0 ]] || skip "this file system does not record when files are born"
    touch -d '2020-01-01 00:00:00.5' A/ck
    (cd A && driver resume draw,10 save,ck)
    cp -a A B
    expect "$(latest_in B)" "0 latest B/ck 30"
}

@test "a moved run is followed, however its directory is named" {
    RNGCKPT_DIR=../rng-ckpt-12 start A/work ck
    mv A B && mv B/rng-ckpt-12 B/state && ln -s B/state link
    for dir in B/state B/work/../state link; do expect "$(rng-ckpt latest $dir)" "$PWD/B/work/ck"; done
    expect "$(cd B/state && rng-ckpt latest .)" "$PWD/B/work/ck"
    start C ck && mkdir elsewhere && mv C/state elsewhere
    expect "$(latest_in elsewhere)" "0 latest C/ck 30"
}

@test "a link to a checkpoint has its target's states, or those saved under its own name" {
    start run ck@
    cd run && ln -s ck30 last && ln -s last again
    expect "$(driver restore,again print)" "$(driver draw,30 print)"
    expect "$(rng-ckpt verify last)" "last: ok (step 30, 1 rank)"
    driver restore,last draw,10 save,last
    expect "$(driver restore,last print)" "$(driver draw,30 print)"
    echo "step 40" >last
    expect "$(driver restore,last print)" "$(driver draw,40 print)"
    touch -d '1 minute ago' last.rng.json && ln -sf ck20 last
    expect "$(driver restore,last print)" "$(driver draw,20 print)"
}

@test "a manifest that is a link is written through" {
    need_driver
    mkdir -p run/scratch && cd run && ln -s scratch/states.json ck.rng.json
    driver draw,1 checkpoint,ck draw,1 checkpoint,ck draw,1 save,ck
    expect "$(readlink ck.rng.json) $(jq .step scratch/states.json)" "scratch/states.json 3"
    expect "$(driver resume print | tail -n 1)" "$(driver draw,2 print)"
}

@test "the library's messages cannot steer the terminal" {
    need_driver
    for manner in warn error; do
        RNGCKPT_ON_MISMATCH=$manner run driver restore,$'a\e[31m'
        says "a?[31m"
    done
}
