"""The one context of this process, from its first use to the process's end.

There is one because a name in the job's directory admits one live writer. It is opened again when the group of
ranks changes, as when a program starts torch.distributed, or runs one trainer after another.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .._base.errors import describe
from . import library
from .context import Context
from .exchange import Group

ALONE = "alone"
TASKS = "the tasks of the step"
_SECONDS_FOR_GLOO = 0.1


class _Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.RLock()  # held while a thread uses the context
        self.context: Context | None = None
        self.members: object = None
        self.signalled = False
        self.postpones = False  # the handlers of signals, until it has saved
        self.guarded = False
        self.claimed = False  # by a framework or by the program's own calls, so that no plain loop is followed
        self.loop: Any = None  # the plain loop that is followed unasked
        self.failure: str | None = None  # how it is ending, for the job's journal


_process = _Process()
_inherited: list[_Process] = []  # a forked child must not tear down gloo groups whose threads it lacks


on_claim: list[Callable[[], None]] = []  # called once, as a framework takes over


def _begin_anew() -> None:
    global _process
    _inherited.append(_process)
    _process = _Process()


os.register_at_fork(after_in_child=_begin_anew)


def this() -> _Process:
    return _process


def claim() -> None:
    """The outermost framework owns the run."""
    process = this()
    loop, process.loop, process.claimed = process.loop, None, True
    if loop:
        loop.close()
    while on_claim:
        on_claim.pop()()


def is_child() -> bool:
    """Whether multiprocessing started this process. It then shares its parent's PMIx rank, and must not use it."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def reopen(members: object, group: Group | None = None) -> Context:
    """`members` is ALONE, TASKS, or whatever stands for the ranks that `group` reaches."""
    close()
    flags = library.NO_SIGNALS | (library.SINGLE if members is ALONE else 0)
    if group:
        flags |= library.TRY_DIRECT | (0 if is_child() else library.TRY_PMIX)
    process, context = this(), Context(group, flags, _guard_sudden_exits)
    process.context, process.members = context, members
    if process.signalled:
        context.request_stop()
    return context


def close() -> None:
    """After a stop and a save, this has the job requeued."""
    process = this()
    with process.lock:
        current, process.context = process.context, None
        if current:
            current.close()


@atexit.register
def _finish() -> None:
    """A thread of gloo aborts the process if it frees its last collective's tensors while the interpreter ends.

    A tracked model keeps those threads alive, and a stop exits right after a barrier. So they get the GIL for a moment,
    and we let go of torch's group.
    """
    process = this()
    error = getattr(sys, "last_value", None)
    if process.context and (failure := process.failure or (error and describe(error))):
        process.context.fail(str(failure))
    close()
    if process.members not in (None, ALONE) and "torch" in sys.modules:
        time.sleep(_SECONDS_FOR_GLOO)
    process.members = None


def _guard_sudden_exits() -> None:
    """Slurm kills the whole step if a process that is connected to PMIx ends without saying so."""
    process = this()
    if process.guarded:
        return
    process.guarded = True

    def guard(function: Callable[..., object], ends: Callable[..., bool]) -> Callable[..., object]:
        @functools.wraps(function)
        def guarded(*args: object, **kwargs: object) -> object:
            if os.getpid() == process.pid and ends(*args):
                close()
                library.load().rngckpt_disconnect()
            return function(*args, **kwargs)

        return guarded

    def can_run(path: str | int | None = None, *_: object) -> bool:  # execvp tries each directory of PATH in turn
        return path is None or isinstance(path, int) or os.access(path, os.X_OK)

    for name, ends in (("_exit", lambda *_: True), ("execv", can_run), ("execve", can_run)):
        setattr(os, name, guard(getattr(os, name), ends))
