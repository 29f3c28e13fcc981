# shellcheck shell=bash disable=SC2154
# The main job: stopped by Slurm and started again, with the flag and without, against a run that never stopped.

patience=600
# shellcheck source=scripts/lib/jobs.sh
source "$root/scripts/lib/jobs.sh"

# demo_run NAME HOW FIRST_SAVE JOB...: run the job (options, then script) in the folder NAME. HOW is "through", or
# "requeue", "cancel" or "kill" once a file matches the pattern FIRST_SAVE.
demo_run() (
    local id
    mkdir -p "$1" && cd "$1" || exit
    id=$(submit "${@:4}")
    if [[ $2 != through ]]; then
        wait_until demo_has_saved "$id" "$3"
        case $2 in
        cancel) scancel "$id" ;;
        kill) sleep 0.8 && scancel --signal=KILL "$id.0" ;; # a few steps later, which the next start repeats
        *) scontrol requeue "$id" ;;
        esac
    fi
    if [[ $2 == cancel ]]; then
        wait_until job_has_ended "$id"
    elif ! finish "$id"; then
        cat job.out >&2
        die "the job in $1 failed"
    fi
)

demo_has_saved() { compgen -G "$2" >/dev/null || job_has_ended "$1"; }

# demo_row PROGRAM RUN FOLDER MANIFEST EXPECTED: add a line to the table, and note whether it is as EXPECTED.
demo_row() {
    local digest exchange=- resumed outcome=differs
    [[ $(results "$3/job.out") ]] || die "the job in $3 printed no result"
    digest=$(results "$3/job.out" | sha256sum | cut -c1-16)
    resumed=$(sed -n 's/^resumed at step //p; s/^rng-ckpt: resumed from step \([0-9]*\).*/\1/p' "$3/job.out" | tail -n 1)
    [[ -z $4 ]] || exchange=$(rng-ckpt show "$(compgen -G "$3/$4" | sort | head -n 1)" | sed -n 's/^exchange *//p')
    [[ $5 != reference ]] || reference=$digest
    [[ $digest != "$reference" ]] || outcome=identical
    [[ $5 != reference ]] || outcome=reference
    [[ $outcome == "$5" && (-z $4 || $exchange == pmix) && ($5 == reference || $resumed) ]] || surprises+=("$1, $2")
    table+=$(printf '%-12s %-40s %-8s %-9s %-17s %s' "$1" "$2" "${resumed:--}" "$exchange" "$digest" "$outcome")$'\n'
    verdicts+=$(awk '/^rng-ckpt: resumed from/ { printf "\n%s: %s", FILENAME, $0 }' "$3/job.out")
}

# shellcheck disable=SC2016
demo_plain() {
    local nodes=(--nodes=2 --ntasks-per-node=2) saved='state/periodic/*/snapshots/step-*/witnessed'
    local train='srun "$DEMO_PYTHON" ../plain.py || { scontrol requeue $SLURM_JOB_ID; sleep 60; }'
    local -x MASTER_ADDR=127.0.0.1 RNGCKPT_EVERY=10steps
    cp "$root/examples/plain/train.py" plain.py
    say "A plain PyTorch loop with no checkpoint code, on 2 nodes x 2 tasks: uninterrupted, without the flag"
    demo_run loop-plain through - "${nodes[@]}" "$train"
    say "The same loop with --rng-ckpt, killed without warning and requeued"
    demo_run loop-flag kill "$saved" --rng-ckpt=state "${nodes[@]}" "$train"
    demo_row "Plain loop" "2x2, uninterrupted" loop-plain "" reference
    demo_row "Plain loop" "2x2, killed, --rng-ckpt" loop-flag "" identical
}

# shellcheck disable=SC2016
demo_lightning() {
    local nodes=(--nodes=2 --ntasks-per-node=2) saved='outputs/*/*.ckpt'
    local train='srun "$DEMO_PYTHON" ../train.py || { scontrol requeue $SLURM_JOB_ID; sleep 60; }'
    # Without the flag the script would start from nothing. Under Slurm, Lightning loads a file of this name.
    local by_hand='for file in outputs/*/*.ckpt; do cp $file hpc_ckpt_1.ckpt 2>/dev/null; done'
    cp "$root/examples/lightning/train.py" .
    say "Lightning on 2 nodes x 2 tasks, with no ckpt_path and a folder named by the clock: uninterrupted, without the flag"
    demo_run lightning-plain through - "${nodes[@]}" "$train"
    say "Lightning: with --rng-ckpt, killed without warning and requeued"
    demo_run lightning-flag kill "$saved" --rng-ckpt "${nodes[@]}" "$train"
    say "Lightning: without the flag, killed, requeued, and given its checkpoint by hand"
    demo_run lightning-control kill "$saved" "${nodes[@]}" "$by_hand; $train"
    demo_row Lightning "2x2, uninterrupted" lightning-plain "" reference
    demo_row Lightning "2x2, killed, --rng-ckpt" lightning-flag "$saved" identical
    demo_row Lightning "2x2, killed, resumed by hand, no flag" lightning-control "" differs
}

demo_monte_carlo() {
    local script="srun ../monte_carlo 100 50" wide=(--nodes=4 --ntasks-per-node=2) saved=state/default.rng.json flags
    read -ra flags < <(pkg-config --cflags --libs rngckpt)
    cc -O2 -o monte_carlo "$root/examples/c/monte_carlo.c" "${flags[@]}"
    say "Monte Carlo in C on 4 nodes x 2 tasks: the same three ways"
    demo_run carlo-plain through - "${wide[@]}" "$script"
    demo_run carlo-flag requeue "$saved" --rng-ckpt=state "${wide[@]}" "$script"
    demo_run carlo-control requeue tally.0 "${wide[@]}" "$script"
    say "Monte Carlo: cancelled, then a new job with the same DIR on 2 nodes x 4 tasks"
    demo_run carlo-moved cancel "$saved" --rng-ckpt=state "${wide[@]}" "$script"
    demo_run carlo-moved through - --rng-ckpt=state --nodes=2 --ntasks-per-node=4 "$script"
    demo_row "Monte Carlo" "4x2, uninterrupted" carlo-plain "" reference
    demo_row "Monte Carlo" "4x2, requeued, --rng-ckpt" carlo-flag "$saved" identical
    demo_row "Monte Carlo" "4x2, cancelled, new job 2x4, --rng-ckpt" carlo-moved "$saved" identical
    demo_row "Monte Carlo" "4x2, requeued, no flag" carlo-control "" differs
}

demo() {
    local table="" verdicts="" reference="" surprises=()
    DEMO_PYTHON=$(test_python)
    export DEMO_PYTHON
    unset PYTHONPATH # the plugin alone must bring the callback
    rm -rf "$build/demo"
    mkdir -p "$build/demo" && cd "$build/demo" || exit
    demo_plain
    demo_lightning
    demo_monte_carlo
    printf '\n%-12s %-40s %-8s %-9s %-17s %s\n%s%s\n\n' PROGRAM RUN RESUMED EXCHANGE DIGEST RESULT "$table" "$verdicts"
    say "The jobs' files are in $build/demo"
    ((${#surprises[@]} == 0)) || die "not as expected: ${surprises[*]}"
}

dev_demo() {
    need_python
    with_cluster demo
}
