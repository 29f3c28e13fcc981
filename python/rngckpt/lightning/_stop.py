"""Lightning's auto-requeue, moved out of the signal handler.

Lightning saves inside the handler, wherever each rank happens to be: the ranks may wait for each other for ever, and
the checkpoint may hold half a step. Here the handler only takes note, and all ranks save after the same batch.

A validation can outlast the grace time. So one that has changed no weights is given up, and the resume begins it again.
"""

from __future__ import annotations

import contextlib
import math
import signal
import threading
from collections.abc import Callable
from typing import Any

import torch

from .._base import tensors
from .._base.errors import Error, warn
from .._base.guard import theirs
from .._base.patches import Function, Patches
from .._native import process, signals
from .._session.snapshot import Snapshot
from . import _hooks
from ._hooks import Hook
from ._observer import FitObserver


class Requeued(SystemExit):
    """Ends the program, with status 0, once the job has been handed back to Slurm."""


class StopOnSignal:
    """Lightning installs its handler only if the signal has none, so ours keeps it out. The user's keeps ours out."""

    def __init__(self, observer: FitObserver, has_saved: Callable[[], bool]) -> None:
        self._observer, self._loops, self._session = observer, observer.loops, observer.session
        self._has_saved = has_saved
        self._agreeing = True
        self._validated = 0
        self._may_give_up = False
        self._before_validation: tuple[Snapshot, str] | None = None
        self._patches = observer.patches.enter_context(Patches(self._session.guard, always=True))
        environment = self._loops.cluster_environment()
        wanted = getattr(environment, "auto_requeue", False) and threading.current_thread() is threading.main_thread()
        self._number = int(environment.requeue_signal) if wanted else 0
        handler = signal.getsignal(self._number) if wanted else None
        if handler == signal.SIG_DFL or isinstance(handler, signals.StopHandler):
            self._patches.observe(self._loops.epoch, "on_advance_end", after=self._after_batch)
            self._patches.wrap(self._loops.validation, "run", self._validate)
            signals.listen(self._number)

    def step_aside(self) -> None:
        """Outside a fit, the signal is Lightning's again."""
        handler = signal.getsignal(self._number) if self._number else None
        if isinstance(handler, signals.StopHandler) and handler.previous == signal.SIG_DFL:
            signal.signal(self._number, signal.SIG_DFL)

    def _due(self) -> bool:
        if self._agreeing:
            try:
                return self._session.should_stop()
            except Error as error:
                self._agreeing = False
                warn(f"the ranks cannot agree on when to stop, so each acts on the signal by itself: {error}")
        return process.this().signalled

    def _after_batch(self) -> None:
        # A few batches more spare the checkpoint every rank's gradients.
        if not (self._observer.tuning or self._loops.accumulating()) and self._due():
            self._stop()

    def _validate(self, original: Function) -> Any:
        observer = self._observer
        self._validated = 0
        self._may_give_up = not (observer.tuning or observer.trainer.sanity_checking or self._loops.accumulating())
        with self._session.guard, contextlib.suppress(Error):  # a save reports it
            if self._may_give_up and not self._session.guard.off:
                self._before_validation = observer.snapshot(Hook(_hooks.BEFORE_VALIDATION)), self._weights()
        try:
            return original()
        finally:
            self._may_give_up, self._before_validation = False, None

    def _weights(self) -> str:
        """Enough to notice that a hook has swapped in averaged weights, or that validation moves a buffer."""
        module = self._observer.trainer.lightning_module
        shared = (*module.parameters(), *(module.buffers() if self._observer.trainer.is_global_zero else ()))
        # torch cannot add up 8-bit floats.
        dense = (tensor.detach() for tensor in shared if tensors.is_dense(tensor) and tensor.element_size() > 1)
        return repr([tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).item() for tensor in dense])

    def after_validation_batch(self) -> None:
        if not (self._may_give_up and self._agreeing):
            return
        self._validated += 1
        if self._validated == 1:  # ranks can ask each other after each batch only if all have as many
            batches = self._observer.trainer.num_val_batches
            self._may_give_up = self._session.is_same_everywhere(repr(batches).encode()) and math.inf not in batches
        if self._may_give_up and self._due():
            snapshot, weights = self._before_validation or (None, None)
            self._may_give_up = False
            if self._agreeing and self._session.all(weights == self._weights()):
                self._stop(snapshot)

    def _stop(self, snapshot: Snapshot | None = None) -> None:
        observer, trainer = self._observer, self._observer.trainer
        with self._session.guard, contextlib.suppress(Error):
            observer.stopping_at = snapshot or observer.snapshot(Hook(_hooks.AFTER_BATCH))
        self._patches.close()
        process.this().signalled = False
        try:
            if self._agreeing:
                for logger in trainer.loggers:
                    theirs(logger.finalize, "finished")
                theirs(trainer.save_checkpoint, self._loops.requeue_path())
            if not (self._agreeing and self._has_saved()):  # the library requeues only after a save of its own
                theirs(self._loops.save_and_requeue, self._number)
                return
        finally:
            observer.stopping_at = None
        process.close()
        raise Requeued(0)
