#!/usr/bin/env bash
# apt-get install, as root, that leaves no daemon behind: Debian would start munge and Slurm, and again at each boot.
set -euo pipefail

# Two commands of ./dev may run at once.
exec 9<"${BASH_SOURCE[0]}"
flock 9

policy=/usr/sbin/policy-rc.d
if [[ ! -e $policy ]]; then
    trap 'rm -f "$policy"' EXIT
    printf '#!/bin/sh\nexit 101\n' >"$policy"
    chmod +x "$policy"
fi

new_daemons=()
for daemon in munge slurmd slurmctld; do
    dpkg-query -W -f '${db:Status-Status}' "$daemon" 2>/dev/null | grep -q ^installed || new_daemons+=("$daemon")
done

export DEBIAN_FRONTEND=noninteractive
apt-get update
apt-get install -y --no-install-recommends "$@"

if [[ -d /run/systemd/system ]]; then
    for daemon in "${new_daemons[@]}"; do
        systemctl disable "$daemon" 2>/dev/null || true
    done
fi
