"""Lightning's auto-requeue, moved out of the signal handler.

Lightning saves inside the handler, wherever each rank happens to be: the ranks may wait for each other for ever, and
the checkpoint may hold half a step. Here the handler only takes note, and all ranks save after the same batch.

A validation can outlast the notice. So one that has changed no weights is given up, and the resume begins it again.
"""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import _process, _tree
from .._context import Context
from .._messages import Error, warn
from . import _hooks
from ._private import Hook, Loops
from ._run import Run, Snapshot


class Requeued(SystemExit):
    """Ends the program, with status 0, once the job has been handed back to Slurm."""


def _signal_of(loops: Loops) -> int | None:
    environment = loops.cluster_environment()
    wanted = getattr(environment, "auto_requeue", False) and threading.current_thread() is threading.main_thread()
    return int(environment.requeue_signal) if wanted else None


def step_aside(loops: Loops) -> None:
    """Outside a fit, the signal is Lightning's again."""
    if (number := _signal_of(loops)) is not None:
        handler = signal.getsignal(number)
        if isinstance(handler, _process.NoticeHandler) and handler.previous == signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)


class Requeue:
    """Lightning installs its handler only if the signal has none, so ours keeps it out. The user's keeps ours out."""

    def __init__(self, run: Run, context: Callable[[], Context], has_saved: Callable[[], bool]) -> None:
        self._run, self._context, self._has_saved = run, context, has_saved
        self._agreeing = True
        self._validated = 0
        self._before_validation: tuple[Snapshot, str] | None = None
        number = _signal_of(run.loops)
        if number is None:
            return
        self._number = number
        handler = signal.getsignal(number)
        if handler == signal.SIG_DFL or isinstance(handler, _process.NoticeHandler):
            _process.listen(number)
            run.after_batch = self._after_batch
            run.after_validation_batch = self._after_validation_batch
            run.patches.wrap(run.loops.validation, "run", self._validate)

    def _due(self) -> bool:
        if self._agreeing:
            try:
                return self._context().should_stop()
            except Error as error:
                self._agreeing = False
                warn(f"the ranks cannot agree on when to stop, so each acts on the signal by itself: {error}")
        return _process.noticed()

    def _after_batch(self) -> None:
        # A few batches more spare the checkpoint every rank's gradients.
        if not self._run.loops.accumulating() and self._due():
            self._stop()

    def _validate(self, original: Callable[[], Any]) -> Any:
        run = self._run
        if self._agreeing and not (run.tuning or run.trainer.sanity_checking or run.loops.accumulating()):
            self._before_validation = run.snapshot(Hook(_hooks.BEFORE_VALIDATION)), self._weights()
        self._validated = 0
        try:
            return original()
        finally:
            self._before_validation = None

    def _weights(self) -> str:
        """Enough to notice that a hook has swapped in averaged weights, or that validation moves a buffer."""
        module = self._run.trainer.lightning_module
        shared = (*module.parameters(), *(module.buffers() if self._run.trainer.is_global_zero else ()))
        # torch cannot add up 8-bit floats.
        dense = (tensor.detach() for tensor in shared if _tree.is_dense(tensor) and tensor.element_size() > 1)
        return repr([tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).item() for tensor in dense])

    def _after_validation_batch(self) -> None:
        if self._before_validation is None:
            return
        snapshot, weights = self._before_validation
        self._validated += 1
        try:
            if self._validated == 1 and not self._in_step(self._run.trainer.num_val_batches):
                self._before_validation = None
            elif self._due():
                self._before_validation = None
                if self._agreeing and self._context().unanimous(weights == self._weights()):
                    self._stop(snapshot)
        except Error:  # the query after the validation meets it too, and reports it
            self._before_validation = None

    def _in_step(self, batches: list[float]) -> bool:
        """Ranks can ask each other after each batch only if all have as many."""
        group, mine = self._context().group, repr(batches).encode()
        if group is None:
            return True
        same = len(set(group.gather(mine))) == 1 and math.inf not in batches
        return group.scatter([bytes([same])] * group.world_size) == b"\1"

    def _stop(self, snapshot: Snapshot | None = None) -> None:
        run, trainer = self._run, self._run.trainer
        run.stopping_at = snapshot or run.snapshot(Hook(_hooks.AFTER_BATCH))
        run.after_batch = run.after_validation_batch = lambda: None
        _process.forget_notice()
        try:
            if self._agreeing:
                for logger in trainer.loggers:
                    logger.finalize("finished")
                trainer.save_checkpoint(run.loops.requeue_path())
            if not (self._agreeing and self._has_saved()):  # the library requeues only after a save of its own
                run.loops.save_and_requeue(self._number)
                return
        finally:
            run.stopping_at = None
        _process.close()
        raise Requeued(0)
