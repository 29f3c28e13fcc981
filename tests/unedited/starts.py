"""Starts a script on forked ranks, as Slurm would a job."""

import atexit
import contextlib
import dataclasses
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

import ranks
import scripts


class Start(NamedTuple):
    endings: list  # each rank's result, or None if it was killed, or its exit status
    said: list  # rng-ckpt's lines


def _show(message, _category, _filename, _lineno, file=None, line=None):
    """pytest would keep the warning to itself."""
    print(message, file=file or sys.stderr)


def _rank(rank, function, options):
    atexit._clear()
    sys.argv = ["train.py"]
    warnings.showwarning = _show
    with open(f"log-{rank}", "w") as log, contextlib.redirect_stderr(log), contextlib.redirect_stdout(log):
        try:
            ending = function(options)
        except scripts.Killed:
            return None
        except SystemExit as error:
            ending = error.code
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        atexit._run_exitfuncs()
        sys.modules["rngckpt._native.process"].close()
        return ending


def start(function, options, size=1, flag=True, directory=".", restart=0, job=7, **variables):
    """Each job has an RNGCKPT_DIR of its own, as under the plugin."""
    folder = Path(directory, "job" if job == 7 else f"job-{job}").absolute()
    environment = {"RNGCKPT_DIR": str(folder), "RNGCKPT_DISABLE": str(int(not flag))}
    environment |= {"SLURM_JOB_ID": str(job), "SLURM_RESTART_COUNT": str(restart), "MASTER_ADDR": "127.0.0.1"}
    environment |= {"RNGCKPT_STOP_INTERVAL": "0.000001", **variables}
    os.makedirs(directory, exist_ok=True)
    with ranks.inside(directory):
        fate = Path(f"dies-at-{getattr(options, 'dies', None)}")
        options = dataclasses.replace(options, dies=None) if isinstance(options, scripts.Options) else options
        fate.mkdir()
        endings = ranks.run(size, _rank, function, options, environment=environment)
        fate.rmdir()
        lines = [line for rank in range(size) for line in Path(f"log-{rank}").read_text().splitlines()]
    return Start(endings, [line.partition("rng-ckpt: ")[2] for line in lines if "rng-ckpt: " in line])


def killed_and_resumed(function, options, size=1, flag=True, directory="job", **variables):
    """By a requeue."""
    assert start(function, options, size, flag, directory, **variables) == Start([None] * size, [])
    return start(function, dataclasses.replace(options, dies=None), size, flag, directory, restart=1, **variables)


def killed_and_submitted_again(function, options, size=1, flag=True, directory="job"):
    """The new job has only the script's own checkpoint to go on from."""
    assert start(function, options, size, flag, directory) == Start([None] * size, [])
    return start(function, dataclasses.replace(options, dies=None), size, flag, directory, job=8)


def whole(function, options, size=1, flag=False):
    return start(function, dataclasses.replace(options, dies=None), size, flag, f"whole-{flag}")


def verdict(resumed):
    (line,) = [each for each in resumed.said if each.startswith("resumed from")]
    return line


def assert_exact(function, options, size=1, word="verified", control=None, again=killed_and_submitted_again):
    """Also that nothing but the verdict is said, and that `control`, or else the script, diverges without rng-ckpt."""
    expected, resumed = whole(function, options, size), again(function, options, size)
    assert f": {word} (" in verdict(resumed) and "Note" not in verdict(resumed), resumed.said
    assert [each for each in resumed.said if not each.startswith(("resumed from", "resuming from"))] == []
    assert resumed.endings == expected.endings
    if control is not False:
        assert again(control or function, options, size, False, "control").endings != expected.endings
    return resumed
