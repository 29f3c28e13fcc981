"""Enters the fit loop at the very place where a checkpoint was written.

Lightning's own restart guesses that place from its counters, and guesses differently in each release. This stands in
for `fit_loop.run`: it sets up as Lightning does, puts everything back, does what the saving run did next, and then
leaves each further batch and epoch to Lightning.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from .._base import tree
from .._base.guard import theirs
from .._base.patches import Function, Patches, assign_item
from .._base.risks import Reason
from .._session.snapshot import Saved
from .._torch import objects
from .._torch.replay import Stateful, states_kept
from . import _edits, _hooks, _model, _replay
from ._observer import FitObserver
from ._position import Stored

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def _for_these_callbacks(saved: Saved, trainer: Trainer) -> Saved:
    """A callback that the user has removed takes its generators along, and any other may be missing with a warning."""
    present = tuple(f"callbacks[{key}]" for key in _hooks.callbacks(trainer))
    states = {n: s for n, s in saved.entry.states.items() if not n.startswith("callbacks[") or n.startswith(present)}
    return saved._replace(entry=saved.entry._replace(states=states), found=list(states))


class Resume:
    """`counters` are Lightning's own for the fit loop, from the checkpoint. A `finished` run trains no more.

    The run is the job's `own` if rng-ckpt has chosen the checkpoint.
    """

    def __init__(
        self, observer: FitObserver, saved: Saved, counters: dict[str, object], finished: bool, own: bool
    ) -> None:
        self._observer, self._loops, self._trainer = observer, observer.loops, observer.trainer
        self._session, self._counters = observer.session, counters
        self._saved = _for_these_callbacks(saved, observer.trainer)
        self._started, self._finished = False, finished
        self._kept = contextlib.ExitStack()
        self._same_set_up = False
        if saved.parts:
            self._loop: Stored = saved.parts["loop"].state
            self._place = self._loop["place"]
            self._arguments = {name: tree.decode(data) for name, data in saved.parts["loop"].data.items()}
            self._loops.skip_sanity_check(observer.patches)  # the run that saved has had it
            observer.attributes.is_own_run = own
            objects.compare(observer.attributes, saved.parts["model"])
            for stage, loaders in observer.loaders.items():
                loaders.expect(saved.parts[f"{stage} loaders"].state)
            observer.on_loaded = self._keep_weights

    def _keep_weights(self) -> None:
        """A set-up hook that the saved run had too must not undo the load. A new one is meant to."""
        code = _replay.set_up_code(self._loops)
        same = code == self._loop.get("about", {}).get("set-up") and not self._observer.attributes.mentioned
        self._same_set_up = bool(code and same)
        if self._same_set_up:
            self._kept.enter_context(states_kept([self._trainer.lightning_module]))

    def _leave_to_lightning_if_changed(self) -> None:
        change = None
        with self._session.guard:
            plan = self._loop.get("about", {}).get("plan")
            change = _edits.change_in(self._loops, plan, self._observer.attributes.mentioned)
        if not self._session.all(change is None):
            risks = [*self._saved.risks, *([Reason.NEW_STAGE(change)] if change else [])]
            self._saved = self._saved._replace(parts=None, risks=risks)
            for loaders in self._observer.loaders.values():
                loaders.expect(None)

    def run(self, original: Function, on_entry: Callable[[], None]) -> None:
        """`original` is Lightning's own loop. `on_entry` is called before anything moves on."""
        if self._saved.parts:
            self._leave_to_lightning_if_changed()
        if not self._saved.parts:
            with Patches(self._session.guard) as patches:
                patches.observe(self._loops.fit, "on_run_start", after=lambda: self._restore_generators(patches))
                original()
            return
        finished, parts = False, self._session.parts
        with self._session.guard:  # a rank with a fault takes part in the restore, which then fails on all
            finished = self._set_up()
        if finished and self._saved.parts:  # the code after the fit may read what training has left
            parts = {name: each for name, each in parts.items() if name == "model"}
            self._saved = self._saved._replace(parts={name: self._saved.parts[name] for name in parts})
        with contextlib.ExitStack() as undo:
            assign_item(vars(self._session), "parts", parts, undo)
            restored = not self._session.guard.off and self._session.apply(self._saved)
        self._saved = self._saved._replace(parts=None)  # they may be as large as the model
        if finished:
            return
        on_entry()
        if restored:
            theirs(self._go_on)
        else:
            self._hand_back(original)

    def _restore_generators(self, patches: Patches) -> None:
        if not self._observer.tuning:
            patches.close()
            self._session.apply(self._saved)

    def _set_up(self) -> bool:
        """Do what Lightning does before its first epoch. Return whether nothing is left to do."""
        loops, fit = self._loops, self._loops.fit
        if loops.combined("train") is None:
            loops.set_up_data("train")
        at_the_end = loops.progress()
        loops.set_progress(self._loop["progress"])
        if loops.combined("train") is None or (self._loop["final"] and fit.skip):
            loops.set_progress(at_the_end)
            self._kept.close()
            return True
        torch.set_grad_enabled(True)
        self._started = True
        with self._kept, states_kept(_replay.optimizing(self._trainer) if self._same_set_up else ()):
            theirs(fit.on_run_start)
        loops.set_progress(self._loop["progress"])
        if not self._observer.loaders["validation"].is_expected():
            loops.forget_loaders("validation")
        elif loops.combined("validation") is None:
            self._trainer.validating = True
            loops.set_up_data("validation")
            self._trainer.training = True
        self._begin_epoch_again()
        return False

    def _hand_back(self, original: Function) -> None:
        """The restore has failed and the job goes on: let Lightning resume as it would without us."""
        for loaders in self._observer.loaders.values():
            loaders.expect(None)
        self._loops.restart_as_lightning_would(self._counters)
        with Patches(self._session.guard, always=True) as patches:
            if self._started:
                patches.skip(self._loops.fit, "on_run_start")
            original()

    def _go_on(self) -> None:
        fit = self._loops.fit
        with contextlib.suppress(StopIteration):
            self._finish_epoch()
            while not (fit.done or self._finished):
                fit.on_advance_start()
                fit.advance()
                fit.on_advance_end()
        fit.on_run_end()

    def _begin_epoch_again(self) -> None:
        """Run the epoch's start hooks for what they set up, but not for what they did to checkpointed state.

        Once the epoch is over, only Lightning's own are needed: SWA makes its scheduler there.
        """
        loops, pending, place = self._loops, self._loop["pending"], self._place
        listeners = _hooks.listeners(loops, _hooks.EPOCH_START)
        had_run = [key for key in listeners if place != _hooks.EPOCH_START or key not in pending]
        between = place == _hooks.BETWEEN_EPOCHS
        if between or (place == _hooks.EPOCH_END and not _hooks.users_own(loops, place, pending)):
            averaging = loops.package.callbacks.StochasticWeightAveraging
            had_run = [key for key in had_run if isinstance(listeners[key], averaging)]
        if place == _hooks.TRAIN_START or not had_run:
            return
        generators, hooks, trainer = self._session.generators(), self._observer.hooks, self._trainer
        stopping = trainer.should_stop
        with contextlib.ExitStack() as stack:
            stack.enter_context(generators.preserved())
            stack.enter_context(states_kept(self._changed_by_epoch_start()))
            stack.enter_context(Patches(self._session.guard)).skip(trainer, "save_checkpoint")  # it was written then
            stack.enter_context(hooks.only(_hooks.EPOCH_START, had_run))
            stack.enter_context(loops.in_epoch(trainer.current_epoch - 1) if between else contextlib.nullcontext())
            generators.write(self._loop["epoch_start"])
            loops.set_sampler_epochs()
            loops.call_hooks(_hooks.EPOCH_START)
        trainer.should_stop = stopping

    def _changed_by_epoch_start(self) -> list[Stateful]:
        trainer, stock = self._trainer, self._loops.package.callbacks
        callbacks = list(_model.training_callbacks(self._loops).values())
        changes = any(isinstance(each, (stock.BaseFinetuning, stock.StochasticWeightAveraging)) for each in callbacks)
        if not (changes or _hooks.users_own(self._loops, _hooks.EPOCH_START)):
            return []
        data = [trainer.datamodule] if trainer.datamodule else []
        return [trainer.lightning_module, *_replay.optimizing(trainer), *callbacks, *data]

    def _finish_epoch(self) -> None:
        loops, place = self._loops, self._place
        if place in (_hooks.TRAIN_START, _hooks.BETWEEN_EPOCHS):
            return
        if place == _hooks.EPOCH_END:
            with self._pending_only():
                loops.finish_epoch_end()
            return
        if place == _hooks.EPOCH_START:
            with self._pending_only():
                loops.finish_epoch_start()
            loops.fit.advance()
        else:
            with contextlib.suppress(StopIteration):
                self._finish_batch()
                loops.remaining_batches()
        loops.fit.on_advance_end()

    def _pending_only(self) -> contextlib.AbstractContextManager[None]:
        return self._observer.hooks.only(self._place, self._loop["pending"])

    def _finish_batch(self) -> None:
        loops, place = self._loops, self._place
        outputs, batch = self._arguments.pop("outputs", None), self._arguments.pop("batch", None)
        if place == _hooks.BATCH_START:
            with self._pending_only():
                loops.run_batch(batch, self._session.guard)
        elif place == _hooks.BATCH_END:
            with self._pending_only():
                loops.finish_batch(outputs, batch)
        elif place in _hooks.VALIDATING:
            with self._pending_only(), torch.no_grad():
                loops.finish_validation(from_epoch_end=place == _hooks.VALIDATION_EPOCH_END)
        with Patches(self._session.guard) as patches:
            if place in _hooks.VALIDATING:
                loops.skip_validation(patches)
            if place != _hooks.AFTER_BATCH:
                loops.after_batch()
