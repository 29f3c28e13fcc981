"""What a plain loop does on a signal that warns of its end: a snapshot, two more steps, and then what the signal asks.

The steps give the resume something to repeat. No signal waits for long, since the loop may never make another step.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from .._base.errors import Error
from .._native import process, signals
from .._runs import launch
from .._script import home
from .._session import background
from .._session.session import Session
from .._torch import children

_STEPS_BEYOND = 2
_SECONDS_BEYOND = 15.0
_SECONDS_FOR_A_STEP = 10.0  # or as long as three of them have taken
_SECONDS_TO_HEED = 600.0  # a handler may have set a flag, with which a snapshot would stop at once for ever


class _Postponer(signals.Postponer):
    def __init__(self, on_signal: Callable[[], None]) -> None:
        self._on_signal, self._noted = on_signal, 0
        super().__init__()

    @property
    def noted(self) -> int:
        return self._noted

    @noted.setter
    def noted(self, numbers: int) -> None:
        is_first, self._noted = bool(numbers and not self._noted), numbers
        if is_first:
            self._on_signal()


class Ending:
    def __init__(self, session: Session) -> None:
        self.is_under_way = False  # the loop is past the snapshot
        self._session = session
        self._postponer = _Postponer(self._on_signal)
        self._pid, self._heeds, self._stops = os.getpid(), False, False
        self._events = self._steps = self._watches = self._stop_signal = 0
        self._deadline = self._told_at = -_SECONDS_TO_HEED
        self._asked_at, self._longest_step = time.monotonic(), 0.0

    def watch(self) -> None:
        """Call it again when the script may have installed a handler."""
        for number in signals.stop_signals() if "SLURM_JOB_ID" in os.environ else ():
            if signals.is_free(number, or_ignored=True):
                signals.listen(number, self._on_stop)
                self._heeds = True
        for number in signals.WARNINGS:
            handler = signal.getsignal(number)
            if number == signal.SIGTERM and handler == signal.SIG_DFL:
                self._postponer.take_over(number, lambda *_: self._leave(128 + signal.SIGTERM))
            elif callable(handler) and not isinstance(handler, (signals.StopHandler, signals.Postponed)):
                self._postponer.take_over(number, handler)

    def close(self) -> None:
        self._postponer.close(resend=True)
        for number in signals.stop_signals() if self._heeds else ():
            if isinstance(handler := signal.getsignal(number), signals.StopHandler):
                signal.signal(number, handler.previous)
        self._heeds = False

    def is_wanted(self) -> bool:
        """Call it once in each step."""
        self._asked_at, self._longest_step = (
            (now := time.monotonic()),
            max(self._longest_step / 2, now - self._asked_at),
        )
        return bool(self._postponer.noted) or (self._heeds and self._session.ranks.context().wants_stop())

    def has_told_script(self) -> bool:
        return time.monotonic() - self._told_at < _SECONDS_TO_HEED and not self._postponer.noted

    # ---- The limit on waiting.

    def _on_signal(self) -> None:
        if os.getpid() != self._pid:  # a child that the script has forked
            self._deliver(self._postponer.take())
        elif not self.is_under_way:
            self._limit(max(_SECONDS_FOR_A_STEP, 3 * self._longest_step))

    def _on_stop(self, number: int) -> None:
        if os.getpid() == self._pid and self._heeds and not (self.is_under_way or self._stop_signal):
            self._stop_signal = number
            self._on_signal()

    def _limit(self, seconds: float) -> None:
        self._watches += 1
        _thread.start_new_thread(self._insist, (seconds, self._watches))  # threading's locks may be held right now

    def _insist(self, seconds: float, watch: int) -> None:
        """The main thread may be waiting for a rank that is gone."""
        time.sleep(seconds)
        events = self._events | self._postponer.noted
        stand_in = self._postponer.stand_ins.get(signal.SIGTERM)
        if watch != self._watches:
            return
        if self._stop_signal and self._heeds and not self._stops:
            ctypes.CDLL(None).signal(
                self._stop_signal, None
            )  # its default action ends the task, and the job is requeued
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {self._stop_signal})
            signal.raise_signal(self._stop_signal)
        if self._stops or (
            events >> signal.SIGTERM & 1 and stand_in and getattr(stand_in.handler, "__module__", "") == __name__
        ):
            self._leave(0 if self._stops else 128 + signal.SIGTERM)
        self.is_under_way, self._events, self._postponer.noted = False, 0, 0
        self._told_at = time.monotonic()
        home.note_signal()
        for number in (each for each in self._postponer.stand_ins if events >> each & 1):
            self._postponer.stand_ins[number].since = -_SECONDS_TO_HEED
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    # ---- Ending.

    @contextlib.contextmanager
    def saving(self) -> Iterator[bool]:
        """Collective. It gives whether any rank has had a signal."""
        self._watches += 1
        self.watch()
        self._events = self._postponer.take()
        with contextlib.suppress(Error):
            self._events = self._session.poll(self._events, self._heeds, now=True)
        yield bool(self._events or self._session.stopping)
        if self._postponer.noted and not self.is_under_way:
            self._on_signal()

    def begin(self, goes_on: bool, step_seconds: float, is_saved: bool) -> None:
        """Collective."""
        signals.note_warning()
        self.is_under_way, self._steps, self._stops = True, 0, self._session.stopping and is_saved
        if self._session.stopping and not is_saved:
            self._heeds = False
            self._session.warn("training goes on despite the stop signal", "no snapshot could be stored")
        self._deadline = time.monotonic() + _SECONDS_BEYOND
        if self._session.all(goes_on and (step_seconds < _SECONDS_BEYOND / 2 or step_seconds == float("inf"))):
            self._limit(_SECONDS_BEYOND)
        else:
            self._end()

    def stepped(self, is_new: bool) -> None:
        self._steps += is_new
        if self._steps >= _STEPS_BEYOND:
            self._end()

    def _end(self) -> None:
        self._watches += 1
        events, self._events, self.is_under_way = self._events | self._postponer.take(), 0, False
        if self._stops:
            self._leave(0)
        self._deliver(events)

    def _deliver(self, events: int) -> None:
        self._told_at = time.monotonic()
        home.note_signal()
        self._postponer.deliver(events)

    def _leave(self, status: int) -> NoReturn:
        """As the signal would have: no `finally` of the script's runs, which might take the work for done."""
        if os.getpid() == self._pid:
            with contextlib.suppress(Exception):
                background.wait()
                launch.set_working(True)
                if status and (context := process.this().context):
                    context.fail("SIGTERM")
                process.close()
                children.report(status)
                for child in multiprocessing.active_children():
                    child.kill() if child.daemon else None
                for stream in (sys.stdout, sys.stderr):
                    stream.flush()
        os._exit(status)
