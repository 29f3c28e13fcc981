"""A parent that waits for the ranks that torch.multiprocessing has started, as under Lightning's ddp_spawn.

It passes the stop signal and SIGTERM on. If the ranks save and exit, it waits for all of them and ends as they did, so
that the rest of the script does not run. Otherwise the signal has only been put off until they have ended.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING

from .._base.guard import Guard
from .._base.patches import Function, Patches, attached, wrap_class
from .._native import signals
from .._native.run import policy

if TYPE_CHECKING:
    from torch.multiprocessing.spawn import ProcessContext

_SECONDS_FOR_THE_REST = 60.0  # once one rank has ended, and so all have saved


_parents: list[Connection] = []


def report(status: int) -> None:
    """In a rank that ends on a signal: have the parent end in the same way."""
    for parent in _parents:
        with contextlib.suppress(OSError):
            parent.send(status)


def _run_rank(function: Function, parent: Connection, *args: object) -> None:
    _parents[:] = [parent]
    try:
        function(*args)
    except SystemExit as ending:
        if signals.is_warned():
            report(ending.code if isinstance(ending.code, int) else int(ending.code is not None))
        raise


class _Parent:
    def __init__(self, context: ProcessContext, statuses: Connection, ranks_end: Connection) -> None:
        self._context, self._statuses = context, statuses
        self._ranks_end = ranks_end  # while it is open, the pipe is readable only if it holds a status
        self._noted: set[int] = set()
        self._patches = Patches(Guard())
        self._patches.wrap(context, "join", self._join)

    def _pass_on(self, number: int, _frame: object) -> None:
        self._noted.add(number)
        for rank in self._context.processes:
            if rank.is_alive():
                os.kill(rank.pid, number)

    @contextlib.contextmanager
    def _passing_on(self) -> Iterator[None]:
        """A handler of the script's own is left alone."""
        numbers = {signal.SIGTERM, *signals.stop_signals()}
        with contextlib.ExitStack() as undo:
            for number in numbers if threading.current_thread() is threading.main_thread() else ():
                if signals.is_free(number, or_ignored=True):
                    undo.callback(signal.signal, number, signal.signal(number, self._pass_on))
            yield

    def _join(self, original: Function, timeout: float | None = None, *args: object, **kwargs: object) -> object:
        """torch would end the other ranks as soon as one exits with a status."""
        with self._passing_on():
            if self._context.sentinels:
                wait(list(self._context.sentinels), timeout)
            if self._statuses.poll():
                deadline = time.monotonic() + _SECONDS_FOR_THE_REST
                for rank in self._context.processes:
                    rank.join(max(deadline - time.monotonic(), 0))
                    rank.kill()
                raise SystemExit(self._statuses.recv())
        is_over = True
        try:
            is_over = original(0, *args, **kwargs)
        finally:
            if is_over:
                self._finish()
        return is_over

    def _finish(self) -> None:
        self._patches.close()
        self._statuses.close()
        self._ranks_end.close()
        for number in self._noted:
            signal.raise_signal(number)


def _start(
    original: Function,
    fn: Function,
    args: object = (),
    nprocs: int = 1,
    join: bool = True,
    *rest: object,
    **more: object,
) -> ProcessContext | None:
    if not policy().asked:
        return original(fn, args, nprocs, join, *rest, **more)
    statuses, ranks_end = multiprocessing.Pipe(duplex=False)
    context: ProcessContext = original(functools.partial(_run_rank, fn, ranks_end), args, nprocs, False, *rest, **more)
    attached(context, lambda: _Parent(context, statuses, ranks_end))
    while join and not context.join():
        pass
    return None if join else context


def install() -> None:
    if policy().asked:
        signals.shield_forkserver()
    for name in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        wrap_class(importlib.import_module(name), "start_processes", _start)
