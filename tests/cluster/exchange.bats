#!/usr/bin/env bats
# Every exchange gives the same results and fails in the same ways.
# shellcheck disable=SC2016

load helpers

exchanges=(pmix direct files)

@test "a restore by global rank is exact on another layout; without it the run diverges" {
    expected=$(uninterrupted 8 9)
    expect "$(cut -d' ' -f3 <<<"$expected" | sort -u | wc -l)" 8
    for exchange in "${exchanges[@]}"; do
        export RNGCKPT_EXCHANGE=$exchange
        srun --rng-ckpt=state -N4 --ntasks-per-node=2 driver draw,5 checkpoint,ck
        expect "$(recorded ck)" "$exchange"
        expect "$(srun --rng-ckpt=state -N2 --ntasks-per-node=4 -m cyclic driver resume draw,4 print | results)" "$expected"
    done
    [[ $(uninterrupted 8 4) != "$expected" ]]
    expect "$(find state -name '*.up' -o -name '*.down')" ""
}

@test "states leave PMIx when its budget is spent, or at once if they are large" {
    run -0 srun --rng-ckpt=state -N2 -n4 driver ballast,10000 checkpoint,first loop,-,60,1,0 print
    expect "$(results <<<"$output")" "$(uninterrupted 4 60)"
    expect "$(recorded first) $(recorded state)" "pmix direct"
    srun --rng-ckpt=state -N2 -n4 driver 2:ballast,20000000 checkpoint,large
    expect "$(recorded large)" direct
    run -0 srun --rng-ckpt=state -N2 -n4 driver 2:ballast,20000000 restore,large 0:exchange
    says "exchange direct"
}

# bats test_tags=full
@test "more ranks than one level of the tree holds" {
    export SLURM_OVERCOMMIT=1
    RNGCKPT_EXCHANGE=direct run -0 srun --rng-ckpt=state -N4 -n260 driver draw,2 checkpoint,- draw,1 resume print
    expect "$(results <<<"$output")" "$(uninterrupted 260 2)"
}

# bats test_tags=full
@test "behind a firewall the job goes on through files, and without a directory on PMIx" {
    build firewall.so tests/programs/firewall.c cc -shared -fPIC
    export RNGCKPT_EXCHANGE=direct RNGCKPT_TIMEOUT=4
    for manner in refuse drop; do
        run -0 srun --rng-ckpt=$manner -N2 -n4 env FIREWALL=$manner LD_PRELOAD="$programs/firewall.so" \
            driver loop,-,3,1,0 print
        expect "$(count "exchanging through files")" 1
        expect "$(results <<<"$output") $(recorded $manner)" "$(uninterrupted 4 3) files"
    done
    run -0 srun --mpi=pmix -N2 -n4 env FIREWALL=refuse LD_PRELOAD="$programs/firewall.so" driver save,ck save,ck
    expect "$(count "staying on PMIx") $(recorded ck)" "1 pmix"
}

@test "PMIx settings that sites choose" {
    expected=$(uninterrupted 6 4)
    for setting in SLURM_PMIX_FENCE=tree PMIX_MCA_gds=hash; do
        env $setting srun --rng-ckpt=$setting -N3 -n6 driver loop,-,2,1,0
        expect "$(env $setting srun --rng-ckpt=$setting -N3 -n6 driver loop,-,4,1,0 print | results)" "$expected"
    done
}

@test "one rank's failure is every rank's, and changes no generator" {
    for exchange in "${exchanges[@]}"; do
        export RNGCKPT_EXCHANGE=$exchange
        run -1 srun --rng-ckpt=state -N2 -n4 driver draw,1 checkpoint,ck draw,1 3:random restore,ck print
        expect "$(count 'error 10 rank 3: "libc.random" is registered but was not saved')" 4
        expect "$(results <<<"$output")" "$(uninterrupted 4 2)"
    done
}

@test "ranks at different steps or in different calls are refused, and the last checkpoint stays" {
    for exchange in "${exchanges[@]}"; do
        RNGCKPT_EXCHANGE=$exchange run -1 srun --rng-ckpt=state -N2 -n4 driver draw,1 checkpoint,ck 2:draw,1 save,ck \
            1:latest '~1:save,ck' restore,ck,1 print
        expect "$(count "error 8 rank 2 is saving step 2 but rank 0 step 1")" 4
        expect "$(count "error 2 rank 1 is looking for the latest checkpoint while rank 0 is saving")" 4
        expect "$(results <<<"$output")" "$(uninterrupted 4 1)"
    done
}

# gives_up_on ABSENCE: a command of the driver that keeps one rank from the second save.
gives_up_on() {
    for exchange in "${exchanges[@]}"; do
        rm -f 'done'
        RNGCKPT_TIMEOUT=2 RNGCKPT_EXCHANGE=$exchange run -1 timeout 60 srun --rng-ckpt=state -N2 -n4 \
            bash -c "driver draw,1 checkpoint,ck draw,1 $1 checkpoint,ck || { touch done; exit 1; }"
        expect "$(count "^[12] error 1[12] the $exchange exchange failed")" 2
        # A late rank 0 may still have all that it needs for the second save.
        expect "$(srun --rng-ckpt=state -n4 driver loop,-,3,0,0 print | results)" "$(uninterrupted 4 3)"
        expect "$(rng-ckpt latest state)" "$PWD/ck"
    done
}

# bats test_tags=full
@test "no rank waits past the limit for one that has ended" {
    gives_up_on 3:exit,0
}

# bats test_tags=full
@test "no rank waits past the limit for one that never arrives" {
    gives_up_on 0:await,done
}

# bats test_tags=full
@test "a rank that is killed ends the step, and the last checkpoint restores" {
    for exchange in "${exchanges[@]}"; do
        RNGCKPT_TIMEOUT=2 RNGCKPT_EXCHANGE=$exchange run ! timeout 60 srun --rng-ckpt=state -N2 -n4 \
            driver draw,1 checkpoint,ck draw,1 3:kill checkpoint,ck
        ((status != 124))
        expect "$(srun --rng-ckpt=state -N2 -n4 driver resume print | results)" "$(uninterrupted 4 1)"
    done
}

@test "a group of one never connects, and independent tasks do not clash" {
    expect "$(srun --rng-ckpt=state driver checkpoint,- exchange)" "0 exchange single connected 0"
    RNGCKPT_EXCHANGE=single srun --rng-ckpt=apart -N2 -n3 bash -c 'driver draw,$SLURM_PROCID checkpoint,- sleep,300'
    expect "$(rng-ckpt latest --name task-2 apart --json | jq .step)" 2
}

@test "another number of ranks is refused, and on request is repeatable with no two ranks alike" {
    for dir in one two; do srun --rng-ckpt=$dir -n2 driver random draw,3 checkpoint,-; done
    run -1 srun --rng-ckpt=one -n5 driver random restore,-
    expect "$(count "was saved by 2 ranks, but this job has 5")" 5
    export RNGCKPT_RESIZE=1
    run -0 srun --rng-ckpt=one -n5 driver random restore,- print-random
    expect "$(count "no longer the same run")" 1
    grown=$(results <<<"$output")
    expect "$(tail -n +2 <<<"$grown" | cut -d' ' -f3 | sort -u | wc -l)" 4
    expect "$(srun --rng-ckpt=two -n5 driver random restore,- print-random | results)" "$grown"
    expect "$(srun --rng-ckpt=two -n5 driver random restore,- print | results | head -n 2)" "$(uninterrupted 2 3)"
    expect "$(srun --rng-ckpt=two -n1 driver random restore,- print | results)" "$(uninterrupted 1 3)"
}
