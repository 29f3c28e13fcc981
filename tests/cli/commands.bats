#!/usr/bin/env bats
# rng-ckpt's commands, on the golden files.

load helpers

@test "a manifest, a checkpoint with a sidecar, a directory and torch files all give the same" {
    mkdir folder && cp three.rng.json folder/rng.json
    for path in three three.rng.json folder three.ckpt three-protocol5.ckpt; do
        run -0 rng-ckpt verify "$path"
        expect "$output" "$path: ok (step 5, 3 ranks)"
        expect "$(rng-ckpt export "$path")" "$(cat three.rng.json)"
        run -0 rng-ckpt diff "$path" three
    done
}

@test "show lists each rank's states, as a table or as JSON" {
    run -0 rng-ckpt show three.ckpt
    says "exchange  pmix"
    expect "$(count " libc.random  *glibc.random  *128 ")" 3
    digest=$(jq -r '.ranks[2].states.stream.data' three.rng.json | base64 -d | sha256sum | cut -d' ' -f1)
    expect "$(rng-ckpt show --json three | jq -c '[.step, .world_size, .ranks[2].states.stream.sha256]')" "[5,3,\"$digest\"]"
}

@test "diff names the ranks and states that differ" {
    run -1 rng-ckpt diff one three
    says "the steps differ: 6 and 5"
    expect "$(count "0  stream  *state differs") $(count "only in the second") $(count " 0  libc")" "1 4 0"
    expect "$(rng-ckpt diff --json three one | jq -c '[.equal, .differences[-1]]')" \
        '[false,{"rank":2,"state":"stream","difference":"only in the first"}]'
}

@test "latest follows a directory that was moved with its checkpoints" {
    expect "$(rng-ckpt latest state)" "$PWD/one"
    expect "$(RNGCKPT_DIR=state rng-ckpt latest --json | jq .step)" 6
    run -1 rng-ckpt latest --name other state
    run -1 rng-ckpt latest missing
    says "no checkpoint is recorded in $PWD/missing"
}

@test "a file that is cut, foreign or missing is status 1, with the cause" {
    head -c 2000 three.ckpt >cut.ckpt
    sed 's/"step":5/"step":6/' three.ckpt >altered.ckpt
    zip -q other.zip one
    mkdir packed && echo "a pickle, a pickle, a pickle, a pickle" >packed/data.pkl && zip -qr packed.ckpt packed
    mkfifo fifo
    while IFS='|' read -r path cause; do
        for command in show verify export; do
            run -1 rng-ckpt "$command" "$path"
            says "$cause"
        done
    done <<'END'
cut.ckpt|cut.ckpt is damaged: it is cut short
altered.ckpt|its checksum differs
plain.ckpt|saved without rng-ckpt
other.zip|not one from torch.save
packed.ckpt|compressed after torch.save
fifo|not a regular file
missing|missing does not exist
packed|has no rng.json
packed/data.pkl|has no sidecar
END
    run -1 rng-ckpt verify three cut.ckpt one
    expect "$(count ": ok")" 2
}

@test "misuse is status 2" {
    for arguments in "" frobnicate show "show a b" "diff a" "show --colour a" "show --name x a" "latest --name" \
        "latest --name ../x state" latest; do
        # shellcheck disable=SC2086
        run -2 env -u RNGCKPT_DIR rng-ckpt $arguments
    done
    run -2 rng-ckpt --json -xy show three
    says "there is no option -x;"
    run -2 rng-ckpt show --json=1 three
    says "there is no option --json=1;"
    run -0 rng-ckpt --help
    run -1 sh -c 'rng-ckpt export three >/dev/full'
}

@test "text from a file cannot steer the terminal" {
    sed -i 's/"host":"n2"/"host":"\\u001b[2J%n"/' three.rng.json
    run -0 rng-ckpt show three
    says "?[2J%n"
    run -1 rng-ckpt verify $'a\xc2\x9b1\x9b2\xe2\x80\xae3\xe2\x81\xa6 \xc3\x9f\xe2\x80\x9c'
    says $'a?1?2?3? \xc3\x9f\xe2\x80\x9c does not exist'
}

@test "show and verify read marks" {
    mark=state/default.marks/rank-0.json
    expect "$(rng-ckpt verify $mark)" "$mark: ok (step 6, 1 rank, 1 mark)"
    expect "$(rng-ckpt show --json state | jq -c '[.step, .marks[0].step, .marks[0].states.stream.bytes]')" "[6,6,8]"
    mkdir 'only [marks]' && cp -r state/default.marks 'only [marks]' && cp $mark renamed
    for path in 'only [marks]' state/default.marks renamed; do
        run -0 rng-ckpt verify "$path"
        run -0 rng-ckpt show "$path"
        expect "$(count "^mark ") $(count " libc.random ")" "1 1"
    done
    sed -i 's/"step":6/"step":7/' $mark
    for arguments in "verify $mark" "verify state" "show state"; do
        # shellcheck disable=SC2086
        run -1 rng-ckpt $arguments
        says "its checksum differs"
    done
}

@test "verify checks a snapshot's rank files and blocks" {
    cp -r "$source_root/tests/golden/snapshot-1" job && chmod -R u+w job
    snapshot=$(echo job/periodic/*/snapshots/step-*)
    printf 'some data' >"$snapshot/$(printf 'some data' | sha256sum | cut -d' ' -f1)"
    run -0 rng-ckpt verify "$snapshot"
    for file in "$snapshot"/[0-9a-f]* "$snapshot/rank-0.snapshot"; do
        cp "$file" sound
        for size in +1 0; do
            truncate --size="$size" "$file"
            run -1 rng-ckpt verify "$snapshot"
            says "$file is damaged"
        done
        cp sound "$file"
    done
    rm "$snapshot/rank-0.snapshot"
    run -1 rng-ckpt verify "$snapshot"
    says "is incomplete: rank 0"
}
