"""Lightning's auto-requeue, moved out of the signal handler.

Lightning saves inside the handler, wherever each rank happens to be: the ranks may wait for each other for ever, and
the checkpoint may hold half a step. Here the handler only takes note, and all ranks save after the same batch.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable

from .. import _process
from .._context import Context
from .._messages import Error, warn
from . import _hooks
from ._private import Loops
from ._run import Run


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
        number = _signal_of(run.loops)
        if number is None:
            return
        self._number = number
        handler = signal.getsignal(number)
        if handler == signal.SIG_DFL or isinstance(handler, _process.NoticeHandler):
            _process.listen(number)
            run.after_batch = self._poll

    def _poll(self) -> None:
        run = self._run
        if run.loops.accumulating():  # a few batches more spare the checkpoint every rank's gradients
            return
        if self._agreeing:
            try:
                if self._context().should_stop():
                    self._stop()
            except Error as error:
                self._agreeing = False
                warn(f"the ranks cannot agree on when to stop, so each acts on the signal by itself: {error}")
        elif _process.noticed():
            self._stop()

    def _stop(self) -> None:
        run, trainer = self._run, self._run.trainer
        run.place, run.after_batch = _hooks.AFTER_BATCH, lambda: None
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
            run.place = None
        _process.close()
        raise Requeued(0)
