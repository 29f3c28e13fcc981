"""The calls for a program with a loop of its own.

All but `register` are collective: every rank makes them, in the same order, and all get the same verdict. The ranks
are those of torch.distributed if it has been started, and otherwise the tasks of the Slurm step.
"""

from __future__ import annotations

import os
from typing import NamedTuple, Union

from ._base.errors import Error
from ._generators import registry
from ._native import process, signals
from ._session.stores import Beside, checked_step
from ._torch.tracking import program

Checkpoint = Union[str, bytes, "os.PathLike[str]", "os.PathLike[bytes]", None]


class Latest(NamedTuple):
    checkpoint: str | None
    step: int


def register(name: str, generator: object) -> None:
    """Save and restore `generator` under `name` from now on.

    It is a `random.Random`, a NumPy `Generator`, `RandomState` or `BitGenerator`, a `torch.Generator`, or any object
    with `state_dict` and `load_state_dict`. The global generators of random, NumPy and torch need no registering.
    """
    registry.add(name, generator)


def save(checkpoint: Checkpoint, step: int) -> None:
    """Write every rank's states beside `checkpoint`, or with None into the job's directory. It draws no number.

    Put the checkpoint itself in place afterwards, by a rename.
    """
    process.claim()
    was_off = program.guard.off
    try:
        program.save(Beside(checkpoint), step)
    except Error:
        if was_off or not program.guard.off:
            raise
        program.save(Beside(checkpoint), step)  # the generators alone, since the program counts on a manifest


def latest() -> Latest | None:
    """The `(checkpoint, step)` of the job's last complete save, or None on a first run."""
    process.claim()
    found = program.latest()
    return Latest(found[0] or None, found[1]) if found else None


def restore(checkpoint: Checkpoint, step: int | None = None) -> int | None:
    """Set this rank's generators to their states at `step` of `checkpoint`, and return the step.

    Raises `Error` on every rank, with no generator changed, if any rank cannot. Warns and returns None if the
    checkpoint has no manifest, or in place of the error under RNGCKPT_ON_MISMATCH=warn.
    """
    process.claim()
    return program.restore(Beside(checkpoint), step)


def fingerprint(step: int, name: str, data: object) -> None:
    """Name some data of this step, for the check of a resume: bytes, numbers, arrays, tensors or containers of those.

    It is read only in the few steps after a save or a resume. A loop that is tracked needs no such call.
    """
    if not isinstance(name, str) or not name:
        raise Error(f"a fingerprint's name is a text, not {name!r:.80}")
    process.claim()
    program.fingerprint_value(checked_step(step), name, data)


def should_stop() -> bool:
    """Call once in each turn of the loop. True on all ranks in the same turn, after any has had the stop signal.

    Then save and exit, and the job is requeued. RNGCKPT_SIGNAL lists the signals; the default is USR1.
    """
    process.claim()
    for number in signals.stop_signals():
        signals.listen(number)
    return program.should_stop()
