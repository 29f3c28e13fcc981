"""Stands for the snapshots in the tests of a run's files, so that their scripts need no torch.

`steps` takes a snapshot before every third step. KILL_AT_STEP kills the process as that step begins, and KILL_AT_EVENT
at that audited event of a file, which may be one of rng-ckpt's own.
"""

import importlib
import itertools
import json
import os
import sys

import rngckpt_start

RANK = os.environ.get("RANK", "0")
SNAPSHOT = os.path.join(os.environ.get("RNGCKPT_DIR", ""), f"snapshot-{RANK}")
files = rngckpt_start.load("rngckpt._script.files") if rngckpt_start.is_wanted() else None
_events = itertools.count(1)


def _die_at_event(event, _arguments):
    if (event == "open" or event.startswith("os.")) and str(next(_events)) == os.environ["KILL_AT_EVENT"]:
        os._exit(9)


def begin():
    """As `import torch` would."""
    if "KILL_AT_EVENT" in os.environ:
        importlib.import_module("hashlib")
        sys.addaudithook(_die_at_event)
    if files:
        files.begin(os.path.join(os.environ["RNGCKPT_DIR"], "files"), os.path.exists(SNAPSHOT))


def steps(count, state=None, barrier=lambda: None):
    """`state` is a dict of plain values, and is saved."""
    first, state = 0, {} if state is None else state
    barrier()
    if files and os.path.exists(SNAPSHOT):
        with open(SNAPSHOT) as file:
            first, saved, mark = json.load(file)
        files.resume(mark)
        state.update(saved)
    elif files:
        files.training_begins()
    for step in range(first, count):
        barrier()
        if files and step > first and step % 3 == 0:
            mark = files.mark()
            with open(SNAPSHOT + ".new", "w") as file:
                json.dump([step, state, mark], file)
            os.replace(SNAPSHOT + ".new", SNAPSHOT)
            files.settled(mark)
        barrier()
        if str(step) == os.environ.get("KILL_AT_STEP"):
            os._exit(9)
        yield step
