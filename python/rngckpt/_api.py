"""The calls for a program with a loop of its own.

All but `register` are collective: every rank makes them, in the same order, and all get the same verdict. The ranks
are those of torch.distributed if it has been started, and otherwise the tasks of the Slurm step.
"""

from __future__ import annotations

import operator
import os
from typing import Any, NamedTuple, Union

from . import _library, _process, _registry, _training
from ._messages import Error

Checkpoint = Union[str, bytes, "os.PathLike[str]", "os.PathLike[bytes]", None]


class Latest(NamedTuple):
    checkpoint: str | None
    step: int


def _path(checkpoint: Checkpoint) -> bytes | None:
    if checkpoint is None:
        return None
    if not isinstance(checkpoint, (str, bytes, os.PathLike)) or b"\0" in os.fsencode(checkpoint):
        raise Error(f"a checkpoint is a path or None, not {checkpoint!r:.80}")
    return os.fsencode(checkpoint)


def _step(step: Any) -> int:
    try:
        if not isinstance(step, bool) and 0 <= operator.index(step) <= 2**53:
            return operator.index(step)
    except TypeError:
        pass
    raise Error(f"a step is an integer from 0 to 2**53, not {step!r:.80}")


def register(name: str, generator: Any) -> None:
    """Save and restore `generator` under `name` from now on.

    It is a `random.Random`, a NumPy `Generator`, `RandomState` or `BitGenerator`, a `torch.Generator`, or any object
    with `state_dict` and `load_state_dict`. The global generators of random, NumPy and torch need no registering.
    """
    _registry.add(name, generator)


def save(checkpoint: Checkpoint, step: int) -> None:
    """Write every rank's states beside `checkpoint`, or with None into the job's directory. It draws no number.

    Put the checkpoint itself in place afterwards, by a rename.
    """
    context = _process.context()
    path, number = None, 0
    with context.failing_together():
        path, number = _path(checkpoint), _step(step)
        _training.program.put(context, _training.program.capture(context))
    context.save(path, number)


def latest() -> Latest | None:
    """The `(checkpoint, step)` of the job's last whole save, or None on a first run."""
    found = _process.context().latest()
    return Latest(found[0] or None, found[1]) if found else None


def restore(checkpoint: Checkpoint, step: int | None = None) -> int | None:
    """Set this rank's generators to their states at `step` of `checkpoint`, and return the step.

    Raises `Error` on every rank, with no generator changed, if any rank cannot. Warns and returns None if the
    checkpoint has no manifest, or in place of the error under RNGCKPT_ON_MISMATCH=warn.
    """
    context = _process.context()
    path, number = None, _library.ANY_STEP
    with context.failing_together():
        path, number = _path(checkpoint), _library.ANY_STEP if step is None else _step(step)
    try:
        entry = context.fetch(path, number)
        _training.program.restore(context, entry)
    except Error as error:
        context.tolerate(error)
        return None
    return entry.step


def should_stop() -> bool:
    """Call once in each turn of the loop. True on all ranks in the same turn, after any has had the warning signal.

    Then save and exit, and the job is requeued. RNGCKPT_SIGNAL lists the signals; the default is USR1.
    """
    context = _process.context()
    for number in _process.warning_signals():
        _process.listen(number)
    stop = context.should_stop()
    if stop:
        _training.note_stop()
    return stop
