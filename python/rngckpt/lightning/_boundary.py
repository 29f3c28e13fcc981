"""What the ranks do together between two steps: stop on the stop signal, run a postponed handler, or save.

Lightning and most scripts save inside a signal handler, wherever each rank happens to be: the ranks may wait for each
other for ever, and the checkpoint may hold half a step. Here a handler only takes note, and all ranks act after the
same batch.

A validation can outlast the grace time. So one that has changed no weights is given up, and the resume begins it again.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, Protocol

from .._base import files
from .._base.errors import Error, warn
from .._base.guard import theirs
from .._base.patches import Function, Patches
from .._native import process, signals
from .._native.run import Policy
from .._runs.own import OwnRun, Requeued
from .._session.snapshot import Snapshot
from .._torch.unseen import MOST_SECONDS
from . import _beyond, _hooks
from ._hooks import Hook
from ._observer import FitObserver

_DUE = 1  # the event that a periodic checkpoint is due; bit N stands for signal N
_SIGTERM = 1 << signal.SIGTERM


class Saver(Protocol):
    entries: dict[str, Any]  # of the last save, while the loop is held where it was made
    lasting: Patches

    def save_own(self) -> None: ...

    def finish(self, signalled: bool) -> None: ...


class Boundary:
    """Lightning installs its handler only if the signal has none, so ours keeps it out."""

    def __init__(self, observer: FitObserver, run: OwnRun, policy: Policy, saver: Saver) -> None:
        self._observer, self._loops, self._session = observer, observer.loops, observer.session
        self._run, self._saver = run, saver
        self._active, self._agreeing = False, True
        self._events = 0  # agreed, and not yet acted on
        self._signalled = self._terminating = False
        self._step_began, self._step_seconds = time.monotonic(), 0.0
        self._validated = 0
        self._may_give_up = False
        self._before_validation: tuple[Snapshot, str] | None = None
        self._postponer = signals.Postponer()
        self._patches = observer.patches.enter_context(Patches(self._session.guard, always=True))
        self._patches.callback(self._postponer.close, resend=False)
        on_main = threading.current_thread() is threading.main_thread()
        self._postpones = on_main and not policy.site_default
        self._owns_sigterm = False
        self._numbers = self._stop_signals(policy) if on_main else []
        for number in self._numbers:
            signals.listen(number)
        self._asked = policy.asked
        process.this().postpones |= self._postpones and policy.resumes
        self._patches.observe(self._loops.epoch, "on_advance_end", after=self._after_batch)
        self._patches.wrap(self._loops.validation, "run", self._validate)
        self._patches.observe(self._loops.fit, "on_run_start", after=self._train_started)
        self._patches.observe(self._loops.fit, "on_advance_start", after=self._postpone_handlers)
        self._patches.observe(self._loops.fit, "on_run_end", before=self._train_ends)

    def _stop_signals(self, policy: Policy) -> list[int]:
        """Those for which the script has no handler of its own. A wrapper ignores one in order to survive it."""
        environment = self._loops.cluster_environment()
        numbers = [int(environment.requeue_signal)] if getattr(environment, "auto_requeue", False) else []
        numbers += signals.stop_signals() if policy.asked and "SLURM_JOB_ID" in os.environ else []
        free = (signal.SIG_DFL, signal.SIG_IGN) if policy.asked else (signal.SIG_DFL,)
        handlers = {number: signal.getsignal(number) for number in numbers}
        return [number for number, each in handlers.items() if each in free or isinstance(each, signals.StopHandler)]

    def step_aside(self) -> None:
        """Outside a fit, the signal is Lightning's again."""
        for number in self._numbers:
            handler = signal.getsignal(number)
            if isinstance(handler, signals.StopHandler) and handler.previous == signal.SIG_DFL:
                signal.signal(number, signal.SIG_DFL)

    def start(self) -> None:
        """Collective. Lightning has installed its handlers. With nothing to act on, the ranks never ask each other."""
        self._postpone_handlers()
        self._active = not self._session.all(not (self._asked or self._numbers or self._postponer.stand_ins))
        self._postpones &= self._active

    def _postpone_handlers(self) -> None:
        """Lightning's own for SIGTERM is replaced only if a checkpoint comes of it."""
        for number in signals.WARNINGS if self._postpones and self._agreeing else ():
            handler = signal.getsignal(number)
            if not self._loops.is_lightnings(handler):
                if callable(handler) and not isinstance(handler, (signals.StopHandler, signals.Postponed)):
                    self._postponer.take_over(number, handler)
            elif number == signal.SIGTERM and (self._run.path or number in self._numbers):
                self._postponer.take_over(number, self._loops.handler_before_fit(number))
                self._owns_sigterm = True

    def _train_started(self) -> None:
        self._postpone_handlers()
        self._run.started()

    def _poll(self, now: bool = False) -> bool:
        """Whether to stop."""
        events = self._postponer.take() | _DUE * self._run.is_due()
        if self._agreeing:
            try:
                self._events |= self._session.poll(events, bool(self._numbers), now)
                return self._session.stopping
            except Error as error:
                self._agreeing = False
                warn(f"the ranks cannot agree on when to stop, so each acts on the signal by itself: {error}")
        self._postponer.close(resend=True)
        return process.this().signalled

    def _after_batch(self) -> None:
        # A few batches more spare the checkpoint every rank's gradients.
        if self._active and not (self._observer.tuning or self._loops.accumulating()):
            self._step_began, self._step_seconds = (now := time.monotonic()), now - self._step_began
            if self._poll():
                self._stop(beyond=True)
            elif self._run.is_step_due() or self._events or self._terminating:
                self._act(_hooks.AFTER_BATCH)

    def _train_ends(self) -> None:
        if self._observer.tuning or not self._active:
            return
        self._poll(now=True)  # a stop is left for the next fit, if there is one
        self._saver.finish(self._signalled or self._events > _DUE)
        if self._events > _DUE or self._terminating:
            self._act(_hooks.BETWEEN_EPOCHS)
        self._postponer.close(resend=True)

    def _validate(self, original: Function) -> Any:
        observer = self._observer
        self._validated = 0
        busy = observer.tuning or observer.trainer.sanity_checking or self._loops.accumulating()
        self._may_give_up = self._active and not busy
        with self._session.guard, contextlib.suppress(Error):  # a save reports it
            if self._may_give_up and not self._session.guard.off:
                self._before_validation = observer.snapshot(Hook(_hooks.BEFORE_VALIDATION)), self._observer.weights()
        try:
            return original()
        finally:
            self._may_give_up, self._before_validation = False, None

    def after_validation_batch(self) -> None:
        if not (self._may_give_up and self._agreeing):
            return
        self._validated += 1
        if self._validated == 1:  # ranks can ask each other after each batch only if all have as many
            batches = self._observer.trainer.num_val_batches
            self._may_give_up = self._session.is_same_everywhere(repr(batches).encode()) and math.inf not in batches
        if self._may_give_up and ((stop := self._poll()) or self._events > _DUE or self._terminating):
            snapshot, weights = self._before_validation or (None, None)
            self._may_give_up = self._agreeing and self._session.all(weights == self._observer.weights())
            if self._may_give_up and stop:
                self._stop(snapshot)
            elif self._may_give_up:
                self._act(_hooks.BEFORE_VALIDATION, snapshot)

    @contextlib.contextmanager
    def _held(self, place: str, snapshot: Snapshot | None) -> Iterator[None]:
        """Every checkpoint of the block, and of an exception that leaves it, goes on from here."""
        observer = self._observer
        with self._session.guard, contextlib.suppress(Error):
            observer.stopping_at = snapshot or observer.snapshot(Hook(place))
        yield
        observer.stopping_at, self._saver.entries = None, {}

    def _act(self, place: str, snapshot: Snapshot | None = None) -> None:
        """A handler for SIGTERM may only set a flag. The script's hooks then get one more batch to see it."""
        events, self._events = self._events, 0
        stand_in = self._postponer.stand_ins.get(signal.SIGTERM)
        terminated = self._owns_sigterm and bool(events & _SIGTERM)
        ends = self._terminating or (terminated and not (stand_in and callable(stand_in.handler)))
        self._signalled |= events > _DUE
        self._terminating |= terminated
        with self._held(place, snapshot):
            self._saver.save_own()
            self._postponer.deliver(events)
            if ends:
                raise self._loops.terminated()

    def _go_beyond(self, path: str) -> None:
        """The model is then ahead of the checkpoint. So a save that the script makes on its way out is a copy of it."""
        unseen, local = False, files.local_path(path)
        with self._session.guard:
            quick = self._step_seconds < MOST_SECONDS and self._session.is_checking()
            unseen = quick and self._asked and local is not None and _beyond.is_unseen(self._observer)
        if not self._session.all(unseen) or self._loops.epoch.done:
            return
        _beyond.run(self._observer)

        def copy(_original: Function, filepath: Any, *_: Any, **__: Any) -> None:
            if self._observer.trainer.is_global_zero and (target := files.local_path(filepath)):
                theirs(files.copy, local, target)

        self._saver.lasting.wrap(self._observer.trainer, "save_checkpoint", copy)

    def _stop(self, snapshot: Snapshot | None = None, beyond: bool = False) -> None:
        trainer = self._observer.trainer
        with self._held(_hooks.AFTER_BATCH, snapshot):
            process.this().signalled = False
            if self._agreeing:
                for logger in trainer.loggers:
                    theirs(logger.finalize, "finished")
                theirs(trainer.save_checkpoint, path := self._loops.requeue_path())
                if beyond and self._saver.entries:
                    self._go_beyond(path)
            self._patches.close()
            if self._agreeing and self._saver.entries:  # the library requeues only after a save of its own
                process.close()
                raise Requeued(0)
            theirs(self._loops.save_and_requeue, self._numbers[0] if self._numbers else signal.SIGUSR1)
