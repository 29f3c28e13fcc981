"""Follows one call of `Trainer.fit`, and can say at any moment all that a resume from there needs.

It only observes: nothing here draws a number or changes what the loops do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _registry, _tree
from .._ddp import BucketLayout
from .._generators import States
from .._holders import Generators
from .._messages import Error, describe
from .._recording import leaves
from . import _hooks
from ._feed import Feed
from ._model import Model, is_plain
from ._private import Hook, Loops, Patches


class Snapshot(NamedTuple):
    """One rank at one moment. Without a `loop`, only the generators can be restored."""

    states: States
    loop: bytes | None
    data: dict[str, bytes]
    doubts: list[str]


class Run:
    def __init__(self, trainer: Any, callback: Any) -> None:
        self.trainer = trainer
        self.loops = loops = Loops(trainer)
        self.patches = Patches()
        self.feeds = {stage: Feed(loops, stage, self.patches, self.generators) for stage in ("train", "validation")}
        self.layout = BucketLayout(None)
        self.model: Model | None = None
        self.unspent: list[Any] = []  # under manual optimization, the optimizers with gradients from after their step
        self.epoch_start: States = {}
        self.stopped_early_by: str | None = None
        self.stopping_at: Snapshot | None = None  # set while we save on notice
        self.final: Snapshot | None = None
        self.after_batch: Callable[[], None] = lambda: None
        self.after_validation_batch: Callable[[], None] = lambda: None
        self._callback = callback
        self._observe(loops.fit, "on_run_start", after=self._train_started)
        self._observe(loops.fit, "on_advance_start", before=self._epoch_starts)
        self._observe(loops.epoch, "on_advance_end", before=self._batch_trained, after=self._batch_done)
        self._observe(loops.fit, "on_advance_end", before=self._epoch_ends)
        self._observe(loops.fit, "on_run_end", before=lambda: self._keep_final(_hooks.BETWEEN_EPOCHS))
        for key, each in _hooks.callbacks(trainer).items():
            if isinstance(each, loops.package.callbacks.EarlyStopping):
                loops.around_early_stopping(self.patches, each, self._early_stopping(key))

    @property
    def tuning(self) -> bool:
        """The Tuner takes the callbacks away while it runs the loops."""
        return self._callback not in self.trainer.callbacks

    def _observe(self, owner: Any, name: str, before: Any = None, after: Any = None) -> None:
        def observed(original: Callable[..., None], *arguments: Any) -> None:
            active = not self.tuning
            if before and active:
                before()
            original(*arguments)
            if after and active:
                after()

        self.patches.wrap(owner, name, observed)

    def close(self) -> None:
        self.layout.close()
        self.patches.close()

    def generators(self) -> Generators:
        trainer = self.trainer
        roots = {"module": trainer.lightning_module, "datamodule": trainer.datamodule}
        roots |= {f"callbacks[{key}]": each for key, each in _hooks.callbacks(trainer).items()}
        return Generators(roots, avoid=(trainer, trainer.strategy, *trainer.loggers))

    # ---- Observing.

    def _train_started(self) -> None:
        self.model = Model(self.trainer)

    def _epoch_starts(self) -> None:
        if _hooks.users_own(self.loops, _hooks.EPOCH_START):
            self.loops.fit.setup_data()  # Lightning is about to; its draws come before the hooks'
            self.epoch_start = self.generators().read()

    def _early_stopping(self, key: str) -> Callable[..., None]:
        def check(original: Callable[..., None], *arguments: Any) -> None:
            before = self.trainer.should_stop
            original(*arguments)
            if self.trainer.should_stop and not before:
                self.stopped_early_by = key

        return check

    def _cut_short(self) -> bool:
        """Whether training is about to stop within an epoch, at a limit that a later run may not have."""
        if self.loops.on_last_batch() or self.stopped_early_by:
            return False
        trainer = self.trainer
        at_minimum = trainer.current_epoch >= (trainer.min_epochs or 0) and trainer.global_step >= (
            trainer.min_steps or 0
        )
        return bool(trainer.should_stop and at_minimum) or 0 <= trainer.max_steps <= trainer.global_step

    def _batch_trained(self) -> None:
        if self.trainer.should_stop and self._cut_short():  # Lightning now validates out of turn
            self._keep_final(_hooks.BEFORE_VALIDATION)

    def _batch_done(self) -> None:
        self.layout.poll()
        self.after_batch()

    def _epoch_ends(self) -> None:
        if self._cut_short():
            self._keep_final(_hooks.AFTER_BATCH)

    def _keep_final(self, place: str) -> None:
        """Checkpoints written from now on go on from here: what follows happens only because training stops."""
        if self.final is None:
            self.final = self._snapshot(Hook(place), final=True)

    # ---- Capturing.

    def snapshot(self, hook: Hook) -> Snapshot:
        return self.stopping_at or self.final or self._snapshot(hook)

    def _snapshot(self, hook: Hook, final: bool = False) -> Snapshot:
        states: States = {}
        try:
            held = self.generators()
            states = _registry.capture(_registry.registered, held)
            doubts = list(held.doubts)
            loop, data = self._loop(hook, final, doubts)
            return Snapshot(states, _tree.encode(loop), data, doubts)
        except Exception as error:
            return Snapshot(states, None, {}, [describe(error)])

    def _loop(self, hook: Hook, final: bool, doubts: list[str]) -> tuple[Any, dict[str, bytes]]:
        loops, trainer, place, saver = self.loops, self.trainer, hook.name, hook.owner
        pending = _hooks.after(loops, place, saver) if place in _hooks.HOOKS else []
        self._check_place(place, pending)
        model = self.model or Model(trainer)
        starting = place in (_hooks.TRAIN_START, _hooks.EPOCH_START)
        over = trainer.current_epoch > 0 if starting else place in (_hooks.EPOCH_END, _hooks.BETWEEN_EPOCHS)
        stepping = not (starting or over)
        data, lost = model.data(self._unspent(place) if stepping else self.unspent)
        data |= self._arguments(hook, pending)
        batch = loops.batch_being_logged() if stepping else None
        sizes = (len(leaf) if leaf.ndim else 1 for leaf in leaves(batch) if isinstance(leaf, torch.Tensor))
        saved_at = {key: loops.step_last_saved(each) for key, each in _hooks.callbacks(trainer).items()}
        loop = {
            "place": place,
            "pending": pending,
            "final": final,
            "progress": loops.progress(),
            "train": self.feeds["train"].state(over),
            "validation": self.feeds["validation"].state(over=True),
            "logged": loops.logged(next(sizes, None)),
            "flags": model.flags(loops.modes_before_validation() if place in _hooks.VALIDATING else model.modes()),
            "buckets": self.layout.state_dict(),
            "epoch_start": self.epoch_start if stepping or pending else {},
            "unspent": [index for index, each in enumerate(trainer.optimizers) if each in self.unspent],
            "stopped_early_by": self.stopped_early_by,
            "saved_at": {
                key: trainer.global_step if _hooks.callbacks(trainer)[key] is saver else step
                for key, step in saved_at.items()
                if step is not None
            },
        }
        doubts += lost + self.layout.doubts + [doubt for feed in self.feeds.values() for doubt in feed.doubts()]
        if loops.validates_by_time():
            doubts.append("validation runs by the clock; give val_check_interval in batches")
        if (
            final
            and place == _hooks.BEFORE_VALIDATION
            and any(config.reduce_on_plateau and config.interval == "step" for config in trainer.lr_scheduler_configs)
        ):
            doubts.append("the plateau scheduler stepped after the request to stop; resume from an earlier checkpoint")
        return loop, data

    def _arguments(self, hook: Hook, pending: list[str]) -> dict[str, bytes]:
        """The batch and the step's outputs, if what has yet to run needs them."""
        wanted = {}
        if hook.name == _hooks.BATCH_START:
            wanted["batch"] = hook.arguments[0]
        elif hook.name == _hooks.BATCH_END:
            methods = _hooks.users_own(self.loops, hook.name, pending)
            for name, from_end in (("outputs", 3), ("batch", 2)):
                if any(_hooks.reads_argument(method, from_end) for method in methods):
                    wanted[name] = hook.arguments[-from_end]
        for name, value in wanted.items():
            if not is_plain(value):
                raise Error(
                    f"{hook.name} still needs the {name}, which is too large or holds other objects than tensors, "
                    "lists, tuples and dicts; save from the end of the module's own on_train_batch_end"
                )
        return {name: _tree.encode(value) for name, value in wanted.items()}

    def _unspent(self, place: str | None) -> list[Any]:
        if not self.trainer.lightning_module.automatic_optimization:
            return self.unspent
        if place == _hooks.BATCH_START:
            waiting = self.loops.epoch.batch_idx % self.trainer.accumulate_grad_batches != 0
        else:
            waiting = self.loops.accumulating()
        return list(self.trainer.optimizers) if waiting else []

    def _check_place(self, place: str | None, pending: list[str]) -> None:
        known = place in (*_hooks.HOOKS, _hooks.BEFORE_VALIDATION, _hooks.AFTER_BATCH, _hooks.BETWEEN_EPOCHS)
        if place == _hooks.TRAIN_START:
            known = not _hooks.users_own(self.loops, place, pending)
        if self.trainer.sanity_checking or not known:
            where = "the sanity check" if self.trainer.sanity_checking else place or "outside any hook"
            raise Error(
                f"it was saved from {where}, where the loop cannot be taken up again; save from on_train_batch_end, "
                "on_validation_end or on_train_epoch_end"
            )
