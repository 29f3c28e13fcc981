"""Signals that warn of a job's end. Our handlers only take note; the ranks act together, between two steps."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from multiprocessing import forkserver, popen_fork, resource_tracker, spawn
from types import FrameType
from typing import Optional, Union

from .._base.errors import Error
from .._base.guard import theirs
from .._base.patches import Function, wrap_class
from . import library, process

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGURG, signal.SIGXCPU, signal.SIGTERM)
_SECONDS_TO_INSIST = 10

Handler = Union[Callable[[int, Optional[FrameType]], object], int, None]


class _State:
    warned_in = 0  # a process id
    blocked: frozenset[int] = frozenset()  # starting multiprocessing's resource tracker undoes the mask itself


@functools.cache
def stop_signals() -> list[int]:
    mask, failure = ctypes.c_uint64(), library.Failure()
    if library.load().rngckpt_stop_signals(mask, failure):
        raise failure.error()
    return [number for number in range(1, 65) if mask.value >> (number - 1) & 1]


class StopHandler:
    """Notes the signal for `should_stop`, then calls the handler that was there before."""

    def __init__(self, previous: Handler, tell: Callable[[int], None] | None = None) -> None:
        self.previous, self._tell = previous, tell

    def __call__(self, number: int, frame: FrameType | None) -> None:
        note_warning()
        this = process.this()
        this.signalled = True
        if this.context:
            this.context.request_stop()
        if self._tell:
            self._tell(number)
        if callable(self.previous):
            self.previous(number, frame)


def is_free(number: int, or_ignored: bool) -> bool:
    """Whether the program has no handler of its own for the signal."""
    handler = signal.getsignal(number)
    return handler == signal.SIG_DFL or (or_ignored and handler == signal.SIG_IGN) or isinstance(handler, StopHandler)


def listen(number: int, tell: Callable[[int], None] | None = None) -> None:
    previous = signal.getsignal(number)
    if not isinstance(previous, StopHandler):
        try:
            signal.signal(number, StopHandler(previous, tell))
        except (ValueError, OSError) as error:
            raise Error(f"cannot listen for signal {number}: {error}") from None


class Postponed:
    """Stands in for a handler of the program's own, which `Postponer.deliver` calls between two steps."""

    def __init__(self, postponer: Postponer, handler: Handler) -> None:
        self.handler, self._postponer = handler, postponer
        self.since: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        note_warning()
        self.since = self.since or time.monotonic()
        if self._postponer.delivering or time.monotonic() - self.since > _SECONDS_TO_INSIST:
            self.run(number, frame)
        else:
            self._postponer.noted |= 1 << number

    def run(self, number: int, frame: FrameType | None) -> None:
        self.since = None
        if callable(self.handler):
            self.handler(number, frame)


class Postponer:
    """`noted` has bit N for a signal N that has come. One that comes again after a while is no longer postponed."""

    def __init__(self) -> None:
        self.noted = 0
        self.delivering = False
        self.stand_ins: dict[int, Postponed] = {}
        self._replaced: dict[int, Handler] = {}

    def take_over(self, number: int, handler: Handler) -> None:
        """A StopHandler only takes note, so it need not wait."""
        if not isinstance(handler, (StopHandler, Postponed)):
            handler = self.stand_ins[number] = Postponed(self, handler)
        self._replaced[number] = signal.signal(number, handler)

    def take(self) -> int:
        noted = self.noted
        self.noted ^= noted
        return noted

    def deliver(self, events: int) -> None:
        """SIGTERM comes last, since a job gets it together with the signal on which a launcher requeues."""
        self.delivering = True
        try:
            for number in sorted(self.stand_ins, key=lambda each: each == signal.SIGTERM):
                if events >> number & 1:
                    theirs(self.stand_ins[number].run, number, inspect.currentframe())
        finally:
            self.delivering = False

    def close(self, resend: bool) -> None:
        stand_ins, self.stand_ins, self.delivering = self.stand_ins, {}, True
        for number, stand_in in stand_ins.items():
            missed = resend and stand_in.since
            if signal.getsignal(number) is stand_in:
                signal.signal(number, self._replaced[number])
                if missed:
                    theirs(signal.raise_signal, number)


def note_warning() -> None:
    """The ranks have agreed to stop, or a signal says that the job will end."""
    _State.warned_in = os.getpid()


def is_warned() -> bool:
    return _State.warned_in == os.getpid()


# ---- A loader's workers, which a save needs after Slurm or a launcher has signalled the whole task.


def worker_shield() -> int | None:
    """If a save is to follow SIGTERM: the argument of `shield` for a worker that starts now."""
    if not (signal.SIGTERM in stop_signals() or process.this().postpones):
        return None
    wrap_class(popen_fork.Popen, "terminate", _terminate)  # multiprocessing calls this one as Python exits
    return os.getpid()


def shield(owner: int) -> None:
    """In a worker. From now on only `_terminate` ends it by SIGTERM."""
    library.load().rngckpt_shield(owner)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _terminate(original: Function, child: popen_fork.Popen) -> None:
    """The owner may also signal its whole group. Only sigqueue marks a signal as meant for the worker."""
    if child.returncode is not None or ctypes.CDLL(None).sigqueue(child.pid, signal.SIGTERM, None):
        original(child)


class _Mask:
    """The process that unpickles it blocks the signals that are blocked here."""

    def __reduce__(self) -> tuple[object, ...]:
        numbers = {*signal.pthread_sigmask(signal.SIG_BLOCK, ()), *_State.blocked}
        return signal.pthread_sigmask, (signal.SIG_SETMASK, numbers)


def _preparation(original: Function, *args: object) -> dict[str, object]:
    return {"rng_ckpt_mask": _Mask(), **original(*args)}


def _start_server(original: Function, *args: object) -> None:
    resource_tracker.ensure_running()  # which unblocks SIGTERM
    with _blocked({*WARNINGS, *stop_signals()}):
        original(*args)


def shield_forkserver() -> None:
    """Its children end with it, so it blocks every warning. They get the mask of the process that asks for them."""
    wrap_class(spawn, "get_preparation_data", _preparation)
    wrap_class(forkserver, "ensure_running", _start_server)
    wrap_class(forkserver.ForkServer, "ensure_running", _start_server)


@contextlib.contextmanager
def shielded(calls_shield: bool = False) -> Iterator[None]:
    """Workers started in the block never get the signals that we act on. This process gets them afterwards.

    torch ends a worker by SIGTERM, so that is held back only from a worker that `calls_shield`, until it has.
    """
    handled = (each for each in WARNINGS if process.this().postpones and callable(signal.getsignal(each)))
    numbers = {*stop_signals(), *handled} - {signal.SIGTERM}
    calls_shield = calls_shield and worker_shield() is not None
    shield_forkserver()
    with _blocked(numbers | {signal.SIGTERM} if calls_shield else numbers):
        yield


@contextlib.contextmanager
def _blocked(numbers: Collection[int]) -> Iterator[None]:
    before, outer = signal.pthread_sigmask(signal.SIG_BLOCK, numbers), _State.blocked
    _State.blocked = frozenset({*outer, *numbers})
    try:
        yield
    finally:
        _State.blocked = outer
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
