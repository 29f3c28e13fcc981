#!/usr/bin/env bats
# Who the ranks are under each launcher, and how they meet without PMIx.
# shellcheck disable=SC2016

load helpers

export HYDRA_IFACE=lo RNGCKPT_TIMEOUT=60

leftovers() { find state -name '*meet*'; }

@test "without PMIx, programs in turn and steps at once each meet their own ranks, and resume exactly" {
    export RNGCKPT_DIR=state
    srun --mpi=none --overlap -N2 -n4 driver draw,7 save,other 0:say,other &
    run -0 srun --mpi=none --overlap -N2 -n4 bash -ec 'RNGCKPT_NAME=own; export RNGCKPT_NAME
        driver loop,ck,2,1,0; driver loop,ck,4,1,0; RNGCKPT_EXCHANGE=files driver loop,ck,6,1,0; driver loop,ck,9,1,0 print'
    wait $!
    expect "$(results <<<"$output")" "$(uninterrupted 4 9)"
    expect "$(count "^resumed at [246]$") $(count warning) $(recorded ck) $(recorded other)" "3 0 direct direct"
    expect "$(leftovers)" ""
}

@test "without PMIx, ranks behind a firewall stay on files, and ones that share no directory say so" {
    build firewall.so tests/programs/firewall.c cc -shared -fPIC
    RNGCKPT_DIR=state RNGCKPT_TIMEOUT=4 run -0 srun --mpi=none -N2 -n3 env LD_PRELOAD="$programs/firewall.so" \
        driver loop,-,3,1,0 print
    expect "$(count "exchanging through files") $(recorded state) $(leftovers)" "1 files "
    RNGCKPT_TIMEOUT=0.5 run -1 srun --mpi=none -n2 bash -c 'RNGCKPT_DIR=own$SLURM_PROCID driver save,-'
    expect "$(count "error 12 the 2 ranks have no PMIx, and did not meet in .*, which they must share")" 2
}

@test "MPICH's mpiexec gives the ranks, with and without the flag, on one node and on two" {
    expected=$(uninterrupted 4 6)
    id=$(submit --rng-ckpt=state -N2 -n4 'set -e
        mpiexec.mpich -n 4 driver loop,-,2,1,0
        mpiexec.mpich -launcher fork -hosts localhost -n 4 driver loop,-,4,1,0
        SLURM_MPI_TYPE=none mpiexec.mpich -n 4 driver loop,-,6,1,0 print
        mpiexec.mpich -n 2 driver save,pair
        mpiexec.mpich -launcher fork -hosts localhost -n 1 srun -n3 driver save,inner
        ! mpiexec.mpich -pmi-port -launcher fork -hosts localhost -n 2 driver save,unknown')
    finish "$id"
    expect "$(results job.out) $(count "^resumed at [24]$" job.out)" "$expected 2"
    expect "$(jq .world_size pair.rng.json inner.rng.json | xargs)" "2 3"
    has_lines 1 "error 2 mpiexec -pmi-port does not tell" job.out
}

@test "contexts in threads are served without PMIx, and over it never get each other's states" {
    build threads tests/programs/threads.c cc -pthread
    RNGCKPT_DIR=apart run -0 srun --mpi=none -N2 -n2 threads at-once
    expect "$(count "a restored a") $(count "b restored b")" "2 2"
    run -0 srun --rng-ckpt=state -N2 -n2 threads in-turn
    expect "$(count "a restored a") $(count "b restored b")" "2 2"
    run -1 srun --rng-ckpt=state -N2 -n2 threads crossed
    expect "$(count 'calls with the context ".*one at a time') $(count restored)" "4 0"
    run -1 srun --rng-ckpt=state -N2 -n2 threads crossed-later
    expect "$(count "rank 1 calls with another context than rank 0") $(count restored)" "4 0"
    run -1 srun --rng-ckpt=state -N2 -n2 threads nested
    expect "$(count "^0 b: another thread of this process is in a collective call") $(count "a restored a")" "1 2"
}
