# shellcheck shell=bash disable=SC2154
# Shared by the test bed's tests. They run on the head machine as an ordinary user, in a folder that the nodes mount by NFS.

bats_require_minimum_version 1.5.0
[[ -e /dev/power ]] || {
    echo "run this under ./dev testbed" >&2
    exit 1
}
patience=300
# shellcheck source=scripts/lib/jobs.sh
source /src/scripts/lib/jobs.sh
# shellcheck source=tests/assertions.bash
source /src/tests/assertions.bash

# Asking often would take the emulated processor from slurmctld and the NFS server.
wait_until() {
    local end=$((SECONDS + patience))
    until "$@"; do
        if ((SECONDS > end)); then
            echo "gave up waiting for: $*" >&2
            return 1
        fi
        sleep 1
    done
}

# on MACHINE SCRIPT: run shell text there as root.
on() { ssh -n "root@$1" "$2"; }

# power on|off NODE. Off is a pulled plug: the node's memory and local disk are gone.
power() {
    { echo "$1 $2" >&0 && read -r -t "$patience"; } <>/dev/power
}

# quota KIB: the most that the user may hold in /shared; 0 is no limit.
quota() { on head "setquota -u user 0 $1 0 0 /shared"; }

# A job's "await,$gate" lasts until open_gate. The file is local, since an NFS client remembers that a file is missing.
# shellcheck disable=SC2016,SC2034
gate='/tmp/gate.$SLURM_JOB_ID'
open_gate() { for node in n1 n2; do on $node "touch /tmp/gate.$id"; done; }

setup() { cd "$(mktemp -d /shared/test.XXXXXX)" || return; }

# Whatever a test did, the next finds two idle nodes.
teardown() {
    local node states
    [[ ${BATS_TEST_COMPLETED:-} ]] || { tail -n 30 ./*.out 2>/dev/null; squeue -t all; sinfo -R; } || true
    on head 'fsfreeze -u /shared 2>/dev/null; setquota -u user 0 0 0 0 /shared'
    for node in n1 n2; do power on $node; done
    scancel --me
    states=$(sinfo -h -o %T)
    if [[ $states == *drain* ]]; then on head "scontrol update nodename=$(sinfo -h -t drain -o %N) state=resume"; fi
    wait_until nodes_are_idle
    [[ $states != *drain* ]]
}

nodes_are_idle() { [[ $(sinfo -h -o '%T') == idle && -z $(squeue -h) ]]; }

restarts() { scontrol show job "$id" | grep -oP 'Restarts=\K\d+'; }

# uninterrupted RANKS STEPS: the driver's results when nothing is saved or restored.
uninterrupted() { srun -n "$1" driver "draw,$2" print | results; }

# is_exact RESULTS RANKS STEPS SAVED: RESULTS are those of an uninterrupted driver, whose ranks all differ. The control
# goes on from step SAVED without its states, as a restart without rng-ckpt does, and shares no result with them.
is_exact() {
    local expected control
    expected=$(uninterrupted "$2" "$3")
    control=$(uninterrupted "$2" $(($3 - $4)))
    expect "$1" "$expected"
    expect "$(printf '%s\n' "$expected" "$control" | cut -d' ' -f3 | sort -u | wc -l)" $((2 * $2))
}

# ends_exact STEPS: the job $id, of four ranks, resumes once and completes.
ends_exact() {
    finish "$id"
    expect "$(restarts) $(count '^resumed at' job.out)" "1 1"
    is_exact "$(results job.out)" 4 "$1" "$(sed -n 's/^resumed at //p' job.out)"
}
