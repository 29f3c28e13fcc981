#!/usr/bin/env bats
# rng-ckpt clean, on directories that no Slurm job has used. tests/cluster/clean.bats has the others.

load helpers

unset SLURM_JOB_ID

# job DIR DRIVER-COMMAND...: a job's directory that is 40 days old.
job() {
    need_driver
    RNGCKPT_DIR=$1 driver "${@:2}" 2>/dev/null
    age "$1"
}

# add_run DIR: a fit outside Slurm, with its periodic checkpoint.
add_run() {
    mkdir -p "$1"/{runs/default-0/1,periodic}
    jq '.job = ""' "$BATS_TEST_DIRNAME/../golden/v1/run.json" | tee "$1/runs/default-0/1.json" >"$1/runs/default-0/1/1.json"
    touch "$1"/{runs/default-0/1.lock,periodic/{default-0.1.1.ckpt,.rng-ckpt-1-2-3.tmp}}
}

age() { find "$1" -exec touch -h -d '40 days ago' {} +; }
files() { find "$@" | LC_ALL=C sort | xargs; }

@test "clean lists old directories, and removes them only when told to" {
    mkdir work && cd work
    job old save,- save,- mark
    add_run old
    job marked mark
    add_run unsaved
    mkdir -p old/.notes empty plain/{runs,periodic}
    mkdir -p old/.source/7 old/.commands
    touch "old/.source/7/$(printf %032d 1)" old/.source/7/said-1 && ln -s ../gone "old/.commands/$(printf %032d 2)"
    touch old/.notes/.0.used plain/{runs/log,a.lock,a.rng.json}
    echo "my game" >plain/a.saves
    age .
    RNGCKPT_DIR=young driver save,-
    before=$(files .)
    run -0 rng-ckpt clean
    expect "$(count "^ *40 .* old  *$PWD/\(old\|marked\|unsaved\)$") $(count "$PWD") $(files .)" "3 3 $before"
    expect "$(rng-ckpt clean --json --older-than 0 | jq length) $(rng-ckpt clean --json --older-than 41)" "4 []"
    run -0 rng-ckpt clean --delete
    expect "$(files .)" "$(tr ' ' '\n' <<<"$before" | grep -v '^./old\|^./marked\|^./unsaved' | xargs)"
}

@test "clean leaves the user's files, their manifests, and what links lead to" {
    mkdir work && cd work
    mkdir -p dir/{runs,periodic} outside
    job dir checkpoint,dir/model checkpoint,dir/default mark
    add_run dir
    touch dir/{notes.txt,default.marks/mine,runs/log,periodic/lattice} outside/precious
    ln -s ../../outside dir/runs/default-0/2
    job board save,-
    mkdir board/runs && touch board/runs/{events.out.tfevents.1,hparams.yaml}
    job ../linked save,- && ln -s ../linked link
    run -0 rng-ckpt clean --older-than 0 --delete
    expect "$(count "other files stay")" 2
    expect "$(files board dir outside -type f)" "board/runs/events.out.tfevents.1 board/runs/hparams.yaml dir/default \
dir/default.marks/mine dir/default.rng.json dir/model dir/model.rng.json dir/notes.txt dir/periodic/lattice \
dir/runs/log outside/precious"
    [[ -e link/default.saves ]]
}

@test "clean keeps the directory of a live program" {
    need_driver
    mkdir work && cd work
    for call in save,- mark; do
        rm -rf live go
        coproc RNGCKPT_DIR=live driver $call say,saved await,go 2>/dev/null
        pid=$COPROC_PID
        read -ru "${COPROC[0]}"
        run -0 rng-ckpt clean --older-than 0 --delete live
        touch go && wait "$pid"
        says "a live program holds its lock"
        run -0 rng-ckpt verify live
    done
}

@test "clean keeps a Slurm job's directory when it cannot ask Slurm, and refuses bad arguments" {
    mkdir work && cd work
    SLURM_JOB_ID=7 job dir save,-
    run -1 env PATH=/nowhere "$(command -v rng-ckpt)" clean --delete
    says "cannot tell whether job 7 has ended"
    run -0 rng-ckpt verify dir
    run -1 rng-ckpt clean missing
    run -1 rng-ckpt clean --delete ""
    run -2 rng-ckpt clean --delete --older-than -1
    run -2 rng-ckpt show --delete dir
}
