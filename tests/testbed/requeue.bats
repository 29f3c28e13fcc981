#!/usr/bin/env bats
# Requeues, and machines that are switched off.
# shellcheck disable=SC2016

load helpers

# requeued_example [SBATCH OPTION...]: the example's job is requeued once it has saved, and completes.
requeued_example() {
    id=$(submit "$@" -N2 -n4 'srun monte_carlo 40 $((SLURM_RESTART_COUNT + 0 > 0 ? 0 : 1000))')
    wait_until has_saved
    scontrol requeue "$id"
    finish "$id"
    expect "$(count '^resumed at step' job.out) $(results job.out | wc -l)" "1 4"
}

has_saved() { [[ -e state/default.rng.json || (-e tally.0 && -e tally.1 && -e tally.2 && -e tally.3) ]]; }

@test "scontrol requeue: the example ends exact with the flag, and not without it" {
    expected=$(srun --rng-ckpt=uninterrupted -N2 -n4 monte_carlo 40 | results)
    expect "$(cut -d' ' -f4 <<<"$expected" | sort -u | wc -l)" 4
    requeued_example --rng-ckpt=state
    expect "$(results job.out)" "$expected"
    mkdir control && cd control
    requeued_example
    expect "$(results job.out | grep -cxF "$expected")" 0
}

# In its first run the job does nothing but save, 100 KB a rank. The file server is held at a moment when the manifest is
# being written, and then NODE loses power. Slurm would notice after SlurmdTimeout; an admin tells it sooner.
switch_off_in_mid_save() {
    id=$(submit --rng-ckpt=state "${@:2}" -n4 \
        'srun driver ballast,100000 loop,ck,600,$((RNGCKPT_RESTART ? 300 : 1)),0 print')
    wait_until test -e ck
    expect "$(squeue -h -j "$id" -o '%B %N')" "n1 n[1-2]"
    on head "timeout $patience sh -c 'until fsfreeze -f /shared && ls $PWD/.rng-ckpt.*.tmp >/dev/null 2>&1; do
        fsfreeze -u /shared; sleep 0.1; done'"
    power off "$1"
    on head "fsfreeze -u /shared && scontrol update nodename=$1 state=down reason=off"
}

@test "the machine that writes is switched off in mid-save and stays off, with its NFS lock" {
    switch_off_in_mid_save n1 -N1-2
    rng-ckpt verify ck
    finish "$id"
    expect "$(squeue -h -t all -j "$id" -o %N)" n2
    ends_exact 600
}

@test "the other machine is switched off in mid-save, and comes back" {
    switch_off_in_mid_save n2 -N2
    power on n2
    ends_exact 600
}
