"""The one context of this process, from its first use to the process's end.

There is one because a name in the job's directory admits one live writer. It is opened again when the group of
ranks changes, as when a program starts torch.distributed, or runs one trainer after another.
"""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from . import _exchange, _library
from ._context import Context
from ._messages import Error

_ALONE = "alone"
_TASKS = "the tasks of the step"
_SECONDS_FOR_GLOO = 0.1


class _Process:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.context: Context | None = None
        self.members: Any = None
        self.groups: dict[Any, _exchange.Group] = {}
        self.noticed = False
        self.guarded = False


_process = _Process()
_inherited: list[_Process] = []  # a forked child must not tear down gloo groups whose threads it lacks


def _this() -> _Process:
    global _process
    if _process.pid != os.getpid():
        _inherited.append(_process)
        _process = _Process()
    return _process


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def _is_child() -> bool:
    """Whether multiprocessing started this process. It then shares its parent's PMIx rank, and must not use it."""
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _members(alone: bool) -> Any:
    if alone:
        return _ALONE
    if (group := _exchange.default_group()) is not None:
        return group if group.size() > 1 else _ALONE
    process = _this()
    if process.context and process.context.group:  # the program has ended torch's group; ours lives on
        return process.members
    if "TORCHELASTIC_RUN_ID" in os.environ and _number("WORLD_SIZE", 1) > 1:
        raise Error("under torchrun, call torch.distributed.init_process_group before rng-ckpt")
    return _ALONE if _is_child() else _TASKS


def _open(members: Any) -> Context:
    flags, group = _library.NO_SIGNALS, None
    if members is _ALONE:
        flags |= _library.SINGLE
    elif members is not _TASKS:
        process = _this()
        group = process.groups.get(members) or _exchange.Group()
        process.groups = {members: group}
        flags |= 0 if _is_child() else _library.TRY_PMIX
    return Context(group, flags, _guard_sudden_exits)


def context(alone: bool = False, needs_group: bool = False) -> Context:
    """The context of torch.distributed's ranks, else of the step's tasks; with `alone`, of this process only.

    With `needs_group`, a context of several ranks has a `group`.
    """
    process, members = _this(), _members(alone)
    current = process.context
    if current is None or current.closed or not (members is process.members or _serves(current, members, needs_group)):
        close()
        process.context, process.members = _open(members), members
        if process.noticed:
            process.context.request_stop()
    assert process.context is not None
    return process.context


def _serves(current: Context, members: Any, needs_group: bool) -> bool:
    """Whether a context has these ranks already. It is then kept, since it knows what was restored."""
    if members is _ALONE:
        return current.world_size == 1
    if members is _TASKS:
        return current.world_size == 1 == _number("SLURM_STEP_NUM_TASKS", 1)
    same = (current.rank, current.world_size) == (members.rank(), members.size())
    return same and current.connected and current.group is None and not needs_group


def close() -> None:
    """After a stop and a save, this has the job requeued."""
    process = _this()
    current, process.context = process.context, None
    if current:
        current.close()


@atexit.register
def _finish() -> None:
    """A thread of gloo aborts the process if it frees its last collective's tensors while the interpreter ends.

    A tracked model keeps those threads alive, and a stop on notice exits right after a barrier. So they get the GIL for
    a moment, and we let go of torch's group.
    """
    close()
    process = _this()
    if process.members not in (None, _ALONE) and "torch" in sys.modules:
        time.sleep(_SECONDS_FOR_GLOO)
    process.members, process.groups = None, {}


def _guard_sudden_exits() -> None:
    """Slurm kills the whole step if a process that is connected to PMIx ends without saying so."""
    process = _this()
    if process.guarded:
        return
    process.guarded = True

    def guard(function: Callable[..., Any], ends: Callable[..., bool]) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if os.getpid() == process.pid and ends(*args):
                close()
                _library.load().rngckpt_disconnect()
            return function(*args, **kwargs)

        return guarded

    def can_run(path: Any = None, *_: Any) -> bool:  # execvp tries each directory of PATH in turn
        return path is None or isinstance(path, int) or os.access(path, os.X_OK)

    for name, ends in (("_exit", lambda *_: True), ("execv", can_run), ("execve", can_run)):
        setattr(os, name, guard(getattr(os, name), ends))


class NoticeHandler:
    """Notes the warning signal for `should_stop`, then calls the handler that was there before."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: Any) -> None:
        process = _this()
        process.noticed = True
        if process.context and not process.context.closed:
            process.context.request_stop()
        if callable(self.previous):
            self.previous(number, frame)


def noticed() -> bool:
    """Whether this rank has had the warning signal."""
    return _this().noticed


def forget_notice() -> None:
    _this().noticed = False


def listen(number: int) -> None:
    previous = signal.getsignal(number)
    if not isinstance(previous, NoticeHandler):
        try:
            signal.signal(number, NoticeHandler(previous))
        except (ValueError, OSError) as error:
            raise Error(f"cannot listen for signal {number}: {error}") from None


@functools.cache
def warning_signals() -> list[int]:
    """Call it once a context is open: the library has then checked the variable."""
    names = (os.environ.get("RNGCKPT_SIGNAL") or "USR1").split(",")
    return [signal.Signals["SIG" + name.removeprefix("SIG")] for name in names if name]
