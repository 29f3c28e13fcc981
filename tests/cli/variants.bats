#!/usr/bin/env bats
# Manifests as people leave them.
# shellcheck disable=SC2016

load helpers

@test "another spelling is the same manifest" {
    while read -r filter; do
        echo "$filter"
        bash -c "$filter" <three.rng.json >variant.json
        run ! cmp -s variant.json three.rng.json
        run -0 rng-ckpt diff variant.json three
    done <<'END'
jq .
jq -c .
jq -S --tab .
jq -a '.ranks |= reverse'
jq '.note = "é\u0000" | .ranks[1].more = [1e300, {}] | .ranks[0].states.stream.unit = null'
jq 'del(.job, .time, .exchange, .requires, .ranks[].host)'
jq '.ranks[].sha256 |= ascii_upcase'
sed 's/$/\r/'
sed 's/$/  /'
tr '\n' '\r'
tr -d '\n'
sed 's/"step":5/"step":5.0e0,"seed":340282366920938463463374607431768211455/'
sed 's|/|\\/|g'
sed '2{h;d};3G'
sed '2s/$/\n/'
printf '\xef\xbb\xbf'; cat
printf '\xef\xbb\xbf'; jq . | sed 's/$/\r/'
iconv -t UTF-16
printf '\xfe\xff'; iconv -t UTF-16BE
printf '\n\n'; cat; printf '\n\n'
END
}

@test "a cut, altered or newer manifest is refused by name" {
    while IFS='#' read -r filter cause; do
        bash -c "$filter" <three.rng.json >variant.json
        run -1 rng-ckpt verify variant.json
        says "variant.json"
        says "$cause"
    done <<'END'
true#it is empty
head -c 700#it is cut short
head -n 4#it is cut short
cat; echo more#not valid JSON
jq 'del(.ranks[1])'#rank 1 of 3 is missing
sed 3d#rank 1 of 3 is missing
sed 3p#rank 1 is in it twice
jq '.ranks[2].rank = 3'#has no "rank" from 0 to 2
jq '.ranks[0].rank = 1 | .ranks[1].rank = 0'#the entry of rank 0 is damaged (its checksum differs)
jq '.ranks[1].states.stream = .ranks[0].states.stream'#the entry of rank 1 is damaged (its checksum differs)
jq '.ranks[1].states.stream.kind = "other"'#the entry of rank 1 is damaged
jq 'del(.ranks[2].states.stream)'#the entry of rank 2 is damaged
jq '.ranks[0].states.stream.data = "!!"'#the data of "stream" is not base64
jq '.save_id = "of another run"'#checksum differs
jq '.step = 6'#checksum differs
jq '.step = 5.5'#"step" is not a whole number
jq '.world_size = 2 | del(.ranks[2])'#checksum differs
sed 's/"step":5/"step":5,"step":5/'#duplicate object key
jq '.version = 2'#it has version 2, and this release reads up to 1
jq '.requires = ["zstd"]'#it requires "zstd"
jq '.format = "other"'#"format" is not "rng-ckpt"
jq '.world_size = 1048577'#past the limit of 1048576 ranks
printf '{"a":'; yes [ | head -n 100000#nested deeper than the limit of 2048
END
}

@test "a file past the size limit is refused without being read" {
    truncate -s 9G three.rng.json
    run -1 rng-ckpt verify three
    says "past the limit of 8 GiB"
}

@test "a record of saves that went through jq or Windows still works" {
    cp state/default.saves original
    for filter in "jq -S ." "printf '\xef\xbb\xbf'; sed 's/\$/\r/'" "iconv -t UTF-16"; do
        bash -c "$filter" <original >state/default.saves
        expect "$(rng-ckpt latest state)" "$PWD/one"
    done
    sed 's/"version":1/"version":2/' original >state/default.saves
    run -3 rng-ckpt latest state
    says "use a newer rng-ckpt"
}
