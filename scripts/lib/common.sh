# shellcheck shell=bash
# What every command of ./dev shares.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build=$root/build
prefix=$build/prefix
cache=${XDG_CACHE_HOME:-$HOME/.cache}/rng-ckpt

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'dev: %s\n' "$*" >&2
    exit 1
}

# quietly LOG CMD...: the output goes to build/LOG.log and is shown only on failure. A dot every few seconds shows life.
quietly() {
    local log=$build/$1.log status=0 ticks=0
    mkdir -p "$build"
    "${@:2}" >"$log" 2>&1 </dev/null &
    local job=$!
    while kill -0 "$job" 2>/dev/null; do
        sleep 0.1
        ((++ticks % 50)) || printf . >&2
    done
    wait "$job" || status=$?
    ((ticks < 50)) || echo >&2
    if ((status)); then
        tail -n 60 "$log" >&2
        die "${*:2:3} failed; the whole output is in $log"
    fi
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "this needs root, and there is no sudo: $*"
    fi
}

# shellcheck source=scripts/lib/install.sh
source "$root/scripts/lib/install.sh"
# shellcheck source=scripts/lib/compile.sh
source "$root/scripts/lib/compile.sh"
# shellcheck source=scripts/lib/local_cluster.sh
source "$root/scripts/lib/local_cluster.sh"
