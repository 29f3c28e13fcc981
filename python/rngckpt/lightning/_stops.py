"""The places in a fit where the boundary may act, and how Lightning saves and ends there.

A validation can outlast the grace time. So one that has changed no weights is saved as not begun.
"""

from __future__ import annotations

import contextlib
import math
import signal
from collections.abc import Iterator
from typing import Protocol

from .._base import files
from .._base.errors import Error
from .._base.guard import theirs
from .._base.patches import Function, Patches
from .._native.run import Policy
from .._native.signals import Handler
from .._runs.own import OwnRun
from .._session.boundary import Boundary
from .._session.snapshot import Snapshot
from . import _hooks
from ._hooks import Hook
from ._observer import FitObserver


class Saver(Protocol):
    entries: dict[str, object]  # of the last save, while the loop is held where it was made
    lasting: Patches

    def save_own(self, in_background: bool) -> str | None: ...

    def finish(self, signalled: bool) -> None: ...


class Stops:
    """Lightning installs its handler only if the signal has none, so the boundary's keeps it out."""

    def __init__(self, observer: FitObserver, run: OwnRun, policy: Policy, saver: Saver) -> None:
        self._observer, self._loops, self._session, self._saver = observer, observer.loops, observer.session, saver
        self._path: str | None = None  # of the last checkpoint that the boundary has asked for
        self._validated = 0
        self._may_give_up = self._may_ask = False
        self._before_validation: tuple[Snapshot, str] | None = None
        loops = self._loops
        boundary = self.boundary = Boundary(self._session, policy, run, self, loops.requeue_signals())
        patches = self._patches = observer.patches.enter_context(Patches(self._session.guard, always=True))
        patches.callback(boundary.close)
        patches.observe(loops.epoch, "on_advance_end", before=self._batch_trained, after=self._after_batch)
        patches.wrap(loops.validation, "run", self._validate)
        patches.observe(loops.fit, "on_run_start", after=boundary.at_first_step)
        patches.observe(loops.fit, "on_advance_start", after=boundary.postpone_handlers)
        patches.observe(loops.fit, "on_advance_end", before=boundary.before_other_work)
        patches.observe(loops.fit, "on_run_end", before=self._train_ends)

    # ---- Where.

    def _batch_trained(self) -> None:
        if not self._loops.accumulating():
            self.boundary.stepped()

    def _after_batch(self) -> None:
        # A few batches more spare the checkpoint every rank's gradients.
        if not (self._observer.tuning or self._loops.accumulating()):
            self.boundary.after_step(self._held(_hooks.AFTER_BATCH))

    def _train_ends(self) -> None:
        boundary = self.boundary
        boundary.leave_if_beyond()
        if self._observer.tuning or not boundary.is_active:
            return
        boundary.poll(now=True)  # a stop is left for the next fit, if there is one
        self._saver.finish(boundary.was_signalled)
        if boundary.has_signal:
            boundary.act(self._held(_hooks.BETWEEN_EPOCHS), is_last=True)
        boundary.close(resend=True)

    def _validate(self, original: Function) -> object:
        observer, boundary = self._observer, self.boundary
        boundary.before_other_work()
        self._validated = 0
        self._may_ask = boundary.is_active and not (observer.tuning or observer.trainer.sanity_checking)
        self._may_give_up = self._may_ask and not (self._loops.accumulating() or boundary.is_beyond)
        with self._session.guard, contextlib.suppress(Error):  # a save reports it
            if self._may_give_up and not self._session.guard.off:
                self._before_validation = observer.snapshot(Hook(_hooks.BEFORE_VALIDATION)), observer.weights()
        try:
            return original()
        finally:
            self._may_give_up, self._may_ask, self._before_validation = False, False, None

    def after_validation_batch(self) -> None:
        boundary = self.boundary
        if not (self._may_ask and boundary.is_agreeing):
            return
        self._validated += 1
        if self._validated == 1:  # ranks can ask each other after each batch only if all have as many
            batches = self._observer.trainer.num_val_batches
            self._may_ask = self._session.is_same_everywhere(repr(batches).encode()) and math.inf not in batches
        if not self._may_ask:
            boundary.leave_if_beyond()
        elif boundary.is_beyond:
            boundary.before_other_work()
        elif self._may_give_up and ((stop := boundary.poll()) or boundary.has_signal):
            snapshot, weights = self._before_validation or (None, None)
            self._may_give_up = boundary.is_agreeing and self._session.all(weights == self._observer.weights())
            if self._may_give_up:
                (boundary.stop if stop else boundary.act)(self._held(_hooks.BEFORE_VALIDATION, snapshot))

    @contextlib.contextmanager
    def _held(self, place: str, snapshot: Snapshot | None = None) -> Iterator[None]:
        """It lasts for the checkpoints of an exception that leaves the block."""
        observer = self._observer
        with self._session.guard, contextlib.suppress(Error):
            observer.stopping_at = snapshot or observer.snapshot(Hook(place))
        yield
        observer.stopping_at, self._saver.entries = None, {}

    # ---- How.

    def save_own(self, in_background: bool) -> bool:
        self._path = self._saver.save_own(in_background)
        return bool(self._saver.entries)

    def save_for_stop(self) -> bool:
        theirs(self._observer.trainer.save_checkpoint, path := self._loops.requeue_path())
        self._path = files.local_path(path)
        return bool(self._saver.entries)

    def stop_unsaved(self, number: int) -> None:
        theirs(self._loops.save_and_requeue, number)

    def stop_saving(self) -> bool:
        """The model will be ahead of the checkpoint. So a save that the script makes on its way out is a copy of it."""
        trainer, source = self._observer.trainer, self._path
        if not self._session.all(source is not None):
            return False

        def copy(_original: Function, filepath: str, *_: object, **__: object) -> None:
            self.boundary.leave_if_beyond()  # the script's own hook may rely on what it saves
            if source and trainer.is_global_zero and (target := files.local_path(filepath)):
                theirs(files.copy, source, target)

        self._saver.lasting.wrap(trainer, "save_checkpoint", copy)
        for callback in trainer.checkpoint_callbacks:
            self._observer.hooks.mute(callback)
        return True

    def behind(self, number: int, handler: Handler) -> Handler:
        if not self._loops.is_lightnings(handler):
            return None
        return self._loops.handler_before_fit(number) or signal.SIG_DFL

    def terminated(self) -> SystemExit:
        return self._loops.terminated()
