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

from .. import _registry, _tree
from .._context import Context, Entry
from .._messages import Error
from . import _hooks
from ._private import Patches
from ._run import Run

LEAD = "this resume is not exact"


def restore_generators(run: Run, context: Context, entry: Entry) -> list[str]:
    """Return this rank's doubts. Collective."""
    callbacks = tuple(f"callbacks[{key}]" for key in _hooks.callbacks(run.trainer))
    states = {n: s for n, s in entry.states.items() if not n.startswith("callbacks[") or n.startswith(callbacks)}
    try:
        entry = entry._replace(states=states)
        return _registry.restore(context, entry, _registry.registered, run.generators())
    except Error as error:
        context.tolerate(error)
        return []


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


class Resume:
    def __init__(self, run: Run, context: Context, entry: Entry, loop: Any, data: Any, doubts: list[str]) -> None:
        self._run, self._loops, self._trainer = run, run.loops, run.trainer
        self._context, self._entry = context, entry
        self._loop: dict[str, Any] = loop
        self._data: dict[str, bytes] = data
        self._doubts = doubts
        self._place: str = loop["place"]
        self._outputs = _tree.decode(data.pop("outputs")) if "outputs" in data else None
        self._batch = _tree.decode(data.pop("batch")) if "batch" in data else None
        self._loops.skip_sanity_check(run.patches)  # the run that saved has had it
        for stage, feed in run.feeds.items():
            feed.saved, feed.holding = loop[stage], loop[stage] is not None

    def run(self, on_entry: Callable[[], None]) -> None:
        """`on_entry` is called once all is back as it was, before anything moves on."""
        fit = self._loops.fit
        if self._loops.combined("train") is None:
            fit.setup_data()
        at_the_end = self._loops.progress()
        self._loops.set_progress(self._loop["progress"])
        if self._loops.combined("train") is None or (self._loop["final"] and fit.skip):  # nothing is left to do
            self._loops.set_progress(at_the_end)
            restore_generators(self._run, self._context, self._entry)
            return
        torch.set_grad_enabled(True)
        fit.on_run_start()
        self._loops.set_progress(self._loop["progress"])
        self._set_up_validation()
        self._begin_epoch_again()
        self._restore_loaders()
        self._restore_loop()
        self._doubts += restore_generators(self._run, self._context, self._entry)
        self._context.report(LEAD, self._doubts)
        on_entry()
        with contextlib.suppress(StopIteration):
            self._finish_epoch()
            while not fit.done:
                fit.on_advance_start()
                fit.advance()
                fit.on_advance_end()
        fit.on_run_end()

    def _set_up_validation(self) -> None:
        if self._loop["validation"] is None:
            self._loops.forget_loaders("validation")
        elif self._loops.combined("validation") is None:
            self._trainer.validating = True
            self._loops.validation.setup_data()
            self._trainer.training = True

    def _begin_epoch_again(self) -> None:
        """Run the epoch's start hooks for what they set up, but not for what they did to checkpointed state."""
        loops, pending = self._loops, self._loop["pending"]
        if self._place in (_hooks.TRAIN_START, _hooks.BETWEEN_EPOCHS):
            return
        if self._place == _hooks.EPOCH_END and not _hooks.users_own(loops, self._place, pending):
            return
        listeners = _hooks.listeners(loops, _hooks.EPOCH_START)
        had_run = [key for key in listeners if self._place != _hooks.EPOCH_START or key not in pending]
        held = self._run.generators()
        with held.preserved(), self._checkpointed_state_kept(), _hooks.only(loops, _hooks.EPOCH_START, had_run):
            held.write(self._loop["epoch_start"])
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
        with contextlib.closing(Patches()) as patches:
            patches.set(trainer, "save_checkpoint", lambda *_, **__: None)  # it was written then
            yield
        trainer.should_stop = stopping
        for owner, state in zip(owners, states):
            if isinstance(owner, torch.nn.Module):
                owner.load_state_dict(state, strict=False)
            elif state:
                owner.load_state_dict(state)

    def _restore_loaders(self) -> None:
        with self._run.generators().preserved(), self._context.failing_together():
            for stage in ("validation", "train"):
                self._doubts += self._run.feeds[stage].restore()
        self._context.agree()

    def _restore_loop(self) -> None:
        run, loop, loops = self._run, self._loop, self._loops
        assert run.model is not None
        run.layout.load_state_dict(loop["buckets"])
        run.model.set_flags(loop["flags"])
        if self._place in _hooks.VALIDATING:
            loops.enter_validation()
        lost = run.model.set_data(self._data) + loops.set_logged(loop["logged"])
        self._doubts += [f'"{name}" cannot be restored' for name in lost] + run.layout.doubts
        run.epoch_start = loop["epoch_start"]
        run.unspent = [each for index, each in enumerate(self._trainer.optimizers) if index in loop["unspent"]]
        for key, callback in _hooks.callbacks(self._trainer).items():
            if key in loop["saved_at"]:
                loops.set_step_last_saved(callback, loop["saved_at"][key])
            if key == loop["stopped_early_by"]:
                run.stopped_early_by, self._trainer.should_stop = key, True
        self._data = {}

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
        return _hooks.only(self._loops, self._place, self._loop["pending"])

    def _finish_batch(self) -> None:
        loops, place = self._loops, self._place
        outputs, batch, self._outputs, self._batch = self._outputs, self._batch, None, None
        if place == _hooks.BATCH_START:
            with self._pending_only():
                loops.run_batch(batch)
        elif place == _hooks.BATCH_END:
            with self._pending_only():
                loops.finish_batch(outputs, batch)
        elif place in _hooks.VALIDATING:
            with self._pending_only(), torch.no_grad():
                loops.finish_validation(from_epoch_end=place == _hooks.VALIDATION_EPOCH_END)
        if place != _hooks.AFTER_BATCH:
            loops.after_batch(validated=place in _hooks.VALIDATING)
