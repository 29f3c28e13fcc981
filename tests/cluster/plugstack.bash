# shellcheck shell=bash
# For tests that change the cluster's plugstack.conf. Slurm's commands and slurmstepd read it each time they start.
# Each test writes the whole file, and the original comes back after the last.

plugstack=$RNGCKPT_CLUSTER/plugstack.conf
plugin=$RNGCKPT_CLUSTER/prefix/lib/slurm/rng_ckpt.so

setup_file() { cp "$plugstack" "$plugstack.original"; }
teardown_file() { mv "$plugstack.original" "$plugstack"; }

# plugin_line [ARGUMENT...]: the original line with more arguments. Of two with one key, the later counts.
plugin_line() { echo "$(<"$plugstack.original")" "$@"; }
configure_plugin() { plugin_line "$@" >"$plugstack"; }

# use_plugin PATH: the original line with another file.
use_plugin() { plugin_line | sed "s|$plugin|$1|" >"$plugstack"; }
