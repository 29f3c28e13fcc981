# shellcheck shell=bash disable=SC2154
# This checkout's cluster. It lives in a temporary folder that every user can read and whose path is short enough for
# sockets; build/cluster is a link to it. It runs a copy of build/prefix, so a rebuild does not disturb it.

cluster_link=$build/cluster
cluster_tool=$root/etc/cluster/local-cluster

# plugstack_line PREFIX: for a copy of build/prefix.
plugstack_line() {
    echo "optional $1/lib/slurm/rng_ckpt.so helper=$1/libexec/rng-ckpt/task-exit shim=$1/share/rng-ckpt/shim"
}

cluster_up() {
    local dir
    [[ $1 =~ ^[1-9][0-9]?$ ]] || die "NODES is $1; give a number from 1 to 99"
    need_cluster_packages
    build_and_install
    cluster_down
    dir=$(mktemp -d /tmp/rng-ckpt.XXXXXX)
    chmod 755 "$dir"
    ln -sfn "$dir" "$cluster_link"
    cp -a "$prefix" "$dir/prefix"
    chmod -R a+rX "$dir/prefix"
    plugstack_line "$dir/prefix" >"$dir/plugstack.conf"
    say "Starting a cluster of $1 nodes in $dir"
    if ! "$cluster_tool" start "$dir" "$1"; then
        cluster_down
        die "the cluster did not start"
    fi
}

cluster_down() {
    local dir
    dir=$(readlink "$cluster_link") || return 0
    if [[ -d $dir ]]; then
        say "Stopping the cluster in $dir"
        "$cluster_tool" stop "$dir"
        rm -rf "$dir"
    fi
    rm -f "$cluster_link"
}

cluster_is_up() { [[ -d $cluster_link/ ]] && "$cluster_tool" alive "$(readlink "$cluster_link")"; }

# Give this shell the cluster's environment.
cluster_enter() {
    local dir
    cluster_is_up || die "no cluster is running; start one with ./dev cluster up"
    dir=$(readlink "$cluster_link")
    unset SLURM_JOB_ID SLURM_JOBID # of a real cluster that this shell may be on
    export SLURM_CONF=$dir/slurm.conf RNGCKPT_CLUSTER=$dir
    # A framework would take the first node's name, which on loopback is no host's.
    [[ ${RNGCKPT_SUBNET:-} ]] || export MASTER_ADDR=${MASTER_ADDR:-127.0.0.1} GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
    use_prefix "$dir/prefix"
}

# with_cluster CMD...: run a command or function on a cluster of its own, which is stopped however that ends.
with_cluster() {
    (
        cluster_link=$build/cluster.$BASHPID
        trap cluster_down EXIT
        trap 'exit 130' INT TERM
        cluster_up 4
        cluster_enter
        "$@"
    )
}
