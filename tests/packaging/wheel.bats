#!/usr/bin/env bats
# shellcheck disable=SC2154,SC2030,SC2031
# What a user with no admin gets from pip: the wheel in dist/, and a build from git on a machine without PMIx.

load ../cluster/helpers
load guide

plugstack=$RNGCKPT_CLUSTER/plugstack.conf
train=$BATS_TEST_DIRNAME/train.py
export PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0 # 0 is how pip spells that option here

# use NAME: a virtual environment that sees PyTorch, and nothing of the site's rng-ckpt.
use() {
    venv=$BATS_FILE_TMPDIR/$1
    unset PYTHONPATH LD_LIBRARY_PATH PKG_CONFIG_PATH
    [[ -d $venv ]] || python -m venv --system-site-packages --without-pip "$venv"
    PATH=$venv/bin:${PATH//$RNGCKPT_CLUSTER\/prefix\/bin:/}
}

# The tracked files as they are now, in a repository of their own.
snapshot() {
    mkdir "$1"
    git -C "$source_root" ls-files -z --cached --others --exclude-standard |
        tar -C "$source_root" --null --ignore-failed-read -T - -c | tar -C "$1" -x
    git -C "$1" init -q
    git -C "$1" add -A
    git -C "$1" -c user.name=test -c user.email=test@localhost commit -qm Snapshot
}

install_from_git_without_pmix() {
    snapshot repository
    mkdir pkgconfig
    for name in jansson nettle; do cp "$(pkg-config --variable=pcfiledir "$name")/$name.pc" pkgconfig; done
    PKG_CONFIG_LIBDIR=$PWD/pkgconfig SOURCE=git+file://$PWD/repository follow "Without an admin"
    rm -rf repository
}

# The cluster has no plugin unless a test puts it back. The reference is a run without rng-ckpt, and the control is a
# resume without it.
setup_file() {
    cd "$BATS_FILE_TMPDIR" || return
    mv "$plugstack" site.conf
    (use wheel && SOURCE=$(echo "$source_root"/dist/*.whl) follow "Without an admin")
    use wheel
    srun -N2 --ntasks-per-node=1 python "$train" plain >whole.out
    srun -N2 --ntasks-per-node=1 python "$train" control plain/0.ckpt >control.out
}

teardown_file() { cp "$BATS_FILE_TMPDIR/site.conf" "$plugstack"; }

# resumes_exactly EXCHANGE LAUNCHER...
resumes_exactly() {
    run -0 "${@:2}" "$train" first
    run -0 rng-ckpt export first/0.ckpt
    expect "$(jq -r '"\(.exchange) \(.world_size)"' <<<"$output")" "$1 2"
    run -0 "${@:2}" "$train" second first/0.ckpt
    expect "$(results <<<"$output")" "$(results "$BATS_FILE_TMPDIR/whole.out")"
    expect "$(count ' library ')" 2
    expect "$(count " library $venv/")" 2
}

@test "without RNGCKPT_DIR the package stays idle, and a resume differs" {
    cd "$BATS_FILE_TMPDIR"
    expect "$(count ' result ' whole.out) $(count ' result ' control.out)" "2 2"
    [[ $(results whole.out) != "$(results control.out)" ]]
    expect "$(count ' library ' whole.out)" 0
}

@test "the wheel needs nothing of the machine but its libc" {
    use wheel
    run -0 ldd "$venv"/lib/python3.*/site-packages/rngckpt/librngckpt.so.0 "$venv/bin/rng-ckpt"
    expect "$(grep ' => ' <<<"$output" | grep -v -e "=> $venv/" -e 'lib\(c\|dl\|pthread\)\.so')" ""
}

@test "the wheel resumes exactly under srun --mpi=pmix, with no plugin" {
    use wheel
    run ! srun --rng-ckpt true
    RNGCKPT_DIR=state resumes_exactly pmix srun --mpi=pmix -N2 --ntasks-per-node=1 python
}

# bats test_tags=full
@test "a build from git without PMIx resumes exactly under torchrun, and doctor says what it lacks" {
    use git
    install_from_git_without_pmix
    RNGCKPT_DIR=state resumes_exactly direct python -m torch.distributed.run --nproc-per-node=2 \
        --master-addr=127.0.0.1 --master-port=$((30000 + RANDOM % 2000))
    run -1 rng-ckpt doctor
    says "built without PMIx"
    says "python3 loads $venv/"
}

# bats test_tags=full
@test "under the site's plugin the user's copy is the one that runs" {
    use wheel
    cp "$BATS_FILE_TMPDIR/site.conf" "$plugstack"
    resumes_exactly pmix srun --rng-ckpt=state -N2 --ntasks-per-node=1 python
    "$RNGCKPT_CLUSTER/prefix/bin/rng-ckpt" verify second/1.ckpt
}

@test "a user's doctor finds the helper and the shim where the site's plugin has them" {
    use wheel
    echo "optional $RNGCKPT_CLUSTER/prefix/lib/slurm/rng_ckpt.so" >"$plugstack"
    run -0 rng-ckpt doctor
    says "$source_root/build/prefix/libexec/rng-ckpt/task-exit"
}
