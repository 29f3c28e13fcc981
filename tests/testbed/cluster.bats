#!/usr/bin/env bats
# The test bed is what it claims to be.
# shellcheck disable=SC2016

load helpers

@test "each node has its own kernel, keeps tasks in cgroups v2, and mounts the folder by NFS" {
    run -0 srun -N2 sh -c 'cat /proc/sys/kernel/random/boot_id /proc/self/cgroup; stat -f -c %T .'
    expect "$(grep -E '^[0-9a-f-]{36}$' <<<"$output" | sort -u | wc -l)" 2
    expect "$(count '^0::/system.slice/n[12]_slurmstepd.scope/job_.*/task_') $(count '^nfs$')" "2 2"
    run -0 scontrol show config
    expect "$(count '= proctrack/cgroup$') $(count '= task/cgroup$')" "1 1"
}

@test "the machines have no route out" {
    for machine in head n1 n2; do
        expect "$(on $machine 'ip route' | cut -d' ' -f1)" 192.0.2.0/24
    done
}
