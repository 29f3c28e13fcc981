#!/usr/bin/env bats
# The relay does no harm to a job that works without it.
# shellcheck disable=SC2016

load helpers

@test "a task ends with its program's status or signal, and knows its own pid" {
    run -7 srun --rng-ckpt sh -c 'test "$SLURM_TASK_PID" = $$ && exit 7'
    run -139 srun --rng-ckpt sh -c 'ulimit -c 0; kill -SEGV $$'
    says "Segmentation fault"
    run -2 srun --rng-ckpt /no/such/program
}

@test "a program has its input, its signal masks and its background children's output" {
    probe='wc -c; grep "^Sig[BI]" /proc/self/status; (sleep 0.2; echo late) &'
    expect "$(head -c 1M /dev/zero | srun --rng-ckpt sh -c "$probe" 2>/dev/null)" \
        "$(head -c 1M /dev/zero | srun sh -c "$probe")"
}

@test "a script that makes a process group of its own gets each signal once, however it is sent" {
    cat >count.py <<'END'
import os, signal
os.setpgid(0, 0)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGTERM])
print("ready", flush=True)
rest = 60
while info := signal.sigtimedwait([signal.SIGUSR2, signal.SIGTERM], rest):
    print("caught", signal.Signals(info.si_signo).name, flush=True)
    rest = 0.5 if info.si_signo == signal.SIGTERM else 60
END
    id=$(submit --rng-ckpt "exec python3 count.py")
    wait_until has_lines 1 ready job.out
    scancel --full --signal=USR2 "$id"
    wait_until has_lines 1 SIGUSR2 job.out
    scancel --batch --signal=USR2 "$id"
    wait_until has_lines 2 SIGUSR2 job.out
    scancel "$id"
    wait_until job_has_ended "$id"
    expect "$(count SIGUSR2 job.out) $(count "caught SIGTERM" job.out)" "2 1"
}

@test "under a parallel debugger, the pid that srun names is the program's, stopped at its start" {
    srun --rng-ckpt --debugger-test echo ran >job.out 2>&1 3>&- &
    wait_until has_lines 1 pid: job.out
    pid=$(grep -oP 'pid:\K\d+' job.out)
    expect "$(ps -o comm=,state= -p "$pid" | xargs)" "echo T"
    kill -CONT "$pid"
    wait $!
    has_lines 1 '^ran$' job.out
}
