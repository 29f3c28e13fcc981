# shellcheck shell=bash disable=SC2154
# Checks for bats tests, which say what they saw when they fail.

# count PATTERN [FILE]: how many lines of FILE, or else of the last `run`'s output, match.
count() { if (($# > 1)); then grep -c -e "$1" "$2" || true; else grep -c -e "$1" <<<"$output" || true; fi; }

# has_lines COUNT PATTERN FILE
has_lines() { [[ -e $3 ]] && (($(count "$2" "$3") >= $1)); }

# expect ACTUAL EXPECTED
expect() {
    [[ $1 == "$2" ]] && return
    printf 'expected:\n%s\nbut got:\n%s\nThe last output was:\n%s\n' "$2" "$1" "${output:-}" >&2
    return 1
}

# says TEXT: the last `run`'s output has it.
says() {
    [[ $output == *"$1"* ]] && return
    printf 'no "%s" in:\n%s\n' "$1" "$output" >&2
    return 1
}
