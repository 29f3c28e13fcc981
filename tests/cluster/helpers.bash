# shellcheck shell=bash disable=SC2154
# Shared by the bats tests, which run under `./dev cluster exec`.

bats_require_minimum_version 1.5.0
source_root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# shellcheck source=scripts/lib/jobs.sh
source "$source_root/scripts/lib/jobs.sh"
# shellcheck source=tests/assertions.bash
source "$source_root/tests/assertions.bash"

# Programs and test folders lie in the cluster's folder, where a user other than root can reach them.
programs=${RNGCKPT_CLUSTER:?run this under ./dev cluster exec}/programs
PATH=$programs:$PATH

# build NAME SOURCE [COMPILER [FLAG...]]: compile a program of the tree against the installed library, once.
build() {
    [[ ! $programs/$1 -nt $source_root/$2 ]] || return 0
    mkdir -p "$programs"
    (cd "$programs" && "${3:-cc}" -O1 -Wall -Wextra -Werror -o "$1" "$source_root/$2" "${@:4}" \
        -I"$RNGCKPT_CLUSTER/prefix/include" -L"$RNGCKPT_CLUSTER/prefix/lib" -Wl,-rpath,"$RNGCKPT_CLUSTER/prefix/lib" \
        -lrngckpt)
}

# Each test gets an empty working directory, and leaves no job behind.
setup() {
    build driver tests/programs/driver.c
    cd "$(mktemp -d "$RNGCKPT_CLUSTER/test.XXXXXX")" || return
    chmod 777 .
}

teardown() {
    [[ ${BATS_TEST_COMPLETED:-} ]] || tail -n 30 ./*.out 2>/dev/null || true
    squeue -h -o %i | xargs -r scancel
    wait_until queue_is_empty
}

queue_is_empty() { [[ -z $(squeue -h) ]]; }

# uninterrupted RANKS STEPS: the driver's results when nothing is saved or restored. No two are alike.
uninterrupted() { srun -n "$1" driver "draw,$2" print | results; }

# recorded PATH: the exchange that its manifest names.
recorded() { rng-ckpt show "$1" | sed -n 's/^exchange *//p'; }

# as_user CMD...: as someone other than root.
as_user() {
    if ((EUID == 0)); then setpriv --reuid=nobody --regid=nogroup --clear-groups env HOME=/ "$@"; else "$@"; fi
}

# For --export=NONE, newer releases of slurmd read the login environment in a new namespace, and exit if they may not
# make one, as in a container. NIL drops the same variables, and reads none.
no_export() {
    if [[ $(scontrol --version) == *" 22."* ]] || unshare --pid --mount --fork true 2>/dev/null; then
        echo --export=NONE
    else
        echo --export=NIL
    fi
}

# The pids of a job's processes of one name, on one node or on all.
job_pids() {
    local pid
    for pid in $(pgrep -x "$2"); do
        if grep -qszxF "SLURM_JOB_ID=$1" "/proc/$pid/environ" && grep -qszxF "SLURM_CONF=$SLURM_CONF" "/proc/$pid/environ" &&
            grep -qszx "SLURMD_NODENAME=${3:-.*}" "/proc/$pid/environ"; then
            echo "$pid"
        fi
    done
}

# signal_as_cgroup SIGNAL JOB [STEP]: as proctrack/cgroup sends it, only to the children of each slurmstepd. STEP is a
# pattern; by default all steps but the batch script get it.
signal_as_cgroup() {
    local stepd tasks=()
    for stepd in $(pgrep -f "^slurmstepd: \[$2\.${3:-[0-9]+}\]"); do
        if [[ $(find "/proc/$stepd/fd" -lname "$RNGCKPT_CLUSTER/log/*" 2>/dev/null) ]]; then
            mapfile -t -O "${#tasks[@]}" tasks < <(pgrep -P "$stepd")
        fi
    done
    kill "-$1" "${tasks[@]}"
}

restarts_of() { squeue -h -t all -j "$1" -O RestartCnt | xargs; }
