#!/usr/bin/env bats
# shellcheck disable=SC2154,SC2030,SC2031
# rng-ckpt doctor, on a sound cluster and with each thing broken in turn.

load helpers
load plugstack

# finds STATUS CHECK TEXT FIX [ARGUMENT...]: doctor has this finding, and fails no other check.
finds() {
    local wanted=0 found
    [[ $1 != fail ]] || wanted=1
    run "-$wanted" --separate-stderr rng-ckpt doctor --json "${@:5}"
    expect "$(jq -r --arg c "$2" '.checks[] | select(.status == "fail" and .check != $c) | .text' <<<"$output")" ""
    found=$(jq -c --arg s "$1" --arg c "$2" '.checks[] | select(.status == $s and .check == $c)' <<<"$output")
    output=$(jq -r .text <<<"$found") says "$3"
    output=$(jq -r .fix <<<"$found") says "$4"
}

set_mpi_default() {
    sed -i "s/^MpiDefault=.*/MpiDefault=$1/" "$SLURM_CONF"
    scontrol reconfigure
    wait_until srun -N4 true
}

plugin_dir() { scontrol show config | sed -n 's/^PluginDir *= //p'; }

@test "a sound site passes every check, also for a user who is not root" {
    configure_plugin
    run -0 as_user env -u PYTHONPATH \
        PATH="$RNGCKPT_CLUSTER/prefix/bin:$(dirname "$(command -v sbatch)"):/usr/bin:/bin" rng-ckpt doctor
    expect "$(awk '{ printf "%s %s,", $1, $2 }' <<<"$output")" \
        "ok slurm,ok plugstack,ok arguments,ok plugin,ok option,ok helper,ok pmix,ok directory,ok python,"
    says "loads $RNGCKPT_CLUSTER/prefix/share/rng-ckpt/python/rngckpt"
    expect "$(ls -A)" ""
}

@test "without Slurm it says so, and still checks the rest" {
    configure_plugin
    run -1 env PATH="$RNGCKPT_CLUSTER/prefix/bin" rng-ckpt doctor
    says "fail  slurm      scontrol cannot be run"
    says "ok    directory"
    says "warn  python     not checked: python3 is not on PATH"
    ln -s "$(command -v scontrol)" .
    run -1 env PATH="$RNGCKPT_CLUSTER/prefix/bin:$PWD" rng-ckpt doctor
    says "warn  pmix       not checked: srun cannot be run"
}

@test "a plugstack.conf without the plugin gets a fix on the line below" {
    echo "# $(plugin_line)" >"$plugstack"
    run -1 rng-ckpt doctor
    [[ ${lines[1]} == "fail  plugstack  $plugstack does not name rng_ckpt.so" ]]
    [[ ${lines[2]} == *'fix: add the line "optional /'*'/rng_ckpt.so"'* ]]
}

@test "includes are followed as Slurm follows them" {
    mkdir stack.d
    printf '\n%s # nonsense=1\n' "$(plugin_line)" >stack.d/rng-ckpt.conf
    echo "include ${PWD##*/}/stack.d/*.conf" >"$plugstack"
    finds ok plugstack "$PWD/stack.d/rng-ckpt.conf:2" null
    finds ok option "sbatch has --rng-ckpt" null
}

@test "a line that is required, misspelt or doubled is named" {
    plugin_line | sed s/^optional/required/ >"$plugstack"
    finds warn plugstack "slurmd will not start" "change required to optional"
    { plugin_line && plugin_line; } >"$plugstack"
    finds fail plugstack "$plugstack:2 names the plugin a second time" "remove one"
    plugin_line | sed s/^optional/optinal/ >"$plugstack"
    run -1 rng-ckpt doctor
    says 'starts with "optinal"'
    says "sbatch does not have --rng-ckpt"
}

@test "each bad argument is named" {
    configure_plugin defualt=on timeout=soon
    finds fail arguments '"defualt=on"' "correct or remove it"
    says 'timeout=soon'
}

@test "a plugin that is missing, is not in PluginDir or is no plugin is named" {
    use_plugin "$PWD/rng_ckpt.so"
    finds fail plugin "$PWD/rng_ckpt.so" "install it"
    for size in 0 40 2000; do
        head -c "$size" "$plugin" >rng_ckpt.so
        finds fail plugin "is not a Slurm plugin" "install it again"
    done
    use_plugin rng_ckpt.so
    finds fail plugin "is not in PluginDir, which is $(plugin_dir)" "full path"
}

@test "a plugin for another release of Slurm is named, and jobs run without it" {
    cc -shared -fPIC -o rng_ckpt.so -xc - <<<'const char plugin_name[] = "rng_ckpt", plugin_type[] = "spank";
        const unsigned plugin_version = 20 << 16 | 2 << 8 | 7;'
    use_plugin "$PWD/rng_ckpt.so"
    finds fail plugin "was built for Slurm 20.02" "build it again"
    run -0 srun echo ran
    says "Incompatible Slurm plugin"
    says ran
}

@test "a helper that cannot be run is named" {
    touch task-exit
    configure_plugin "helper=$PWD/task-exit"
    finds fail helper "$PWD/task-exit cannot be run" "helper="
}

@test "a Slurm without its pmix plugin is named" {
    configure_plugin
    mkdir plugins
    ln -s "$(plugin_dir)"/*.so plugins
    rm plugins/mpi_pmix*
    { cat "$SLURM_CONF" && echo "PluginDir=$PWD/plugins"; } >slurm.conf
    SLURM_CONF=$PWD/slurm.conf finds fail pmix "srun cannot load its pmix plugin" "mpi_pmix.so"
}

@test "a libpmix that does not load is named" {
    configure_plugin
    RNGCKPT_PMIX_LIBRARY=$PWD/libpmix.so finds fail pmix "cannot load PMIx" "the PMIx that Slurm uses"
}

# bats test_tags=full
@test "where MpiDefault is pmi2, doctor warns and its job asks for PMIx itself" {
    configure_plugin
    set_mpi_default pmi2
    run rng-ckpt doctor --run
    set_mpi_default none
    expect "$status" 0
    says "warn  pmix       MpiDefault is pmi2"
    says "ok    run"
}

@test "a directory that cannot be used is named, the site's or the one given" {
    touch file
    configure_plugin "dir=$PWD/file/%j"
    finds fail directory "$PWD/file is not a directory" "--rng-ckpt=DIR"
    finds ok directory "$PWD/mine/%j" null mine/%j
    mkdir -m 555 locked
    run -1 as_user rng-ckpt doctor locked/%j
    says "cannot write in $PWD/locked"
}

@test "a missing shim, package or library is named" {
    unset PYTHONPATH
    configure_plugin "shim=$PWD/shim"
    finds fail python "the shim is not in $PWD/shim" "shim="
    cp -r "$RNGCKPT_CLUSTER/prefix/share/rng-ckpt/shim" .
    finds fail python "No module named 'rngckpt'" "install rng-ckpt again"
    configure_plugin
    RNGCKPT_LIBRARY=$PWD/none.so finds fail python "cannot load $PWD/none.so" "install rng-ckpt again"
    configure_plugin python=off
    finds warn python "python3 has no rngckpt" "pip"
}

# bats test_tags=full
@test "--run passes for a user who is not root, in an awkward directory, and leaves nothing" {
    configure_plugin
    mkdir -m 777 "a b;\$c" && cd "a b;\$c"
    run -0 as_user rng-ckpt doctor --run
    [[ ${lines[-1]} =~ ^ok\ +run\ +job\ ([0-9]+)\  ]]
    run -0 scontrol show job "${BASH_REMATCH[1]}"
    says "Restarts=1"
    says "NumNodes=2"
    expect "$(ls -A)" ""
}

is_requeued() { [[ $(squeue -h -t PENDING -O RestartCnt) == 1* ]]; }

# bats test_tags=full
@test "--run fails if the second run does not get its states back" {
    configure_plugin
    (wait_until is_requeued && rm rng-ckpt-doctor.*/state/*.json) 3>&- &
    RNGCKPT_ON_MISMATCH=warn finds fail run "did not end as a run that never stopped" "the job's output" --run
    expect "$(count '^rank . ends with' rng-ckpt-doctor.*/output)" 2
}

# bats test_tags=full
@test "--run fails if the job is not requeued" {
    configure_plugin helper=/bin/true
    finds fail run "did not end as a run that never stopped" "the job's output" --run
}

# bats test_tags=full
@test "--run reports a job that is refused, and cancels one that does not start" {
    configure_plugin
    SBATCH_PARTITION=none finds fail run "invalid partition" SBATCH_PARTITION --run
    id=$(submit --nodes=3 --exclusive "sleep 60")
    wait_until job_is "$id" RUNNING
    finds fail run "was still PENDING" --timeout --run --timeout 1
    expect "$(squeue -h -o %i)" "$id"
    expect "$(ls -A -I job.out)" ""
}

@test "doctor's misuse has status 2" {
    run -2 rng-ckpt doctor --timeout 5
    run -2 rng-ckpt doctor --run --timeout soon
    says "positive number of seconds"
    run -2 rng-ckpt doctor one two
    run -2 rng-ckpt latest --run
}
