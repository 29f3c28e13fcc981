"""Puts one fit's states into its checkpoints, and takes them out again."""

from __future__ import annotations

import contextlib
from typing import Any

from .._base import files
from .._base.errors import Error
from .._base.patches import Function, Patches, assign_item
from .._base.risks import Inexact, Reason
from .._base.versions import note_if_newer
from .._session.session import AT_SAVE, Session
from .._session.snapshot import Saved
from .._session.stores import MANIFEST, RANK_DATA, Inside
from .._torch import compat, writer
from .._torch.ranks import Ranks
from . import _hooks
from ._compat import Loops
from ._hooks import Hook
from ._observer import FitObserver, generators_of
from ._resume import Resume
from ._stop import Requeued, StopOnSignal


def _unsupported(trainer: Any, strategies: Any) -> str | None:
    strategy = trainer.strategy
    known = isinstance(strategy, (strategies.SingleDeviceStrategy, strategies.DDPStrategy))
    if not known or isinstance(strategy, strategies.DeepSpeedStrategy) or "XLA" in type(strategy).__name__:
        return type(strategy).__name__
    return None if strategy.root_device.type in ("cpu", "cuda") else f"a device of type {strategy.root_device.type}"


class LightningAdapter:
    """It outlives its fit, for the checkpoints that are written afterwards."""

    observer: FitObserver

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.session = Session(Ranks(trainer.world_size), lambda: generators_of(trainer), "fit")
        self.guard = self.session.guard
        self.patches = Patches(self.guard)  # until the fit ends
        self.lasting = Patches(self.guard)
        self.stop: StopOnSignal | None = None
        self._path: Any = None  # of the checkpoint that is being saved
        self._resume: Resume | None = None
        self._loaded = False
        self._entries: dict[str, Any] = {}  # of a checkpoint, while they still describe the run
        self._exception: BaseException | None = None

    def set_up(self) -> bool:
        """Collective. False if rng-ckpt is off for this fit, which has been said."""
        with self.guard:
            loops = Loops(self.trainer)
            if what := _unsupported(self.trainer, loops.package.strategies):
                self.session.warn("a resume of this run is not exact", Reason.UNSUPPORTED(what))
                return False
            if self.trainer.is_global_zero:
                note_if_newer(loops.tested)
                note_if_newer(compat.TORCH)
            self.observer = FitObserver(loops, self.session, self.patches)
            self.patches.wrap(loops.fit, "run", self._run_loop)
            loops.keep_last_linked(self.patches, files.point)
            self.lasting.wrap(self.trainer, "save_checkpoint", self._note_path)
            writer.install(self.lasting, self.trainer.strategy, loops.package)
        if not self.session.start():
            self.patches.close()
            self.lasting.close()
            return False
        with self.guard:
            self.stop = StopOnSignal(self.observer, lambda: bool(self._entries))
        return True

    def end_fit(self, exception: BaseException | None = None) -> None:
        self._exception, self._resume = self._exception or exception, None
        with self.guard:
            self.patches.close()

    # ---- Saving.

    def _note_path(self, original: Function, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """No hook is told a checkpoint's path."""
        with contextlib.ExitStack() as undo:
            assign_item(vars(self), "_path", filepath, undo)
            return original(filepath, *args, **kwargs)

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Whatever goes wrong, the checkpoint is written."""
        observer, hook, entries = self.observer, self.observer.hooks.running, dict[str, Any]()
        store = Inside(entries, self._path)
        if self._entries and (not self._exception or isinstance(self._exception, Requeued)):
            entries = self._entries
        elif hook.name == _hooks.EXCEPTION or self._exception:
            self.session.skip_save(store, "it was saved on an exception, when ranks may be in different steps")
        elif self.session.try_save(store, checkpoint["global_step"], lambda: observer.snapshot(hook)):
            self._entries = entries if observer.stopping_at else {}
            if not (observer.stopping_at or observer.final):
                self._watch_rest_of(hook)
        checkpoint.update(entries)

    def _watch_rest_of(self, hook: Hook) -> None:
        """A resume cannot enter the middle of a hook, so it would miss what that draws after saving."""
        if hook.name is None or isinstance(hook.owner, self.observer.loops.package.callbacks.Checkpoint):
            return
        generators = self.session.generators()
        before = generators.read()

        def compare() -> None:
            if generators.read() != before:
                risk = Reason.DRAWS_AFTER_SAVE(f"{type(hook.owner).__name__}.{hook.name}")
                self.session.warn(AT_SAVE, risk, once=True, any_rank=True)

        self.observer.hooks.on_return = compare

    # ---- Restoring.

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Verify on every rank now. The generators are set later, after all of the user's set-up and seeding."""

        def check(_saved: Saved) -> None:
            stock = self.observer.loops.package.callbacks
            if any(
                isinstance(each, (stock.LearningRateFinder, stock.BatchSizeFinder)) for each in self.trainer.callbacks
            ):
                raise Inexact(Reason.FINDER())

        self._loaded = True
        if saved := self.session.load(Inside(checkpoint, self.trainer.ckpt_path), checkpoint.get("global_step"), check):
            self._resume = Resume(self.observer, saved, checkpoint.get("loops", {}).get("fit_loop"))
            self._entries = {key: checkpoint[key] for key in (MANIFEST, RANK_DATA) if key in checkpoint and saved.parts}

    def _run_loop(self, original: Function) -> None:
        if self.observer.tuning:
            original()
        elif self._resume:
            resume, self._resume = self._resume, None
            resume.run(original, on_entry=self._entries.clear)
        else:
            if not self._loaded:
                with contextlib.suppress(Error):
                    self.session.starting_afresh()
            original()
