"""Enters the fit loop at the very place where a checkpoint was written.

Lightning's own restart guesses that place from its counters, and guesses differently in each release. This stands in
for `fit_loop.run`: it sets up as Lightning does, puts everything back, does what the saving run did next, and then
leaves each further batch and epoch to Lightning.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._base import tree
from .._base.guard import theirs
from .._base.patches import Function, Patches
from .._session.snapshot import Saved
from . import _hooks
from ._observer import FitObserver
from ._position import Stored


def _copied(value: Any) -> Any:
    """A copy that takes no room on the GPU."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, dict):
        duplicate = copy.copy(value)
        duplicate.update((key, _copied(item)) for key, item in value.items())
        return duplicate
    return value


def _for_these_callbacks(saved: Saved, trainer: Any) -> Saved:
    """A callback that the user has removed takes its generators along, and any other may be missing with a warning."""
    present = tuple(f"callbacks[{key}]" for key in _hooks.callbacks(trainer))
    states = {n: s for n, s in saved.entry.states.items() if not n.startswith("callbacks[") or n.startswith(present)}
    return saved._replace(entry=saved.entry._replace(states=states), found=list(states))


class Resume:
    """`counters` are Lightning's own for the fit loop, from the checkpoint. A `finished` run trains no more."""

    def __init__(self, observer: FitObserver, saved: Saved, counters: dict[str, Any], finished: bool) -> None:
        self._observer, self._loops, self._trainer = observer, observer.loops, observer.trainer
        self._session, self._counters = observer.session, counters
        self._saved = _for_these_callbacks(saved, observer.trainer)
        self._started, self._finished = False, finished
        if saved.parts:
            self._loop: Stored = saved.parts["loop"].state
            self._place = self._loop["place"]
            self._arguments = {name: tree.decode(data) for name, data in saved.parts["loop"].data.items()}
            self._loops.skip_sanity_check(observer.patches)  # the run that saved has had it
            for stage, loaders in observer.loaders.items():
                loaders.expect(saved.parts[f"{stage} loaders"].state)

    def run(self, original: Function, on_entry: Callable[[], None]) -> None:
        """`original` is Lightning's own loop. `on_entry` is called before anything moves on."""
        if not self._saved.parts:
            with Patches(self._session.guard) as patches:
                patches.observe(self._loops.fit, "on_run_start", after=lambda: self._restore_generators(patches))
                original()
            return
        finished = False
        with self._session.guard:  # a rank with a fault takes part in the restore, which then fails on all
            finished = self._set_up()
        restored = self._session.apply(self._saved._replace(parts=None) if finished else self._saved)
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
            return True
        torch.set_grad_enabled(True)
        self._started = True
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
        """Run the epoch's start hooks for what they set up, but not for what they did to checkpointed state."""
        loops, pending = self._loops, self._loop["pending"]
        if self._place in (_hooks.TRAIN_START, _hooks.BETWEEN_EPOCHS):
            return
        if self._place == _hooks.EPOCH_END and not _hooks.users_own(loops, self._place, pending):
            return
        listeners = _hooks.listeners(loops, _hooks.EPOCH_START)
        had_run = [key for key in listeners if self._place != _hooks.EPOCH_START or key not in pending]
        generators, hooks = self._session.generators(), self._observer.hooks
        with generators.preserved(), self._checkpointed_state_kept(), hooks.only(_hooks.EPOCH_START, had_run):
            generators.write(self._loop["epoch_start"])
            loops.set_sampler_epochs()
            loops.call_hooks(_hooks.EPOCH_START)

    @contextlib.contextmanager
    def _checkpointed_state_kept(self) -> Iterator[None]:
        trainer = self._trainer
        owners = []
        if _hooks.users_own(self._loops, _hooks.EPOCH_START):
            owners = [trainer.lightning_module, *trainer.optimizers, *trainer.callbacks]
            owners += [config.scheduler for config in trainer.lr_scheduler_configs]
            owners += [trainer.datamodule] if trainer.datamodule else []
        # A sharded optimizer has a state_dict only after it has been consolidated.
        owners = [owner.optim if hasattr(owner, "consolidate_state_dict") else owner for owner in owners]
        states = [_copied(owner.state_dict()) for owner in owners]
        stopping = trainer.should_stop
        with Patches(self._session.guard) as patches:
            patches.skip(trainer, "save_checkpoint")  # it was written then
            yield
        trainer.should_stop = stopping
        for owner, state in zip(owners, states):
            if isinstance(owner, torch.nn.Module):
                owner.load_state_dict(state, strict=False)
            elif state:
                owner.load_state_dict(state)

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
