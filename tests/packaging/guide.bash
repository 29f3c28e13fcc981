# shellcheck shell=bash
# Running the commands of the admin's guide.

guide=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)/docs/admin.md

# follow HEADING: run the first sh block of that section. The first command that fails ends it.
follow() {
    local commands
    commands=$(awk -v heading="$1" '
        copying && /^```/ { exit }
        copying { print; next }
        /^##+ / { inside = substr($0, index($0, " ") + 1) == heading }
        inside && /^```sh$/ { copying = 1 }' "$guide")
    bash -ec "${commands:?the guide has no commands under: $1}"
}
