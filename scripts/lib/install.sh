# shellcheck shell=bash disable=SC2154
# Installing what is missing: programs from Debian, Pythons in the user's cache.

need_packages() {
    local package missing=()
    if ! command -v dpkg-query >/dev/null; then
        say "This is not Debian, so these must be installed by hand: $*"
        return
    fi
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing Debian packages: ${missing[*]}"
    as_root true
    quietly apt as_root bash "$root/scripts/lib/apt_install.sh" "${missing[@]}"
}

need_build_packages() {
    need_packages gcc libc6-dev make autoconf automake libtool pkg-config libjansson-dev nettle-dev libcmocka-dev \
        libpmix-dev libslurm-dev
}

need_cluster_packages() {
    need_packages slurmd slurmctld slurm-client slurm-wlm-basic-plugins munge procps
}

conda_tool() { command -v micromamba || command -v mamba || command -v conda; }

# make_python NAME: the packages of etc/python/NAME.txt into the cache, unless they are there. `latest` has no list,
# and a version as the NAME is that Python alone.
make_python() (
    local home=$cache/python-$1 tool wanted
    wanted=("python=$1")
    [[ $1 == 3.* ]] || mapfile -t wanted < <(grep -v '^#' "$root/etc/python/${1/latest/tested}.txt")
    if [[ $1 == latest ]]; then
        wanted=("${wanted[@]%%=*}")
        rm -f "$home/.installed"
    fi
    if ! tool=$(conda_tool); then # PyPI has other names for these, and the interpreter is Debian's
        mapfile -t wanted < <(printf '%s\n' "${wanted[@]}" | sed '/^python\b/d; s/^pytorch-cpu/torch/; s/=/==/')
    fi
    mkdir -p "$cache"
    exec 9>"$home.lock" # two commands of ./dev may run at once
    flock 9
    [[ $(cat "$home/.installed" 2>/dev/null) != "${wanted[*]}" ]] || return 0
    say "Installing into $home, which takes a few minutes: ${wanted[*]}"
    rm -rf "$home"
    if [[ $tool ]]; then
        quietly python "$tool" create -y -p "$home" --override-channels -c conda-forge "${wanted[@]}"
    else
        need_packages python3-venv
        quietly python python3 -m venv "$home"
        quietly python "$home/bin/python" -m pip install "${wanted[@]}"
    fi
    echo "${wanted[*]}" >"$home/.installed"
)

# The Python of the demo and the tests, whether it is installed yet or not.
test_python() {
    if [[ ${RNGCKPT_PYTHON:-} ]]; then
        command -v "$RNGCKPT_PYTHON" || die "RNGCKPT_PYTHON is $RNGCKPT_PYTHON, which cannot be run"
    else
        echo "$cache/python-tested/bin/python"
    fi
}

need_python() {
    if [[ ${RNGCKPT_PYTHON:-} ]]; then test_python >/dev/null; else make_python tested; fi
}
