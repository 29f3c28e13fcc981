#!/usr/bin/env bats
# Nodes that are separate hosts. They share the file system and nothing else: see etc/cluster/private-network.
# shellcheck disable=SC2016

load ../cluster/helpers

@test "each node has a name and a network of its own" {
    expect "$(srun -N4 hostname | sort | xargs)" "host1 host2 host3 host4"
    expect "$(srun -N4 readlink /proc/self/ns/net | sort -u | wc -l)" 4
}

@test "a restore on other hosts is exact over each exchange; without it the run diverges" {
    expected=$(uninterrupted 6 9)
    expect "$(cut -d' ' -f3 <<<"$expected" | sort -u | wc -l)" 6
    for exchange in pmix direct files; do
        export RNGCKPT_EXCHANGE=$exchange
        srun --rng-ckpt=state -N3 -w 'n[1-3]' -n6 driver ballast,100000 draw,5 checkpoint,ck
        expect "$(recorded ck)" "$exchange"
        expect "$(srun --rng-ckpt=state -N2 -w 'n[3-4]' -n6 driver ballast,100000 resume draw,4 print | results)" "$expected"
    done
    [[ $(uninterrupted 6 4) != "$expected" ]]
}

@test "ranks that relay for others are found on their own hosts" {
    export RNGCKPT_EXCHANGE=direct SLURM_OVERCOMMIT=1
    run -0 srun --rng-ckpt=state -N4 -n260 -m cyclic driver draw,2 checkpoint,- draw,1 resume print
    expect "$(recorded state) $(results <<<"$output")" "direct $(uninterrupted 260 2)"
}

@test "hosts that do not know each other's names go on through files, or connect by RNGCKPT_ADDRESS" {
    export RNGCKPT_EXCHANGE=direct RNGCKPT_TIMEOUT=10
    grep -v host1 /run/netns/login.hosts >/run/netns/n2.hosts
    run srun --rng-ckpt=unnamed -w n1,n2 -n4 driver loop,-,3,1,0 print
    addressed=$(srun --rng-ckpt=addressed -w n1,n2 -n4 \
        bash -c 'RNGCKPT_ADDRESS=$RNGCKPT_SUBNET.${SLURMD_NODENAME#n} exec driver loop,-,3,1,0 print')
    cp /run/netns/{login,n2}.hosts
    says "set RNGCKPT_ADDRESS"
    expect "$(recorded unnamed) $(results <<<"$output")" "files $(uninterrupted 4 3)"
    expect "$(recorded addressed) $(results <<<"$addressed")" "direct $(uninterrupted 4 3)"
}

@test "when a host falls silent no rank waits past the limit, and the last checkpoint restores" {
    for exchange in pmix direct; do
        rm -f go ./*.out
        id=$(RNGCKPT_TIMEOUT=4 RNGCKPT_EXCHANGE=$exchange submit --rng-ckpt=$exchange -w n1,n2 -n2 \
            "srun --output=%t.out driver draw,1 checkpoint,- say,waiting await,go draw,1 checkpoint,-")
        for rank in 0 1; do wait_until has_lines 1 waiting $rank.out; done
        ip link set dev n2 nomaster
        touch go
        for rank in 0 1; do wait_until has_lines 1 "error 12 the $exchange exchange failed" $rank.out; done
        ip link set dev n2 master switch
        wait_until job_has_ended "$id"
        expect "$(srun --rng-ckpt=$exchange -w n3,n4 -n2 driver resume print | results)" "$(uninterrupted 2 1)"
    done
}
