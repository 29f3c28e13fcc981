#!/usr/bin/env bats
# People's batch scripts work as they do without the flag.
# shellcheck disable=SC2016,SC2154

load helpers
load stopping

work="driver listen,-,2000,0,$pace print"

# script NAME [SBATCH OPTION...]: as `start`, for the bash script on standard input.
script() {
    { echo '#!/bin/bash' && cat; } >"$1.sh"
    sbatch --parsable --rng-ckpt --output="$1.out" "${@:2}" "$1.sh" >"$1.id"
}

warn_scripts() {
    for name; do
        listening 1 "$name.out"
        scancel --batch --signal=USR1 "$(<"$name.id")"
    done
}

# in_order OUTPUT WORD...: the first lines that hold these words come in this order.
in_order() {
    local IFS='|'
    expect "$(grep -oE "${*:2}" "$1" | awk '!seen[$0]++' | paste -sd '|')" "${*:2}"
}

# bats test_tags=full
@test "an EXIT trap is not taken for a trap of the signal, and runs to its end after the save" {
    script step <<<"trap 'echo tidied' EXIT; srun $work"
    script direct <<<"trap 'sleep 2.5; echo tidied' EXIT; $work"
    warn_scripts step direct
    for name in step direct; do
        take $name
        stops_once_and_ends_exact $name.out 1
        in_order $name.out "stopped at" tidied "resumed at"
    done
}

# bats test_tags=full
@test "no inner script goes on past a program that has stopped, whatever its language" {
    echo "$work; echo afterwards" >inner
    cat >inner.py <<'END'
import subprocess, sys
subprocess.run(sys.argv[1:], timeout=300)
print("afterwards")
END
    script shell <<<"bash inner; true"
    script python <<<"exec python3 inner.py $work"
    script trapping <<<"trap : USR1; bash inner & wait; wait"
    script task <<<"srun python3 inner.py bash -c '$work; true'"
    warn_scripts shell python trapping
    listening 1 task.out
    signal_as_cgroup USR1 "$(<task.id)"
    for name in shell python trapping task; do
        take $name
        stops_once_and_ends_exact $name.out 1
        expect "$name $(count afterwards $name.out)" "$name 1"
    done
}

# bats test_tags=full
@test "the requeue waits for a script that traps the signal, and comes even if that script ends too soon or never" {
    script copying <<<"trap 'kill -USR1 \$p; wait \$p; sleep 2; echo copied; exit' USR1; srun $work & p=\$!; wait"
    script hasty <<<"trap 'kill -USR1 \$p' USR1; srun $work & p=\$!; wait; true"
    RNGCKPT_TIMEOUT=2 script endless <<<"trap 'kill -USR1 \$p; sleep 300' USR1; srun $work & p=\$!; wait"
    warn_scripts copying hasty endless
    for name in copying hasty endless; do
        take $name
        stops_once_and_ends_exact $name.out 1
    done
    in_order copying.out "stopped at" copied "resumed at"
}

# bats test_tags=full
@test "a script that submits itself again goes on as one job, and one that submits another script is requeued" {
    go_on='[[ $1 ]] && exec driver resume'
    again='sbatch -Q --rng-ckpt=$RNGCKPT_DIR -d afterany:$SLURM_JOB_ID --output=next.out'
    script trap <<<"$go_on; trap '$again trap.sh next; kill -USR1 \$p; wait \$p; exit' USR1; srun $work & p=\$!; wait"
    script ahead <<<"$go_on; $again ahead.sh next; srun $work"
    script other <<<"sbatch -Q --no-rng-ckpt --output=/dev/null --wrap=true; srun $work"
    warn_scripts trap ahead other
    take other
    stops_once_and_ends_exact other.out 1
    for name in trap:COMPLETED ahead:CANCELLED; do
        take "${name%:*}"
        wait_until job_has_ended "$id"
        expect "$(job_state "$id") $(restarts_of "$id")" "${name#*:} 0"
        has_lines 1 "is not requeued, since its script has submitted itself again" "${name%:*}.out"
    done
    wait_until queue_is_empty
    expect "$(count "resumed at" next.out)" 2
}

@test "a script leads its process group, and its own USR1 ends a step and not the job" {
    script group <<'END'
set -e
(trap 'echo flushed; exit' TERM; touch ready; while :; do sleep 0.1; done) &
until [[ -e ready ]]; do sleep 0.1; done
trap '' TERM
kill -- -$$
wait
END
    step='srun sh -c "echo listening; exec sleep 300" & p=$!'
    script own <<<"$step; until grep -q listening own.out; do sleep 0.1; done; kill -USR1 \$p; wait \$p; echo gave \$?"
    script held <<<"$step; wait \$p; echo gave \$?"
    listening 1 held.out
    signal_as_cgroup USR1 "$(<held.id)"
    for name in group:flushed "own:gave 138" "held:gave 138"; do
        take "${name%:*}"
        finish "$id"
        expect "$(count "^${name#*:}" "${name%:*}.out") $(restarts_of "$id")" "1 0"
    done
}

# bats test_tags=full
@test "a program that has lost the job's variables, as under --cleanenv, is still seen to stop" {
    clean="env -i LD_LIBRARY_PATH=$LD_LIBRARY_PATH $programs/driver"
    script clean <<<"((RNGCKPT_RESTART)) || srun $clean stop,ck"
    listening 1 clean.out
    take clean
    signal_as_cgroup USR1 "$id"
    finish "$id"
    expect "$(count "stopped at" clean.out) $(restarts_of "$id")" "1 1"
}
