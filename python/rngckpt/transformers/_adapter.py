"""Follows a Trainer's loop, and is the part that holds its position.

Trainer works out from its step where to go on, and so misses what followed a checkpoint in its epoch. Here a
checkpoint says where the loop stood, and the loop is entered there, if need be with no batch left in the epoch.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState

from .._base.errors import Error
from .._base.patches import Function, Patches
from .._base.risks import Inexact, Reason
from .._generators import kinds
from .._native.context import States
from .._session.part import Captured, Transaction
from .._session.session import AT_SAVE
from .._session.snapshot import Saved, Snapshot
from .._session.stores import Beside
from .._torch.data.tracked import TrackedLoader
from .._torch.tracking import Tracking
from ..accelerate._loader import PreparedPosition
from . import _compat

CALL = "rngckpt.transformers.track"

_HOLDERS = ("eval_dataset", "compute_metrics", "compute_loss_func")  # the loader covers the train data and collator


class Place(TypedDict):
    epoch: int
    batches: int
    ran_out: bool
    epoch_start: States  # the generators before the callbacks' on_epoch_begin
    losses: list[Any]
    evaluation: list[str]  # the evaluation loaders that Trainer keeps
    stopped_early: bool


@functools.cache
def _accept_numbered_cpus() -> None:
    """On several CPU ranks Trainer loads its optimizer onto "cpu:0", a device that torch.load does not know."""
    torch.serialization.register_package(11, lambda _: None, lambda data, at: data if at.startswith("cpu:") else None)


class TrainerAdapter:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._session = Tracking(CALL, (trainer, trainer.accelerator), _compat.TESTED)
        self._patches = patches = Patches(self._session.guard)
        self._evaluation: dict[str, TrackedLoader] = {}
        self._reset()
        _accept_numbered_cpus()
        with patches.guard:
            _compat.hook_trainer(patches, trainer, self._begin, self._run_epoch, self._save)
            patches.wrap(trainer, "get_eval_dataloader", self._evaluation_loader)
            for hook in ("on_epoch_begin", "on_epoch_end", "on_save"):
                patches.wrap(trainer.callback_handler, hook, getattr(self, f"_{hook}"))

    def _reset(self) -> None:
        self._loader: TrackedLoader | None = None
        self._saved: Saved | None = None  # verified, and not yet restored
        self._place: Place | None = None  # where the loop is to be entered
        self._epoch = self._most_batches = 0
        self._epoch_over = False
        self._epoch_start: States = {}
        self._skipping = False  # Trainer is finding its own way back into this epoch
        self._final: Snapshot | None = None

    def _users_callbacks(self, hook: str | None = None) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        own = [each for each in callbacks if not type(each).__module__.startswith("transformers.")]
        return [c for c in own if hook is None or getattr(type(c), hook, None) is not getattr(TrainerCallback, hook)]

    # ---- Following the loop.

    def _begin(self, checkpoint: Any) -> tuple[int, int] | None:
        """Verify on every rank now. The generators are set as the loop begins, after all set-up and seeding."""

        def check(saved: Saved) -> None:
            if self._trainer.args.ignore_data_skip and "loop" in (saved.parts or {}) and place_of(saved)["batches"]:
                raise Inexact(Reason.DATA_SKIP())

        def place_of(saved: Saved) -> Any:
            return saved.parts["loop"].state if saved.parts and "loop" in saved.parts else None

        self._reset()
        if checkpoint is not None:
            self._saved = self._session.load(Beside(checkpoint), self._trainer.state.global_step, check)
            self._place = place_of(self._saved) if self._saved else None
        return (self._place["epoch"], self._place["batches"]) if self._place else None

    def _track(self) -> None:
        trainer, session = self._trainer, self._session
        tracked = [trainer.model_wrapped, trainer.callback_handler.train_dataloader]
        session.optimizers = lambda: [trainer.optimizer]
        session.roots = {f"callbacks[{index}]": each for index, each in enumerate(self._users_callbacks())}
        for name, value in vars(trainer).items():
            if name in _HOLDERS or kinds.kind_of(value):
                session.roots[f"trainer.{name}"] = value
        self._loader = session.track(tracked, PreparedPosition)[1]
        self._loader.rng_position.judges_lookahead = False
        session.parts["loop"] = self

    def _evaluation_loader(self, original: Function, eval_dataset: Any = None) -> Any:
        """Trainer keeps a loader that has persistent workers, and makes any other anew each time."""
        loader = original(eval_dataset)
        if not self._trainer.args.dataloader_persistent_workers:
            return loader
        key = eval_dataset if isinstance(eval_dataset, str) else ""
        if key not in self._evaluation:
            self._session.keep(position := PreparedPosition(loader, f"evaluation loader {key}".strip(), self._session))
            self._evaluation[key] = TrackedLoader(position)
        return self._evaluation[key] if self._evaluation[key].dataset is loader.dataset else loader

    def _on_epoch_begin(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        with self._session.guard:  # so that a rank with a fault still takes part in the restore
            if self._loader is None:
                self._track()
        self._epoch_over = False
        if self._saved and self._place and self._place["batches"]:
            generators = self._session.generators()
            with generators.preserved():  # the callbacks draw what they drew when this epoch first began
                generators.write(self._place["epoch_start"])
                control = original(*args, **kwargs)
            self._restore()
            return control
        self._restore()
        self._epoch_start = self._session.generators().read() if self._users_callbacks("on_epoch_begin") else {}
        return original(*args, **kwargs)

    def _restore(self) -> None:
        def make_evaluation_loaders() -> None:
            for key in self._place["evaluation"] if self._place else ():
                self._trainer.get_eval_dataloader(key or None)

        saved, self._saved = self._saved, None
        if saved and not self._session.apply(saved, make_evaluation_loaders):
            self._place = None

    def _run_epoch(self, run: Callable[[Any], None], own: Any, epoch: int, most_batches: int, skips: bool) -> None:
        place, self._place = self._place, None
        self._epoch, self._most_batches, self._skipping = epoch, most_batches, skips and not place
        if not place:
            run(own if self._skipping or self._loader is None else self._loader)
            return
        state = self._trainer.state
        done = state.global_step >= state.max_steps or place["stopped_early"]
        self._trainer.control.should_training_stop |= done
        loader: Any = [] if done or place["ran_out"] else self._loader
        with Patches(self._session.guard) as patches:
            _compat.skip_own_resume(patches, self._trainer, loader)
            run(loader)

    def _on_epoch_end(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        assert self._loader is not None
        position = self._loader.rng_position
        if self._trainer.control.should_training_stop and not position.ended and position.used < self._most_batches:
            # What follows happens only because training stops here, and a later run may go further.
            with contextlib.suppress(Error):  # a save reports it
                self._final = self._session.capture()
                self._final.is_stale = True
        position.leave()
        self._epoch_over = True
        return original(*args, **kwargs)

    # ---- Saving and restoring.

    def _save(self, directory: str) -> None:
        step = self._trainer.state.global_step
        self._session.try_save(Beside(directory), step, lambda: self._final or self._session.capture())

    def _on_save(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self._users_callbacks("on_save"):
            return original(*args, **kwargs)
        generators = self._session.generators()
        before = generators.read()
        control = original(*args, **kwargs)
        if generators.read() != before:
            self._session.warn(AT_SAVE, Reason.DRAWS_AFTER_SAVE("a callback, in on_save,"), once=True, any_rank=True)
        return control

    def capture(self) -> Captured[Place]:
        trainer, over = self._trainer, self._epoch_over
        if self._loader is None or (self._skipping and not over):
            raise Inexact(Reason.LOADER_STARTED("this epoch"))
        position, callbacks = self._loader.rng_position, trainer.callback_handler.callbacks
        stoppers = [each for each in callbacks if isinstance(each, EarlyStoppingCallback)]
        place = Place(
            epoch=self._epoch + over,
            batches=0 if over else position.used,
            ran_out=position.ended and not over,
            epoch_start={} if over else self._epoch_start,
            losses=_compat.loss_sums(trainer),
            evaluation=list(self._evaluation),
            stopped_early=any(s.early_stopping_patience_counter >= s.early_stopping_patience for s in stoppers),
        )
        stateful = [type(each).__name__ for each in callbacks if isinstance(each, ExportableState)]
        unsaved = [] if trainer.args.restore_callback_states_from_checkpoint else stateful
        return Captured(place, risks=[Reason.CALLBACK_STATE(name) for name in unsaved])

    def restore(self, saved: Captured[Place], transaction: Transaction) -> None:
        transaction.undo.callback(_compat.set_loss_sums, self._trainer, _compat.loss_sums(self._trainer))
        _compat.set_loss_sums(self._trainer, saved.state["losses"])
        self._epoch_start = saved.state["epoch_start"]
