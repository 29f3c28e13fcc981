#!/usr/bin/env bats
# The installed library, in one process: what it exports, the golden files, and faults of the machine.
# shellcheck disable=SC2016

load helpers

export RNGCKPT_DIR=state

@test "the library exports what its header declares and nothing else; the plugin only SPANK's names" {
    libdir=$(pkg-config --variable=libdir rngckpt)
    declared=$(grep -ohP '^RNGCKPT_API .*?\Krngckpt_\w+(?=\()' "$source_root"/lib/include/rngckpt{,_private}.h | sort)
    expect "$(nm -D --defined-only "$libdir/librngckpt.so" | cut -d' ' -f3 | sort)" "$declared"
    expect "$(nm -D --defined-only "$libdir/slurm/rng_ckpt.so" | grep -vc 'spank\|plugin_')" 0
    expect "$(objdump -p "$libdir/slurm/rng_ckpt.so" | grep -c 'NEEDED.*\(jansson\|nettle\|pmix\)')" 0
    expect "$(objdump -p "$libdir/librngckpt.so" | grep -c 'NEEDED.*\(slurm\|pmix\)')" 0
}

@test "the checksum is the one that docs/format.md defines" {
    number() { printf '%016x' "$1" | sed 's/../\\x&/g' | xargs -0 printf; }
    field() { number "$(stat -c %s "$1")" && cat "$1"; }
    {
        jq -j .save_id three.rng.json >part && field part
        number 5 && number 3 && number 1
        for name in libc.random stream; do
            printf %s $name >part && field part
            jq -j ".ranks[1].states[\"$name\"].kind" three.rng.json >part && field part
            jq -j ".ranks[1].states[\"$name\"].data" three.rng.json | base64 -d >part && field part
        done
    } >covered
    expect "$(sha256sum <covered | cut -d' ' -f1)" "$(jq -r '.ranks[1].sha256' three.rng.json)"
}

@test "the golden manifest and mark restore, also after jq" {
    need_driver
    expected=$(driver draw,6 print)
    expect "$(driver random restore,one,6 print)" "$expected"
    expect "$(driver random unmark print 2>/dev/null)" "$expected"
    jq -S . one.rng.json | sed 's/$/\r/' >pretty && mv pretty one.rng.json
    expect "$(driver random restore,one,6 print)" "$expected"
    run -1 driver restore,one,6
    says '"libc.random" was saved but is not registered'
}

# at_each_call WHAT CALLS NAME: make a save of step 2 fail at each of its system calls in turn, and resume. The driver
# checks that latest's step is the checkpoint's.
at_each_call() {
    local call turn expected outcomes=""
    need_driver
    expected=$(driver draw,3 print)
    for call in $2; do
        for ((turn = 1; ; turn++)); do
            rm -rf run && mkdir run && cd run || return
            driver "checkpoint,$3" draw,1 "checkpoint,$3"
            run strace -qq -o trace -e "trace=$call" -e "inject=$call:$1:when=$turn" driver "loop,$3,2,1,0"
            [[ $status == 0 || $1 == signal* || $output == *@(No space left|error while loading)* ]] || says "No space"
            run -0 driver "loop,$3,3,1,0" print
            expect "${lines[-1]}" "$expected"
            expect "$(count warning) $(find . -name '*.tmp')" "0 "
            outcomes+="${lines[1]}"$'\n'
            cd ..
            grep -q 'INJECTED\|killed by' run/trace || break
        done
    done
    expect "$(sort -u <<<"${outcomes%?}")" $'resumed at 1\nresumed at 2'
}

@test "a kill at every write, sync or rename of a save loses nothing, and leaves no temporary file for good" {
    at_each_call signal=KILL "writev fsync ?rename ?renameat ?renameat2" ck
}

# bats test_tags=full
@test "a kill at every system call of a save loses nothing, whatever the checkpoint's name" {
    need_driver
    driver checkpoint,ck
    strace -qq -o trace driver checkpoint,ck checkpoint,ck@
    calls=$(sed -n '/getrandom.*, 16, 0)/,$ s/(.*//p' trace | sort -u)
    [[ $calls == *fsync*rename* ]]
    for name in ck ck@ -; do at_each_call signal=KILL "$calls" $name; done
}

@test "no space at any write, sync or rename is reported and loses nothing" {
    for name in ck -; do at_each_call error=ENOSPC "writev fsync ?rename ?renameat ?renameat2" $name; done
}

@test "a manifest is synced before its rename, and the directory after" {
    need_driver
    RNGCKPT_DIR="" strace -qq -y -o trace -e 'trace=fsync,/rename' driver save,ck
    expect "$(sed -E "s|$PWD||g; s/[0-9]*<|AT_FDCWD[^,]*, //g; s/^renameat2?/rename/; s/\.rng-ckpt\.[0-9a-f.]*tmp/TEMPORARY/; s/ *=.*//" trace)" \
        'fsync(/TEMPORARY>)
rename("/ck.rng.json", "/ck.rng.prev.json")
rename("/TEMPORARY", "/ck.rng.json")
fsync(>)'
}

@test "a save makes two syncs, or three under a new name, and lists no directory" {
    need_driver
    strace -qq -o trace -e trace=fsync,fdatasync,getdents64,write driver checkpoint,ck say,now checkpoint,ck draw,1 \
        checkpoint,ck draw,1 checkpoint,ck@
    expect "$(sed -n '/0 now/,$ s/(.*//p' trace | grep -v write | uniq -c | xargs)" "7 fsync"
}

@test "on a disk that is full or read-only a save fails with the cause, and the last one restores" {
    need_driver
    mkdir disk
    run -0 unshare -rm bash -ec 'mount -t tmpfs -o size=64k none disk; cd disk; driver draw,1 checkpoint,ck
        cat /dev/zero >filler 2>/dev/null || true
        driver draw,2 checkpoint,ck || true
        mount -o remount,ro .
        driver draw,2 checkpoint,ck || true
        driver resume print; ls -A'
    says "ck.rng.json: No space left on device"
    says "default.lock: Read-only file system"
    says "$(driver draw,1 print)"
    expect "$(count "\.tmp$")" 0
}

@test "a limit on file sizes that is too low for marks is an error, and no SIGXFSZ" {
    need_driver
    run -1 bash -c 'ulimit -f 100000; driver mark say,alive'
    says '`ulimit -f` allows 100000 KiB'
    says alive
}
