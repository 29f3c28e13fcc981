#!/usr/bin/env bats
# The stop signal under proctrack/cgroup, which gives it only to each task's top process. A job's first run is far too
# slow to finish, and its second is quick.
# shellcheck disable=SC2016

load helpers

work='listen,ck,600,0,$((RNGCKPT_RESTART ? 0 : 1000)) print'

stops_and_ends_exact() {
    ends_exact 600
    expect "$(count "stopped at" job.out)" 4
    expect "$(grep "stopped at" job.out | cut -d' ' -f4 | sort -u)" "$(sed -n 's/^resumed at //p' job.out)"
}

signal_when_listening() {
    wait_until has_lines 1 listening job.out
    scancel --signal=USR1 "$id"
}

# The job may have had nothing to save yet, so its second run may start from step 0.
survives_early_signal() {
    wait_until has_lines 4 starting job.out
    scancel --signal=USR1 "$id"
    open_gate
    finish "$id"
    expect "$(restarts)" 1
    is_exact "$(results job.out)" 4 600 1
}

@test "the job saves, is requeued and says so, and its script does not go on" {
    id=$(submit --rng-ckpt -N2 -n4 "srun driver $work; echo afterwards")
    signal_when_listening
    stops_and_ends_exact
    expect "$(count afterwards job.out) $(count 'is requeued' job.out)" "1 1"
}

@test "the time limit's --signal" {
    id=$(submit --rng-ckpt -N2 -n4 --time=20 --signal=USR1@300 "srun driver $work")
    wait_until has_lines 1 listening job.out
    scontrol update job "$id" TimeLimit=5
    # With so short a limit, the second run would get the signal at once too.
    wait_until has_lines 1 "stopped at" job.out
    on head "scontrol update job $id TimeLimit=20"
    stops_and_ends_exact
}

@test "behind a wrapper script" {
    printf '#!/bin/bash\ndriver "$@"\nexit $?\n' >wrapper
    chmod +x wrapper
    id=$(submit --rng-ckpt -N2 -n4 "srun ./wrapper $work")
    signal_when_listening
    stops_and_ends_exact
}

@test "behind two wrapper scripts that catch the signal and do not pass it on" {
    printf '#!/bin/bash\ntrap : USR1\n"$@"\nexit $?\n' >wrapper
    chmod +x wrapper
    id=$(submit --rng-ckpt -N2 -n4 "srun ./wrapper ./wrapper driver $work")
    signal_when_listening
    stops_and_ends_exact
}

@test "sent to the batch script, which does not trap it" {
    id=$(submit --rng-ckpt -N2 -n4 "srun driver $work; echo afterwards")
    wait_until has_lines 1 listening job.out
    scancel --batch --signal=USR1 "$id"
    stops_and_ends_exact
    expect "$(count afterwards job.out)" 1
}

@test "behind the relay a program has its task's cgroup, can be stopped and suspended, and gets each signal once" {
    cat >program <<'END'
#!/bin/bash
for signal in USR2 TERM; do trap "echo caught $signal" $signal; done
cat /proc/self/cgroup
while sleep 1; do echo tick; done
END
    chmod +x program
    id=$(submit --rng-ckpt -n1 "srun ./program")
    goes_on() { wait_until has_lines $(($(count tick job.out) + 3)) tick job.out; }
    wait_until has_lines 1 /task_0 job.out
    scancel --signal=TSTP "$id"
    wait_until on "$(squeue -h -j "$id" -o %B)" "ps -C program -o state= | grep -q T"
    scancel --signal=CONT "$id"
    goes_on
    on head "scontrol suspend $id; sleep 5; scontrol resume $id"
    goes_on
    scancel --signal=USR2 "$id"
    wait_until has_lines 1 "caught USR2" job.out
    scancel "$id"
    wait_until job_has_ended "$id"
    expect "$(grep caught job.out | xargs)" "caught USR2 caught TERM"
}

@test "during start-up, after the library is opened" {
    id=$(submit --rng-ckpt -N2 -n4 "srun driver say,starting await,$gate $work")
    survives_early_signal
}

@test "during start-up, before the program runs" {
    printf '#!/bin/bash\necho starting\nuntil [ -e %s ]; do sleep 1; done\nexec "$@"\n' "$gate" >wrapper
    chmod +x wrapper
    id=$(submit --rng-ckpt -N2 -n4 "srun ./wrapper driver $work")
    survives_early_signal
}

@test "a stopped job that cannot be requeued does not end COMPLETED, and a new job goes on from it" {
    id=$(submit --rng-ckpt=state --no-requeue -N2 -n4 "srun driver $work")
    signal_when_listening
    run ! finish "$id"
    expect "$(squeue -h) $(count "stopped at" job.out) $(count 'is requeued' job.out)" " 4 0"
    run -0 srun --rng-ckpt=state -N2 -n4 driver listen,ck,600,0,0 print
    is_exact "$(results <<<"$output")" 4 600 "$(sed -n 's/^resumed at //p' <<<"$output")"
}
