# shellcheck shell=bash disable=SC2034,SC2154
# Shared by the tests that run under ./dev apptainer.

# shellcheck source=tests/cluster/helpers.bash
source "$BATS_TEST_DIRNAME/../cluster/helpers.bash"

image=$RNGCKPT_CLUSTER/image

# The local cluster lies in /tmp, which Apptainer would mount. Without it a task sees only its working directory.
bare="apptainer exec --userns --no-mount tmp,home --bind ${PYTHON_PREFIX:?run this under ./dev apptainer}:/opt/python:ro"

# What a job script puts before its program.
spools=$(printf '%s,' "$RNGCKPT_CLUSTER"/n?/spool)
inside="$bare --bind ${spools%,} $image"
inside_clean="$BATS_TEST_DIRNAME/with-variables $bare --bind ${spools%,} --cleanenv $image"
without_variables="$bare --cleanenv $image"

restarts() { scontrol show job "$id" | grep -oP 'Restarts=\K\d+'; }

unused_warning="rng-ckpt: warning: --rng-ckpt was given, but nothing used it"
