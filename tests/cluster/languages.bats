#!/usr/bin/env bats
# The examples in C, C++ and Fortran, and MPI.
# shellcheck disable=SC2016

load helpers

# Stopped after an odd number of steps, which leaves a Gaussian cached, and resumed. The control is a run that goes
# through the remaining steps from its seeds.
resumes_exactly() {
    expected=$(srun --rng-ckpt=whole -N2 -n3 "$1" 50 | results)
    expect "$(cut -d' ' -f3 <<<"$expected" | sort -u | wc -l)" 3
    srun --rng-ckpt=state -N2 -n3 "$1" 21
    [[ $(rng-ckpt show state) == *"$2"* ]]
    cp -r state grown
    expect "$(srun --rng-ckpt=state -N3 -n3 "$1" 50 | results)" "$expected"
    [[ $(srun --rng-ckpt=control -n3 "$1" 29 | results) != "$expected" ]]
    grown=$(RNGCKPT_RESIZE=1 srun --rng-ckpt=grown -n5 "$1" 50 | results)
    expect "$(head -n 3 <<<"$grown")" "$expected"
    expect "$(cut -d' ' -f3 <<<"$grown" | sort -u | wc -l)" 5
}

@test "C: random, drand48 and GSL" {
    build c_generators examples/c/generators.c cc -lgsl -lgslcblas -lm
    resumes_exactly c_generators gsl.mt19937
    GSL_RNG_TYPE=gfsr4 run -1 srun --rng-ckpt=state -n3 c_generators 60
    says 'saved as kind "gsl.mt19937" but is now of kind "gsl.gfsr4"'
}

@test "C++: an engine and distributions" {
    build cpp_generators examples/cpp/generators.cpp c++ -std=c++11
    resumes_exactly cpp_generators libstdc++.
}

@test "Fortran: random_number" {
    gfortran -std=f2008 -Wall -Wno-unused-dummy-argument -Werror -J "$programs" -c -o "$programs/rngckpt.o" \
        "$RNGCKPT_CLUSTER/prefix/include/rngckpt.f90"
    build fortran_generators examples/fortran/generators.f90 gfortran rngckpt.o
    resumes_exactly fortran_generators fortran.GCC
}

# Open MPI takes the four nodes for four machines, so it must not share memory by host name.
export OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_pml=ob1 OMPI_MCA_mpi_yield_when_idle=1 \
    OMPI_MCA_oob_tcp_if_include=lo OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

# bats test_tags=full
@test "MPI: the example stops on a signal, is requeued and ends exact" {
    build mpi examples/c/mpi.c mpicc
    mkdir whole
    expected=$(cd whole && srun --rng-ckpt -N2 -n4 mpi 400 | results)
    expect "$(wc -l <<<"$expected")" 4
    id=$(submit --rng-ckpt -N2 -n4 'srun mpi 400 $((RNGCKPT_RESTART ? 0 : 20))')
    wait_until test -e model.bin
    scancel --signal=USR1 "$id"
    finish "$id"
    expect "$(count "^rng-ckpt: job .* is requeued" job.out)" 1
    expect "$(results job.out)" "$expected"
}

# bats test_tags=full
@test "MPI: opened before MPI_Init or after, closed before MPI_Finalize or after, or on MPI's own exchange" {
    build mpi_order tests/programs/mpi_order.c mpicc
    orders=("open init save finalize save close" "init open save close finalize")
    # Open MPI 5 does not learn its rank if anything has connected to PMIx before MPI_Init.
    [[ $(mpirun --version) != *") 4."* ]] || orders+=("open save init save finalize close")
    for order in "${orders[@]}"; do
        # shellcheck disable=SC2086
        run -0 timeout 60 srun --rng-ckpt -N2 -n4 mpi_order $order
        expect "$(count "sum 6$") $(count "restored over pmix$")" "4 $((4 * $(grep -o save <<<"$order" | wc -l)))"
    done
    run -0 timeout 60 srun --rng-ckpt -N2 -n4 mpi_order init open-on-mpi save close finalize
    expect "$(count "restored over mpi$")" 4
    RNGCKPT_EXCHANGE=direct run -0 timeout 60 srun --rng-ckpt -N2 -n4 mpi_order init open-on-mpi save close finalize
    expect "$(count "restored over direct$")" 4
    build firewall.so tests/programs/firewall.c cc -shared -fPIC
    RNGCKPT_EXCHANGE=direct RNGCKPT_TIMEOUT=4 OMPI_MCA_btl=^tcp run -0 timeout 60 srun --rng-ckpt -N1 -n4 \
        env LD_PRELOAD="$programs/firewall.so" mpi_order init open-on-mpi save close finalize
    expect "$(count "restored over mpi$")" 4
    RNGCKPT_DIR=state run -0 timeout 60 mpirun --oversubscribe -n 4 mpi_order init open save close finalize
    expect "$(count "restored over pmix$")" 4
}

@test "the commands of docs/c.md" {
    ln -s "$source_root/examples" .
    sed -n '/^```sh/,/^```$/ { /^```/!p }' "$source_root/docs/c.md" >guide.sh
    run -0 bash -e guide.sh
    expect "$(count "libc.drand48")" 4
    run -0 bash -e guide.sh
    expect "$(cat slurm-*.out | grep -c "resumed at step 100") $(cat slurm-*.out | grep result | sort -u | wc -l)" "1 4"
}
