#!/usr/bin/env bats
# task_exit runs as root, and must give a user nothing that the user lacked. These tests need root.
# shellcheck disable=SC2016

load helpers

setup_file() { ((EUID == 0)) || [[ ${CI:-} ]] || skip "needs root"; }

# Submitting from the variable goes past the check at submit, as a directory that changes later does.
hostile() { run as_user env SLURM_RNGCKPT_DIR="$1" timeout 60 srun -N2 -n2 "${@:2}"; }

nodes_are_healthy() {
    ((status != 124))
    expect "$(sinfo -h -p main -t drain,down -o %N)" ""
    as_user srun -N4 true
}

setup_secret() {
    mkdir -m 700 secret
    RNGCKPT_DIR=secret driver draw,4242 checkpoint,secret/classified
    before=$(find secret -printf '%p %s %T@\n')
}

secret_is_untouched() {
    expect "$(find secret -printf '%p %s %T@\n')" "$before"
    expect "$(count "classified\|4242")" 0
    nodes_are_healthy
}

@test "another user's directory, named or linked to, is neither read nor written" {
    setup_secret
    as_user ln -s secret link
    for dir in secret link; do
        hostile "$PWD/$dir" driver mark checkpoint,- kill
        says "Permission denied"
        secret_is_untouched
    done
}

@test "a directory that becomes a link after the marks are made" {
    setup_secret
    hostile "$PWD/state" -N1 -n1 bash -c 'driver mark kill; rm -r state; ln -s secret state; exit 1'
    says "last mark is lost"
    secret_is_untouched
}

@test "links inside the directory lead nowhere that the user could not go" {
    setup_secret
    as_user mkdir -p state/default.marks
    for name in default.saves default.rng.json .notes default.marks/rank-0.json.tmp default.marks/rank-1.json; do
        as_user ln -s "$PWD/secret/default.saves" "state/$name"
    done
    hostile "$PWD/state" driver mark kill
    secret_is_untouched
    expect "$(stat -c %U state/default.marks/rank-?.json | sort -u)" nobody
}

@test "a FIFO, as the directory or in it, hangs nothing" {
    as_user mkfifo fifo
    as_user mkdir state
    as_user mkfifo state/default.saves state/default.rng.json
    hostile "$PWD/fifo" driver mark kill
    says "Not a directory"
    nodes_are_healthy
    hostile "$PWD/state" driver mark kill
    says "not a regular file"
    nodes_are_healthy
}

@test "quotes, newlines and % signs stay text" {
    name=$'it\'s "$(touch hit)" `touch hit`;%%n%%s\nsrun: forged'
    run ! as_user srun --rng-ckpt="$name" -n2 driver checkpoint,- mark kill
    [[ -f ${name//%%/%}/default.marks/rank-1.json && ! -e hit ]]
    says "%n%s?srun: forged/default.rng.json (step 0)"
    expect "$(count "^srun: forged")" 0
    nodes_are_healthy
}

@test "a malformed pattern, or mark memory full of rubbish, fails no task" {
    for pattern in '/%n%n%n' "/$(printf 'x%.0s' {1..9000})"; do
        hostile "$pattern" true
        expect "$status" 0
        says "is off for this task"
    done
    hostile "$PWD/state" bash -c 'yes | head -c 100000 1<>/proc/$$/fd/${RNGCKPT_MARK_MEMORY%:*}'
    expect "$status" 0
    says "marks in memory are overwritten"
    nodes_are_healthy
}
