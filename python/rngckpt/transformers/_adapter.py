"""Follows a Trainer's loop, and is the part that holds its position.

Trainer works out from its step where to go on, and so misses what followed a checkpoint in its epoch. Here a
checkpoint says where the loop stood, and the loop is entered there, if need be with no batch left in the epoch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainerControl

from .._base.errors import Error
from .._base.patches import Function, Patches, assign_item
from .._base.risks import Inexact, Reason
from .._generators import kinds
from .._native import process
from .._native.context import States
from .._native.run import policy
from .._session.boundary import Boundary
from .._session.part import Captured, Transaction
from .._session.session import AT_SAVE
from .._session.snapshot import Saved, Snapshot
from .._session.stores import Beside
from .._state import borders
from .._state.changes import Reach
from .._state.walk import DRIVERS, Scope
from .._torch import objects, replay
from .._torch.data.source import length
from .._torch.data.tracked import Position, TrackedLoader
from .._torch.ranks import Ranks
from .._torch.settings import Settings
from .._torch.tracking import Tracking
from ..accelerate._loader import PreparedPosition, is_prepared
from . import _compat
from ._checkpoints import Checkpoints

CALL = "rngckpt.transformers.track"

_NO_MORE_EPOCHS = 2**63


class Place(TypedDict, total=False):
    epoch: int
    batches: int
    ran_out: bool
    epoch_start: States  # the generators before the callbacks' on_epoch_begin
    losses: list[Any]
    evaluation: list[str]  # the evaluation loaders that Trainer keeps
    stopped_early: bool
    patience_used: list[int]  # by each EarlyStoppingCallback
    plan: list[int]  # steps in an epoch, and batches in a step


@functools.cache
def _accept_numbered_cpus() -> None:
    """On several CPU ranks Trainer loads its optimizer onto "cpu:0", a device that torch.load does not know."""
    priority = 10.37  # torch cannot sort two of the same
    torch.serialization.register_package(priority, lambda _: None, lambda data, at: data if at[:4] == "cpu:" else None)


def train(original: Function, trainer: Trainer, *args: object, **kwargs: object) -> object:
    """Stands in for Trainer.train."""
    adapter = getattr(vars(trainer).get("rng_ckpt"), "value", None)
    if adapter is None or adapter.is_training:
        return original(trainer, *args, **kwargs)
    return adapter.session.guard.around(adapter.train, functools.partial(original, trainer), *args, **kwargs)


class TrainerAdapter:
    _checkpoints: Checkpoints
    _boundary: Boundary

    def __init__(self, trainer: Trainer) -> None:
        process.claim()
        self.session = Tracking(CALL, (trainer, trainer.accelerator), _compat.TESTED, Ranks(tasks=False))
        self.is_training = False
        self._trainer = trainer
        self._patches = Patches(self.session.guard)
        self._evaluation: dict[str, TrackedLoader] = {}
        self._reset()
        with self.session.guard:
            _accept_numbered_cpus()
            _compat.check(trainer)
            self._patches.wrap(trainer, "get_eval_dataloader", self._evaluation_loader)

    def _reset(self) -> None:
        self._position: Position | None = None
        self._saved: Saved | None = None  # verified, and not yet restored
        self._place: Place | None = None  # where the loop is to be entered
        self._plan: list[int] = []
        self._epoch = -1
        self._epoch_over = False
        self._epoch_start: States = {}
        self._skipping = False  # Trainer is finding its own way back into this epoch
        self._final: Snapshot | None = None
        self._loss: torch.Tensor = torch.zeros(())  # the sum since the last line of log

    def _stoppers(self) -> list[EarlyStoppingCallback]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]

    def _users_callbacks(self, hook: str | None = None) -> list[TrainerCallback]:
        callbacks = self._trainer.callback_handler.callbacks
        own = [each for each in callbacks if not type(each).__module__.startswith("transformers.")]
        return [c for c in own if hook is None or getattr(type(c), hook, None) is not getattr(TrainerCallback, hook)]

    # ---- Following the loop.

    def train(
        self,
        original: Function,
        resume_from_checkpoint: object = None,
        trial: object = None,
        *args: object,
        **kwargs: object,
    ) -> object:
        trainer, session = self._trainer, self.session
        with Patches(session.guard) as patches, Patches(session.guard) as self._entering:
            patches.callback(setattr, self, "is_training", False)
            patches.callback(session.end_checks)
            self.is_training = True
            with session.guard:
                self._checkpoints = Checkpoints(trainer, session, policy(), self._snapshot, trial, patches)
                self._boundary = Boundary(session, policy(), self._checkpoints.run, self._checkpoints)
                patches.callback(self._boundary.close, resend=True)
                _compat.hook_loop(patches, trainer, self._planned, self._begin, self._after_step)
                for hook in ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_prediction_step", "on_save"):
                    patches.wrap(trainer.callback_handler, hook, getattr(self, f"_{hook}"))
                patches.observe(trainer, "training_step", before=session.before_forward)
                self._note_start()
            if session.start():
                resume_from_checkpoint = self._checkpoints.choose(resume_from_checkpoint)
                patches.enter_context(self._boundary.training())
            return original(resume_from_checkpoint, trial, *args, **kwargs)

    def _planned(self, steps_in_epoch: int) -> None:
        """It comes again when Trainer tries a smaller batch."""
        self._reset()
        self._plan = [steps_in_epoch, self._trainer.args.gradient_accumulation_steps]

    def _begin(self, checkpoint: str) -> tuple[int, int]:
        """Verify on every rank now, and return the epoch and the steps made in it.

        The generators are set as the loop begins, after all set-up and seeding.
        """

        def check(saved: Saved) -> None:
            place = place_of(saved) or {}
            if trainer.args.ignore_data_skip and place.get("batches"):
                raise Inexact(Reason.DATA_SKIP())
            if place.get("plan", self._plan) != self._plan:
                raise Inexact(Reason.NEW_STAGE("an epoch has other steps than it had"))

        def place_of(saved: Saved) -> Place | None:
            return saved.parts["loop"].state if saved.parts and "loop" in saved.parts else None

        trainer = self._trainer
        self._saved = self.session.load(Beside(checkpoint), trainer.state.global_step, check)
        self._checkpoints.follow(self._saved.entry.states if self._saved else {})
        place = self._place = place_of(self._saved) if self._saved else None
        if place is None:
            epoch, steps = divmod(trainer.state.global_step, self._plan[0])
            self._epoch, self._skipping = epoch - 1, bool(steps) and not trainer.args.ignore_data_skip
            return epoch, steps
        self._epoch = place["epoch"] - 1
        if self._checkpoints.run.resumed:
            _compat.skip_evaluation(self._entering, trainer)  # the run has had the one at its start
        if self._is_stopped(place) and not place["batches"]:
            self._epoch = _NO_MORE_EPOCHS - 1
        return self._epoch + 1, -(-place["batches"] // self._plan[1])

    def _is_stopped(self, place: Place) -> bool:
        used = zip(place.get("patience_used", ()), self._stoppers())
        early = any(count >= each.early_stopping_patience for count, each in used)
        return self._checkpoints.run.had_finished or (early if "patience_used" in place else place["stopped_early"])

    def _note_start(self) -> None:
        """Before Trainer loads a checkpoint into the user's objects."""
        trainer, session = self._trainer, self.session
        session.modules = lambda: [each.module for each in session.models] or [trainer.model]
        session.reach, session.objects, session.framework = Reach.ALL, None, self._scope
        session.roots = {}
        for each in self._users_callbacks():  # under names that outlast the removal of another
            labels = (f"callbacks[{type(each).__qualname__}#{number}]" for number in itertools.count())
            session.roots[next(label for label in labels if label not in session.roots)] = each
        given = inspect.signature(Trainer.__init__).parameters
        covered = (None, trainer.model, trainer.train_dataset, trainer.data_collator)  # the loader has the last two
        for name, value in vars(trainer).items():
            is_users = name in given and borders.package(type(value).__module__) not in DRIVERS
            if (is_users and not any(value is each for each in covered)) or kinds.kind_of(value):
                session.roots[f"trainer.{name}"] = value
        session.note_start()

    def _scope(self) -> Scope:
        """A subclass of Trainer may keep state of its own."""
        trainer = self._trainer
        inner = [
            getattr(each, name, each)
            for each, name in ((trainer.optimizer, "optimizer"), (trainer.lr_scheduler, "scheduler"))
        ]
        found = objects.optimizing(filter(None, inner[:1]), inner[1:])
        hidden = {**found.hidden, id(vars(trainer)): {"rng_ckpt", *borders.frameworks_names(type(trainer))}}
        return Scope({**found.roots, "trainer": trainer}, hidden=hidden)

    def _owners_of_settings(self) -> dict[str, tuple[object, list[str]]]:
        """Trainer itself saves the fields of its state."""
        state = self._trainer.state
        return {"args": (self._trainer.args, []), "state": (state, [each.name for each in dataclasses.fields(state)])}

    def _track(self) -> None:
        trainer, session = self._trainer, self.session
        loader = trainer.callback_handler.train_dataloader
        session.optimizers = lambda: [trainer.optimizer]
        tracked = session.track([trainer.model_wrapped, loader], PreparedPosition if is_prepared(loader) else Position)
        self._position = tracked[1].rng_position
        self._position.judges_lookahead = False
        session.parts["loop"] = self
        for model in session.models:
            model.settings = Settings(self._owners_of_settings, [trainer, model.module, *session.roots.values()])
        if session.objects:
            session.objects.is_own_run = self._checkpoints.run.resumed

    def _evaluation_loader(self, original: Function, eval_dataset: object = None) -> object:
        """Trainer keeps a loader that has persistent workers, and makes any other anew each time."""
        loader = original(eval_dataset)
        if not (self._trainer.args.dataloader_persistent_workers and is_prepared(loader)):
            return loader
        key = eval_dataset if isinstance(eval_dataset, str) else ""
        if key not in self._evaluation:
            self.session.keep(position := PreparedPosition(loader, f"evaluation loader {key}".strip(), self.session))
            self._evaluation[key] = TrackedLoader(position)
        return self._evaluation[key] if self._evaluation[key].dataset is loader.dataset else loader

    def _states_kept(self, hook: str | None) -> contextlib.AbstractContextManager[None]:
        """The checkpoint already holds what `hook` did to the weights and the optimizer."""
        trainer = self._trainer
        owners = (trainer.model, replay.unsharded(trainer.optimizer), trainer.lr_scheduler)
        has_run = hook and self._users_callbacks(hook) and not trainer.is_deepspeed_enabled
        return replay.states_kept(owners if has_run else ())

    def _on_train_begin(self, original: Function, *args: object, **kwargs: object) -> object:
        with self._states_kept("on_train_begin" if self._place and self._checkpoints.run.resumed else None):
            control = original(*args, **kwargs)
        with self.session.guard:  # so that a rank with a fault still takes part in the restore
            self._loss = _compat.loss_sum(self._trainer)
            self._track()
        if self._saved is None:
            with contextlib.suppress(Error):
                self.session.starting_afresh()
        elif self._epoch + 1 >= self._trainer.state.num_train_epochs:
            self._restore()  # the code after training may read what it has left
            self._checkpoints.run.set_finished(True)
        self._boundary.start()
        self._boundary.at_first_step()
        return control

    def _on_epoch_begin(self, original: Function, *args: object, **kwargs: object) -> object:
        self._entering.close()
        self._epoch, self._epoch_over = self._epoch + 1, False
        if self._saved and self._place and self._place["batches"]:
            generators = self.session.generators()
            with generators.preserved(), self._states_kept("on_epoch_begin"):
                generators.write(self._place["epoch_start"])  # the callbacks draw what they drew the first time
                control = original(*args, **kwargs)
            self._restore()
        else:
            self._restore()
            self._epoch_start = self.session.generators().read() if self._users_callbacks("on_epoch_begin") else {}
            control = original(*args, **kwargs)
        if self._position and not self._skipping:
            self._divert(self._position, control)
        return control

    def _restore(self) -> None:
        def make_evaluation_loaders() -> None:
            for key in self._place["evaluation"] if self._place else ():
                self._trainer.get_eval_dataloader(key or None)

        saved, self._saved = self._saved, None
        if saved and not self.session.apply(saved, make_evaluation_loaders):
            self._skipping, self._place = bool(self._place and self._place["batches"]), None

    def _divert(self, position: Position, control: TrainerControl) -> None:
        """Trainer is about to iterate its loader."""
        place, self._place, state = self._place, None, self._trainer.state
        loader, once = position.loader, self._entering.enter_context(Patches(self.session.guard))
        is_over = False
        if place:
            _compat.skip_own_resume(self._entering, self._trainer, loader)
            is_over = state.global_step >= state.max_steps or self._is_stopped(place)
            control.should_training_stop |= is_over
            is_over |= place["ran_out"]

        def iterate(_original: Function) -> Iterator[object]:
            once.close()
            if place and hasattr(loader, "set_epoch"):
                loader.set_epoch(self._epoch)
            return iter(()) if is_over else position.iterate(goes_on=bool(place and place["batches"]))

        once.wrap(loader, "__iter__", iterate)

    def _on_epoch_end(self, original: Function, *args: object, **kwargs: object) -> object:
        self._boundary.before_other_work()
        position, is_last = self._position, self._trainer.control.should_training_stop
        assert position is not None
        if is_last and not position.ended and position.used < (length(position.loader) or math.inf):
            # What follows happens only because training stops here, and a later run may go further.
            with contextlib.suppress(Error):  # a save reports it
                self._final = self.session.capture()
                self._final.is_stale = True
        position.leave()
        self._epoch_over, self._skipping = True, False
        return original(*args, **kwargs)

    def _after_step(self, report: Callable[[], None], loss: torch.Tensor) -> None:
        """Also after an epoch. `report` logs, evaluates and saves."""
        self._loss, boundary = loss, self._boundary
        if not self._epoch_over:
            boundary.stepped()
        if self._trainer.control.should_evaluate:
            boundary.before_other_work()
        report()
        control = self._trainer.control
        if self._epoch_over and control.should_training_stop:
            self._finish()
        elif not (control.should_training_stop or control.should_epoch_stop):
            boundary.after_step(contextlib.nullcontext())

    def _on_prediction_step(self, original: Function, *args: object, **kwargs: object) -> object:
        """Trainer gathers each batch's results, so all ranks have as many batches."""
        self._boundary.before_other_work()
        return original(*args, **kwargs)

    def _finish(self) -> None:
        """`should_training_stop` may mean that training is done, or that it is to go on in another start."""
        boundary = self._boundary
        boundary.leave_if_beyond()
        if boundary.is_active:
            boundary.poll(now=True)  # a stop is left for the next training, if there is one
        if boundary.has_signal:
            boundary.act(contextlib.nullcontext(), is_last=True)
        state, signalled = self._trainer.state, boundary.was_signalled
        early = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in self._stoppers())
        is_done = state.global_step >= state.max_steps or early or not (signalled or self._checkpoints.is_given)
        self._final = None if is_done else self._final
        self._checkpoints.finish(is_done)

    # ---- Saving and restoring.

    def _snapshot(self) -> Snapshot:
        return self._final or self.session.capture()

    def _on_save(self, original: Function, *args: object, **kwargs: object) -> object:
        if not self._users_callbacks("on_save"):
            return original(*args, **kwargs)
        self._boundary.leave_if_beyond()  # the callback may rely on the checkpoint, which was not written
        generators = self.session.generators()
        before = generators.read()
        control = original(*args, **kwargs)
        if generators.read() != before:
            self.session.warn(AT_SAVE, Reason.DRAWS_AFTER_SAVE("a callback, in on_save,"), once=True, any_rank=True)
        return control

    def capture(self) -> Captured[Place]:
        position, over = self._position, self._epoch_over
        if position is None or self._skipping:
            raise Inexact(Reason.LOADER_STARTED("this epoch"))
        place = Place(
            epoch=self._epoch + over,
            batches=0 if over else position.used,
            ran_out=position.ended and not over,
            epoch_start={} if over else self._epoch_start,
            losses=[self._loss.clone(), *_compat.logged_sums(self._trainer)],
            evaluation=list(self._evaluation),
            patience_used=[each.early_stopping_patience_counter for each in self._stoppers()],
            plan=self._plan,
        )
        return Captured(place)

    def restore(self, saved: Captured[Place], transaction: Transaction) -> None:
        trainer, (loss, *logged) = self._trainer, saved.state["losses"]
        transaction.undo.callback(_compat.set_logged_sums, trainer, *_compat.logged_sums(trainer))
        transaction.undo.callback(self._loss.copy_, self._loss.clone())
        _compat.set_logged_sums(trainer, *logged)
        self._loss.copy_(loss)
        for each, count in zip(self._stoppers(), saved.state.get("patience_used", ())):
            assign_item(vars(each), "early_stopping_patience_counter", count, transaction.undo)
        self._epoch_start = saved.state["epoch_start"]
