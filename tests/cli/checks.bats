#!/usr/bin/env bats
# Verdicts, status, diff and rehearse, with a C program.

load helpers

export RNGCKPT_DIR=job

killed() { need_driver && { driver "simulate,ck@,$1,10${2:+,$2}" kill || true; }; }

@test "a resume says in one line that it is verified, and status tells the job's life" {
    killed 27
    run -0 driver simulate,ck@,40,10
    expect "$(grep rng-ckpt: <<<"$output")" \
        "rng-ckpt: resumed from step 20: verified (the state matches, and 5 repeated steps are identical on 1 rank)"
    run -0 rng-ckpt status
    expect "$(sed -E 's/^[-0-9T:]+Z/TIME/; /saving took|repeated about/d' <<<"$output")" "TIME  default: outside Slurm, 1 rank
  saved at steps 10, 20
  left no word of its end: it was killed, or has not saved yet
TIME  default: outside Slurm, 1 rank
  resumed from step 20: verified (the state matches, and 5 repeated steps are identical on 1 rank)
  saved at steps 30, 40
  ended
newest checkpoint: $PWD/ck40 (step 40)"
}

@test "status tells the steps that a resume repeats, and the share of time spent on saving" {
    need_driver
    driver listen,-,7,5,110 kill || true
    driver listen,-,8,5,0
    run -0 rng-ckpt status
    says "repeated about 2 steps of the start before"
    says "saving took "
    rng-ckpt status --json | jq -e '.resumes[0].repeated == 2 and .starts[0].saving_share < 1'
}

@test "the job's directory does not grow with the number of saves" {
    need_driver
    RNGCKPT_DIR=short driver simulate,-,300,2
    RNGCKPT_DIR=long driver simulate,-,1200,2
    (($(du -sb long | cut -f1) < $(du -sb short | cut -f1) * 3 / 2))
    run -0 rng-ckpt status long
    says "saved at steps 2, 4, 6, 8, ..., 1200"
}

@test "a manifest keeps its name throughout each save" {
    need_driver
    driver save,ck
    driver loop,ck,300,1,0 say,done >log &
    until [[ -s log ]]; do [[ -e ck.rng.json ]]; done
    wait $!
    expect "$(cat log)" "0 done"
}

@test "state that is not saved is reported, fails status, and under RNGCKPT_STRICT the program" {
    killed 23 hidden
    RNGCKPT_STRICT=1 run -1 driver simulate,ck@,40,10,hidden
    says 'rng-ckpt: resumed from step 20: not exact: step 21, rank 0: "result" differs; '
    says "0 error 14 RNGCKPT_STRICT"
    run -1 rng-ckpt status --json job
    expect "$(jq -c '.resumes[] | [.step, .verdict, (.first_difference | .step, .rank, .what)]' <<<"$output")" \
        '[20,"not exact",21,0,"result"]'
}

@test "a new job finds the fingerprints in the old directory, while that exists" {
    killed 12
    mkdir third && mv job/default.saves third
    RNGCKPT_DIR=third run -0 driver simulate,ck@,15,10
    says "verified (the state matches, and 2 repeated"
    rm -r job
    RNGCKPT_DIR=third run -0 driver simulate,ck@,15,10
    says "unchecked (the state matches; no step was repeated)"
}

@test "status reads a journal that was reformatted or cut, an old directory, and refuses none" {
    killed 27
    driver simulate,ck@,30,10
    expected=$(rng-ckpt status --json)
    { printf '\xef\xbb\xbf' && jq . job/default.checks/journal | sed 's/$/\r/' && printf '{"event":"sa'; } >new
    mv new job/default.checks/journal
    expect "$(rng-ckpt status --json)" "$expected"
    run -0 rng-ckpt status --json state
    expect "$(jq -c .resumes <<<"$output")" "[]"
    run -2 rng-ckpt status absent
}

@test "the golden journal and fingerprints are read" {
    RNGCKPT_DIR=checked run -0 rng-ckpt status
    says "saved at steps 10, 20"
    need_driver
    RNGCKPT_DIR=checked run -0 driver simulate,-,30,10
    says "resumed from step 20: verified (the state matches, and 3 repeated"
}

@test "diff says at which step two jobs parted" {
    need_driver
    RNGCKPT_DIR=a driver simulate,-,30,10
    RNGCKPT_DIR=b driver simulate,-,30,10
    run -0 rng-ckpt diff a b
    RNGCKPT_DIR=c driver simulate,-,30,10,hidden
    run -1 rng-ckpt diff a c
    says 'the runs parted no later than step 11, rank 0: "result" differs'
    RNGCKPT_DIR=d driver simulate,-,20,10
    RNGCKPT_DIR=d driver simulate,-,30,10,hidden
    run -1 rng-ckpt diff --json a d
    expect "$(jq -c '.parted | [.step, .last_equal_step]' <<<"$output")" "[21,15]"
}

@test "rehearse tells exact from lost state and from noise, and leaves no directory" {
    need_driver
    run -0 rng-ckpt rehearse --steps 8 -- sh -c 'driver simulate,-,1000000000,20; sleep 100'
    says "8 repeated steps are identical"
    run -1 rng-ckpt rehearse -- driver simulate,-,1000000000,3,hidden
    says "not exact: state is lost"
    run -1 rng-ckpt rehearse -- driver simulate,-,1000000000,20,noisy
    says "not exact: the computation is not deterministic"
    expect "$(find . -name 'rng-ckpt-rehearsal*' -o -name job)" ""
}

@test "rehearse says why it could not tell" {
    need_driver
    run -2 rng-ckpt rehearse -- sh -c 'echo the cause; exit 3'
    says "the cause"
    says "ended with status 3 and saved no checkpoint"
    run -2 rng-ckpt rehearse -- driver draw,1 save
    says "did not resume"
    run -2 rng-ckpt rehearse -- driver loop,-,20,10,0
    says "no step was compared"
    run -2 rng-ckpt rehearse -- ./absent
    run -2 rng-ckpt rehearse --steps 0 -- true
    run -2 rng-ckpt rehearse
}

@test "clean removes the journal and the fingerprints" {
    killed 13
    rng-ckpt clean --older-than 0 --delete job
    [[ ! -e job ]]
}
