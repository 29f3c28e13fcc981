"""The stop signal. Its handler only takes note; the ranks act on it together, between two steps."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import signal
from collections.abc import Iterator
from typing import Any

from .._base.errors import Error
from . import library, process


@functools.cache
def stop_signals() -> list[int]:
    mask, failure = ctypes.c_uint64(), library.Failure()
    if library.load().rngckpt_stop_signals(mask, failure):
        raise failure.error()
    return [number for number in range(1, 65) if mask.value >> (number - 1) & 1]


class StopHandler:
    """Notes the signal for `should_stop`, then calls the handler that was there before."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: Any) -> None:
        this = process.this()
        this.signalled = True
        if this.context:
            this.context.request_stop()
        if callable(self.previous):
            self.previous(number, frame)


def listen(number: int) -> None:
    previous = signal.getsignal(number)
    if not isinstance(previous, StopHandler):
        try:
            signal.signal(number, StopHandler(previous))
        except (ValueError, OSError) as error:
            raise Error(f"cannot listen for signal {number}: {error}") from None


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Workers started in the block never get the stop signal, which Slurm may send to every process of a task.

    It would kill a worker that is spawned, or forked before the handler is there. This process gets it afterwards.
    """
    numbers = set(stop_signals()) - {signal.SIGTERM}  # torch ends workers by that one
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
