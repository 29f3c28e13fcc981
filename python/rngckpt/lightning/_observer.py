"""Follows one call of `Trainer.fit`, and can take a snapshot of it at any moment.

It only observes: nothing here draws a number or changes what the loops do.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from .._base import tensors
from .._base.errors import Error
from .._base.patches import Function, Patches
from .._base.risks import Reason
from .._generators.group import Generators
from .._session.session import Session
from .._session.snapshot import Snapshot
from .._state.changes import Objects
from .._torch.checks import Checks
from .._torch.settings import Settings
from . import _edits, _hooks, _model, _replay
from ._compat import Loops
from ._hooks import Hook, HookWatcher
from ._loaders import StageLoaders
from ._model import LightningModel
from ._position import LoopPosition

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_fitting: dict[int, int] = {}  # the thread of each fit that is running


def is_threaded() -> bool:
    return len(set(_fitting.values())) > 1


def generators_of(trainer: Trainer) -> Generators:
    roots = {"module": trainer.lightning_module, "datamodule": trainer.datamodule}
    roots |= {f"callbacks[{key}]": each for key, each in _hooks.callbacks(trainer).items()}
    return Generators(roots, avoid=(trainer, trainer.strategy, *trainer.loggers))


class FitObserver:
    """It gives the session its parts. All that it has patched is undone when `patches` close."""

    attributes: Objects

    def __init__(self, loops: Loops, session: Session, patches: Patches) -> None:
        self.loops, self.trainer, self.session, self.patches = loops, loops.trainer, session, patches
        self.hooks = HookWatcher(loops, patches)
        self.position = LoopPosition(loops, patches)
        self.loaders = {
            stage: StageLoaders(loops, stage, patches, session.generators, self.position.is_between_epochs, self._users)
            for stage in ("validation", "train")
        }
        session.parts = {"loop": self.position, **{f"{stage} loaders": each for stage, each in self.loaders.items()}}
        checks = Checks(session, self._models, loops.batch_being_logged, lambda: self.trainer.optimizers)
        session.checks = checks
        self._observe(self.trainer.strategy, "training_step", before=checks.before_forward)
        patches.callback(session.end_checks)
        loops.around_restoring(patches, self._note_start)
        self.model: LightningModel | None = None
        self.stopping_at: Snapshot | None = None  # set while the loop is held between two steps, for a save
        self.final: Snapshot | None = None
        self.on_loaded: Callable[[], None] | None = None
        self.tuning = False  # a finder saves and loads a checkpoint of its own, and runs the loops in between
        self._observe(loops.fit, "on_run_start", before=self.hooks.watch, after=self._train_started)
        self._observe(loops.fit, "on_advance_start", before=self._epoch_starts)
        self._observe(loops.epoch, "on_advance_end", before=self._batch_trained, after=self._batch_done)
        self._observe(loops.fit, "on_advance_end", before=self._epoch_ends)
        self._observe(loops.fit, "on_run_end", before=lambda: self._keep_final(_hooks.BETWEEN_EPOCHS))
        stock = loops.package.callbacks
        self.has_finder = False
        for key, each in _hooks.callbacks(self.trainer).items():
            if isinstance(each, stock.EarlyStopping):
                loops.around_early_stopping(patches, each, functools.partial(self._check_early_stopping, key))
            elif isinstance(each, (stock.LearningRateFinder, stock.BatchSizeFinder)):
                self.has_finder = True
                patches.wrap(
                    each, "lr_find" if isinstance(each, stock.LearningRateFinder) else "scale_batch_size", self._tune
                )
        _fitting[id(self)] = threading.get_ident()
        patches.callback(_fitting.pop, id(self))

    def _observe(self, owner: object, name: str, before: Function | None = None, after: Function | None = None) -> None:
        def unless_tuning(function: Function | None) -> Function | None:
            return (lambda: self.tuning or function()) if function else None

        self.patches.observe(owner, name, unless_tuning(before), unless_tuning(after))

    def start(self) -> None:
        """The strategy has wrapped the model."""
        self.model = LightningModel(self.loops, self.position, self._noted())
        self.session.parts = {"model": self.model, **self.session.parts}  # a loader's workers get what it restores
        self.position.about = {"plan": _edits.plan_of(self.loops), "set-up": _replay.set_up_code(self.loops)}
        self.patches.callback(self.model.close)

    def _models(self) -> list[LightningModel]:
        return [self.model] if self.model else []

    def _noted(self) -> Objects:
        if "attributes" not in vars(self):
            self.attributes = _model.attributes_of(self.loops, self._loaders_own)
        return self.attributes

    def _loaders_own(self) -> list[object]:
        return [each for stage in self.loaders.values() for tracker in stage.trackers for each in tracker.objects()]

    def _users(self) -> tuple[Objects | None, list[object]]:
        return vars(self).get("attributes"), [each for each in _model.roots_of(self.loops).values() if each is not None]

    def _note_start(self, original: Function, *args: object, **kwargs: object) -> None:
        """The user's objects are as the script has made them, and Lightning is about to load a checkpoint into them."""
        with self.session.guard:
            self._noted()
        original(*args, **kwargs)
        if self.on_loaded and not self.tuning:
            self.attributes.note_loaded()
            self.on_loaded()

    def _tune(self, original: Function, *args: object, **kwargs: object) -> object:
        self.tuning = True
        try:
            return original(*args, **kwargs)
        finally:
            self.tuning = False

    def _train_started(self) -> None:
        assert self.model is not None
        self.model.begin()
        self.model.settings = Settings(self.loops.owners_of_settings, [*self._users()[1], *self.trainer.optimizers])
        self.attributes.note_set_up(by_hooks=True)

    def _epoch_starts(self) -> None:
        if _hooks.users_own(self.loops, _hooks.EPOCH_START):
            self.loops.set_up_data("train")  # Lightning is about to; its draws come before the hooks'
            self.position.epoch_start = self.session.generators().read()

    def _check_early_stopping(self, key: str, original: Function, *arguments: object) -> None:
        before = self.trainer.should_stop
        original(*arguments)
        if self.trainer.should_stop and not before:
            self.position.stopped_early_by = key

    def _cut_short(self) -> bool:
        """Whether training is about to stop within an epoch, at a limit that a later run may not have."""
        if self.loops.on_last_batch() or self.position.stopped_early_by:
            return False
        trainer = self.trainer
        at_minimum = trainer.current_epoch >= (trainer.min_epochs or 0)
        at_minimum &= trainer.global_step >= (trainer.min_steps or 0)
        return bool(trainer.should_stop and at_minimum) or 0 <= trainer.max_steps <= trainer.global_step

    def _batch_trained(self) -> None:
        if self.trainer.should_stop and self._cut_short():  # Lightning now validates out of turn
            self._keep_final(_hooks.BEFORE_VALIDATION)

    def _batch_done(self) -> None:
        assert self.model is not None
        self.model.buckets.poll()

    def _epoch_ends(self) -> None:
        if self._cut_short():
            self._keep_final(_hooks.AFTER_BATCH)

    def _keep_final(self, place: str) -> None:
        """Checkpoints written from now on go on from here: what follows happens only because training stops."""
        with contextlib.suppress(Error):  # a save meets it too, and reports it
            self.final = self.final or self.snapshot(Hook(place), final=True)
            self.final.is_stale = True

    def weights(self) -> str:
        """Enough to show that a hook has swapped in averaged weights, or that validation moves a buffer."""
        module = self.trainer.lightning_module
        parameters = map(tensors.own_part, self.model.parameters().values() if self.model else module.parameters())
        shared = (*parameters, *(module.buffers() if self.trainer.is_global_zero else ()))
        # torch cannot add up 8-bit floats.
        dense = (tensor.detach() for tensor in shared if tensors.is_dense(tensor) and tensor.element_size() > 1)
        sums = [
            tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).to(module.device) for tensor in dense
        ]
        return repr(torch.stack(sums).tolist() if sums else [])  # one wait for a GPU, not one for each tensor

    def snapshot(self, hook: Hook, final: bool = False) -> Snapshot:
        return self.stopping_at or self.final or self.capture(hook, final)

    def capture(self, hook: Hook, final: bool = False, finished: bool = False) -> Snapshot:
        self.position.hook, self.position.final, self.position.finished = hook, final, finished
        try:
            snapshot = self.session.capture()
        finally:
            self.position.hook = Hook()
        snapshot.resume_risks += [Reason.THREADS()] * is_threaded()
        return snapshot
