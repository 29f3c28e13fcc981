"""Which hooks had yet to run when a checkpoint was written.

ModelCheckpoint writes from the middle of a round of hooks: before the module's `on_train_batch_end`, for one. A
resume makes the same round, with those that had run already muted.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import inspect
from collections.abc import Collection, Iterator
from typing import Any

from ._private import Loops, Patches

TRAIN_START = "on_train_start"
EPOCH_START = "on_train_epoch_start"
BATCH_START = "on_train_batch_start"
BATCH_END = "on_train_batch_end"
VALIDATION_EPOCH_END = "on_validation_epoch_end"
VALIDATION_END = "on_validation_end"
EPOCH_END = "on_train_epoch_end"
# Places that are no hook.
BEFORE_VALIDATION = "before validation"
AFTER_BATCH = "after the batch"
BETWEEN_EPOCHS = "between epochs"

HOOKS = (TRAIN_START, EPOCH_START, BATCH_START, BATCH_END, VALIDATION_EPOCH_END, VALIDATION_END, EPOCH_END)
VALIDATING = (VALIDATION_EPOCH_END, VALIDATION_END)
MODULE = "module"


def callbacks(trainer: Any) -> dict[str, Any]:
    """The callbacks under names that a later run gives them too."""
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in trainer.callbacks:
        key = str(callback.state_key)
        named[f"{key}#{seen[key]}"] = callback
        seen[key] += 1
    return named


def listeners(loops: Loops, hook: str) -> dict[str, Any]:
    """The callbacks and the module, in the order in which `hook` reaches them."""
    named = callbacks(loops.trainer)
    monitoring = (loops.package.callbacks.EarlyStopping, loops.package.callbacks.Checkpoint)
    late = {key: each for key, each in named.items() if hook == EPOCH_END and isinstance(each, monitoring)}
    early = {key: each for key, each in named.items() if key not in late}
    return {**early, MODULE: loops.trainer.lightning_module, **late}


def after(loops: Loops, hook: str, saver: Any) -> list[str]:
    keys = list(named := listeners(loops, hook))
    return next((keys[index + 1 :] for index, key in enumerate(keys) if named[key] is saver), [])


def users_own(loops: Loops, hook: str, among: Collection[str] | None = None) -> list[Any]:
    """The implementations of `hook` that come neither with Lightning nor from us."""
    methods = [getattr(each, hook) for key, each in listeners(loops, hook).items() if among is None or key in among]
    ours = ("lightning", "pytorch_lightning", "rngckpt")
    return [m for m in methods if callable(m) and str(getattr(m, "__module__", "")).partition(".")[0] not in ours]


def reads_argument(method: Any, from_end: int) -> bool:
    """Whether a batch hook uses an argument: 2 from the end is the batch, and 3 the step's outputs."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None:
        return True
    names = [name for name in code.co_varnames[: code.co_argcount] if name not in ("unused", "dataloader_idx")]
    if code.co_flags & inspect.CO_VARARGS:
        wanted = {code.co_varnames[code.co_argcount + code.co_kwonlyargcount], *({"outputs", "batch"} & set(names))}
    else:
        wanted = set(names[-from_end:][:1])
    for instruction in dis.get_instructions(code):
        if "LOAD" in instruction.opname and instruction.opcode not in (*dis.hasconst, *dis.hasname):
            used = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            if wanted.intersection(used):
                return True
    return False


@contextlib.contextmanager
def only(loops: Loops, hook: str, pending: Collection[str]) -> Iterator[None]:
    """Mute `hook` on all but the pending listeners. Lightning passes over a hook that is not callable."""
    with contextlib.closing(Patches()) as patches:
        for key, listener in listeners(loops, hook).items():
            if key not in pending:
                patches.set(listener, hook, None)
            if hook in VALIDATING and isinstance(listener, loops.package.callbacks.ProgressBar):
                for name in VALIDATING:  # it has no bar to close
                    patches.set(listener, name, None)
        yield
