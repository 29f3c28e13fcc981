#!/usr/bin/env bats
# shellcheck disable=SC2154,SC2030,SC2031
# The tarball in dist/, installed by the guide's commands with Slurm and PMIx outside /usr.

load ../cluster/helpers
load guide

site=$RNGCKPT_CLUSTER/site
export PREFIX=$site/rng-ckpt SLURM=$site/slurm PMIX=$site/pmix CONF=$RNGCKPT_CLUSTER

setup_file() {
    mkdir -p "$SLURM/include" "$SLURM/bin" "$PMIX/lib" "$site/source"
    cp -r /usr/include/slurm "$SLURM/include"
    ln -s "$(command -v scontrol)" "$(command -v squeue)" "$SLURM/bin"
    cp -rL "$(pkg-config --variable=includedir pmix)" "$PMIX/include"
    cp -L "$(pkg-config --variable=libdir pmix)/libpmix.so.2" "$PMIX/lib"
    tar -xf "$source_root"/dist/rng-ckpt-*.tar.gz -C "$site/source" --strip-components=1
    mv "$CONF/plugstack.conf" "$site/plugstack.original"
    (cd "$site/source" && follow "From source")
    unset LD_LIBRARY_PATH PYTHONPATH
    export PATH=$PREFIX/bin:$PATH PKG_CONFIG_PATH=$PREFIX/lib/pkgconfig MANPATH=$PREFIX/share/man
}

teardown_file() { mv "$site/plugstack.original" "$CONF/plugstack.conf"; }

# completes WORD...: what bash offers for the last one.
completes() {
    # shellcheck source=etc/completion/rng-ckpt
    source "$PREFIX/share/bash-completion/completions/rng-ckpt"
    COMP_WORDS=(rng-ckpt "$@") COMP_CWORD=$#
    _rng_ckpt
    printf '%s\n' "${COMPREPLY[@]}" | sort
}

@test "it is built with the Slurm and the PMIx that were named" {
    grep -q "$SLURM/include/slurm/spank.h" "$site"/source/plugin/.deps/hooks.Plo
    grep -q "$PMIX/include/pmix.h" "$site"/source/lib/exchange/.deps/pmix.Plo
    run -0 env LD_DEBUG=files rng-ckpt doctor
    says "calling init: $PMIX/lib/libpmix.so.2"
}

@test "the guide's check passes, with nothing of the checkout's build" {
    run -0 follow Check
    says "ok    helper     $PREFIX/libexec/"
    says "python3 loads $PREFIX/share/"
    says "ok    run"
    srun rng-ckpt doctor
}

@test "the example of rngckpt(3) builds, and resumes exactly" {
    man 3 rngckpt | sed -n '/^EXAMPLES/,/^SEE ALSO/{/^[A-Z]/!p}' >example.c
    read -ra flags < <(pkg-config --cflags --libs rngckpt)
    cc -Wall -Werror -o example example.c "${flags[@]}" -Wl,-rpath,"$PREFIX/lib"
    draws() { srun -l -N2 -n2 --rng-ckpt="$1" ./example "$2" | sort; }
    whole=$(draws whole 4)
    expect "$(cut -d' ' -f2 <<<"$whole" | sort -u | wc -l)" 8
    expect "$({ draws parts 2 && draws parts 4; } | sort)" "$whole"
    [[ $({ draws one 2 && draws other 2; } | sort) != "$whole" ]]
}

@test "the man pages format without a warning" {
    for page in rng-ckpt.1 rngckpt.3 rng-ckpt-manifest.5 rng_ckpt.8; do
        run -0 --separate-stderr man --warnings "${page##*.}" "${page%.*}"
        expect "$stderr" ""
    done
}

@test "the man page and the completion have every command and option of --help" {
    commands=$(rng-ckpt --help | sed -n 's/^  \([a-z]\+\) .*/\1/p')
    options=$(rng-ckpt --help | grep '^  --' | grep -o -e '--[a-z]\+' | sort -u)
    run -0 man 1 rng-ckpt
    for word in $commands $options; do says " $word"; done
    expect "$(completes "" | grep -v ^-)" "$(sort <<<"$commands")"
    expect "$({ completes - && for command in $commands; do completes "$command" -; done; } | sort -u)" "$options"
}

@test "the completion offers files, or only directories" {
    mkdir "a dir" && touch "a file"
    expect "$(completes show a)" $'a dir\na file'
    expect "$(completes latest a)" "a dir"
}

@test "rng_ckpt(8) and the guide have every argument that the plugin names" {
    cp "$CONF/plugstack.conf" sound.conf
    sed -i '$s/$/ unknown/' "$CONF/plugstack.conf"
    run -1 rng-ckpt doctor
    cp sound.conf "$CONF/plugstack.conf"
    keys=$(grep 'the arguments are' <<<"$output" | grep -o '[a-z_]\+=')
    run -0 man 8 rng_ckpt
    for key in ${keys:?}; do
        says " $key"
        grep -q "\`$key" "$guide"
    done
}

@test "every package has the release of configure.ac" {
    release=$(rng-ckpt --version | cut -d' ' -f2)
    grep -q "^rng-ckpt ($release) " "$site/source/debian/changelog"
    grep -q "^Version: *$release$" "$site/source/etc/packaging/rng-ckpt.spec"
}
