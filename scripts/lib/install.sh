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

# What each Python holds, under the names of conda-forge and of PyPI. "old" is the oldest that is supported.
conda_new=(python=3.12 pytorch-cpu lightning pytorch-lightning torchdata accelerate transformers numpy pytest ruff mypy
    pip setuptools wheel)
conda_old=(python=3.9 pytorch-cpu=2.3 pytorch-lightning=2.2 'numpy<2' pytest 'setuptools<80')
pip_new=(torch lightning pytorch-lightning torchdata accelerate transformers numpy pytest ruff mypy setuptools wheel)

conda_tool() { command -v micromamba || command -v mamba || command -v conda; }

# make_python new|old: into the cache, unless it is there with the same list of packages.
make_python() {
    local home=$cache/python-$1 tool wanted
    if tool=$(conda_tool); then
        if [[ $1 == new ]]; then wanted=("${conda_new[@]}"); else wanted=("${conda_old[@]}"); fi
    else
        wanted=("${pip_new[@]}")
    fi
    [[ $(cat "$home/.installed" 2>/dev/null) != "${wanted[*]}" ]] || return 0
    say "Installing into $home, which takes a few minutes: ${wanted[*]}"
    rm -rf "$home"
    mkdir -p "$cache"
    if [[ $tool ]]; then
        quietly python "$tool" create -y -p "$home" --override-channels -c conda-forge "${wanted[@]}"
    else
        need_packages python3-venv
        quietly python python3 -m venv "$home"
        quietly python "$home/bin/python" -m pip install "${wanted[@]}"
    fi
    echo "${wanted[*]}" >"$home/.installed"
}

# The Python of the demo and the tests, whether it is installed yet or not.
test_python() {
    if [[ ${RNGCKPT_PYTHON:-} ]]; then
        command -v "$RNGCKPT_PYTHON" || die "RNGCKPT_PYTHON is $RNGCKPT_PYTHON, which cannot be run"
    else
        echo "$cache/python-new/bin/python"
    fi
}

need_python() {
    if [[ ${RNGCKPT_PYTHON:-} ]]; then test_python >/dev/null; else make_python new; fi
}
