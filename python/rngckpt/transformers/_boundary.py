"""What the ranks do together between two steps: stop on the stop signal, run a postponed handler, or save.

After the checkpoint of a stop, the loop goes on for two steps in silence, so that the resume has steps to compare.
"""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from transformers import DefaultFlowCallback

from .._base.errors import Error, warn
from .._base.patches import Patches, assign_item
from .._native import process, signals
from .._runs.own import Requeued
from .._session.session import Session
from .._torch import unseen
from ._checkpoints import Checkpoints

_DUE = 1  # the event that a periodic checkpoint is due; bit N stands for signal N


class Boundary:
    """`code` returns the objects whose methods a step runs."""

    def __init__(
        self, trainer: Any, session: Session, checkpoints: Checkpoints, code: Callable[[], list[Any]], patches: Patches
    ) -> None:
        self._trainer, self._session, self._checkpoints, self._code = trainer, session, checkpoints, code
        self._patches, self._run = patches, checkpoints.run
        self._is_active = checkpoints.policy.asked
        self._heeds = self._signalled = False
        self._steps_beyond: int | None = None  # that are still to be made
        self._step_began = time.monotonic()
        self._postponer = signals.Postponer()
        patches.callback(self._postponer.close, resend=True)
        self._on_main = self._is_active and threading.current_thread() is threading.main_thread()
        process.this().postpones |= self._on_main and checkpoints.policy.resumes
        for number in signals.stop_signals() if self._on_main and "SLURM_JOB_ID" in os.environ else ():
            handler = signal.getsignal(number)
            if handler in (signal.SIG_DFL, signal.SIG_IGN) or isinstance(handler, signals.StopHandler):
                signals.listen(number)
                self._heeds = True

    def start(self) -> None:
        """The callbacks have installed their handlers. SIGTERM is taken over only if a checkpoint comes of it."""
        self._run.started()
        for number in signals.WARNINGS if self._on_main and self._run.path else ():
            handler = signal.getsignal(number)
            is_ours = isinstance(handler, (signals.StopHandler, signals.Postponed))
            if not is_ours and (callable(handler) or (number == signal.SIGTERM and handler == signal.SIG_DFL)):
                self._postponer.take_over(number, handler)

    def _poll(self, now: bool = False) -> int:
        """The events that all ranks now know of."""
        try:
            return self._session.poll(self._postponer.take() | _DUE * self._run.is_due(), self._heeds, now)
        except Error as error:
            self._is_active = False
            warn(f"the ranks cannot agree on when to stop, so none will save on a signal: {error}")
            self._postponer.close(resend=True)
            return 0

    def after_step(self, may_go_beyond: bool) -> None:
        if not self._is_active:
            return
        self._step_began, seconds = (now := time.monotonic()), now - self._step_began
        events = self._poll()
        if self._session.stopping:
            self._stop(may_go_beyond and seconds < unseen.MOST_SECONDS)
        elif self._run.is_step_due() or events:
            self._act(events)

    def finish(self) -> bool:
        """Whether a handler of the script's has run. A stop is left for the next training, if there is one."""
        if self._is_active and (events := self._poll(now=True)) > _DUE:
            self._act(events)
        return self._signalled

    def _act(self, events: int) -> None:
        terminate = self._postponer.stand_ins.get(signal.SIGTERM) if events >> signal.SIGTERM & 1 else None
        self._signalled |= events > _DUE
        self._checkpoints.save_own()
        self._postponer.deliver(events)
        if terminate and not callable(terminate.handler):
            terminate.since, process.this().failure = None, "SIGTERM"
            raise SystemExit(128 + signal.SIGTERM)

    def _stop(self, may_go_beyond: bool) -> None:
        process.this().signalled = False
        if not self._checkpoints.save_for_stop():
            self._is_active = False
            self._session.warn("training goes on despite the stop signal", "no checkpoint could be stored")
            return
        is_unseen = False
        with self._session.guard:
            is_unseen = may_go_beyond and self._session.is_checking() and not unseen.may_write(self._code())
        if not self._session.all(is_unseen):
            self._leave()
        handler = self._trainer.callback_handler
        silent = (
            each
            for each in handler.callbacks
            if isinstance(each, DefaultFlowCallback) or not type(each).__module__.startswith("transformers.")
        )
        assign_item(vars(handler), "callbacks", list(silent), self._patches)
        self._steps_beyond = unseen.STEPS

    def _leave(self) -> None:
        process.close()
        raise Requeued(0)

    def goes_beyond(self) -> bool:
        """Call it after each step. It ends the program before anything else is due, such as an evaluation."""
        if self._steps_beyond is None:
            return False
        self._steps_beyond -= 1
        if not self._steps_beyond or self._trainer.control.should_evaluate:
            self._leave()
        return True

    def before_more_than_a_step(self) -> None:
        if self._steps_beyond is not None:
            self._leave()
