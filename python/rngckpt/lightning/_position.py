"""The fit loop's position: the hook that saved, the counters, and what `self.log` has summed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import torch

from .._base import plain, tree
from .._base.errors import Error
from .._base.patches import Patches
from .._base.risks import Inexact, Reason
from .._native.context import States
from .._session.part import Captured, Transaction
from . import _hooks
from ._compat import Loops
from ._hooks import Hook

if TYPE_CHECKING:
    from torch.optim import Optimizer


class Stored(TypedDict):
    place: str
    pending: list[str]  # the listeners that the hook had yet to reach
    final: bool  # training was stopping
    finished: bool  # and a resume by itself has nothing left to train
    progress: dict[str, Any]
    logged: dict[str, Any]
    epoch_start: States  # the generators before the epoch's start hooks
    unstepped: list[int]
    stopped_early_by: str | None
    saved_at: dict[str, int]
    about: dict[str, Any]  # the run's plan and its set-up hooks


class LoopPosition:
    """Set `hook`, `final` and `finished` before each capture."""

    def __init__(self, loops: Loops, patches: Patches) -> None:
        self.hook, self.final, self.finished = Hook(), False, False
        self.about: dict[str, Any] = {}
        self.unstepped: list[
            Optimizer
        ] = []  # under manual optimization, the optimizers with gradients from after their step
        self.epoch_start: States = {}
        self.stopped_early_by: str | None = None
        self._loops, self._trainer, self._patches = loops, loops.trainer, patches

    def is_between_epochs(self) -> bool:
        if self.hook.name in (_hooks.TRAIN_START, _hooks.EPOCH_START):
            return bool(self._trainer.current_epoch > 0)
        return self.hook.name in (_hooks.EPOCH_END, _hooks.BETWEEN_EPOCHS)

    def _is_stepping(self) -> bool:
        return self.hook.name not in (_hooks.TRAIN_START, _hooks.EPOCH_START, _hooks.EPOCH_END, _hooks.BETWEEN_EPOCHS)

    def awaiting_step(self) -> list[Optimizer]:
        """The optimizers whose gradients are pending."""
        if not (self._is_stepping() and self._trainer.lightning_module.automatic_optimization):
            return self.unstepped
        if self.hook.name == _hooks.BATCH_START:
            waiting = self._loops.epoch.batch_idx % self._trainer.accumulate_grad_batches != 0
        else:
            waiting = self._loops.accumulating()
        return list(self._trainer.optimizers) if waiting else []

    def _checked_place(self, pending: list[str]) -> str:
        place = self.hook.name
        if self._trainer.sanity_checking:
            raise Inexact(Reason.SAVED_IN_STEP("the sanity check"))
        if place is None or (place == _hooks.TRAIN_START and _hooks.users_own(self._loops, place, pending)):
            raise Inexact(Reason.SAVED_IN_STEP(place or "inside a step, another hook or a signal handler"))
        return place

    def capture(self) -> Captured[Stored]:
        loops, trainer, hook = self._loops, self._trainer, self.hook
        pending = _hooks.after(loops, hook.name, hook.owner) if hook.name in _hooks.HOOKS else []
        place, callbacks = self._checked_place(pending), _hooks.callbacks(trainer)
        batch = loops.batch_being_logged() if self._is_stepping() else None
        sizes = (len(leaf) if leaf.ndim else 1 for leaf in plain.leaves(batch) if isinstance(leaf, torch.Tensor))
        saved_at = {key: loops.step_last_saved(each) for key, each in callbacks.items()}
        state = Stored(
            place=place,
            pending=pending,
            final=self.final,
            finished=self.finished,
            about=self.about,
            progress=loops.progress(),
            logged=loops.logged(next(sizes, None)),
            epoch_start=self.epoch_start if self._is_stepping() or pending else {},
            unstepped=[index for index, each in enumerate(trainer.optimizers) if each in self.unstepped],
            stopped_early_by=self.stopped_early_by,
            saved_at={
                key: trainer.global_step if callbacks[key] is hook.owner else step
                for key, step in saved_at.items()
                if step is not None
            },
        )
        risks = [Reason.TIMED_VALIDATION()] * loops.validates_by_time()
        plateaus = (config.reduce_on_plateau and config.interval == "step" for config in trainer.lr_scheduler_configs)
        if self.final and place == _hooks.BEFORE_VALIDATION and any(plateaus):
            risks.append(Reason.LATE_PLATEAU())
        return Captured(state, self._arguments(pending), risks)

    def _arguments(self, pending: list[str]) -> dict[str, bytes]:
        """The batch and the step's outputs, if what has yet to run needs them."""
        hook, wanted = self.hook, {}
        if hook.name == _hooks.BATCH_START:
            wanted["batch"] = hook.arguments[0]
        elif hook.name == _hooks.BATCH_END:
            for key in pending:  # a callback gets the trainer and the module first
                for method in _hooks.users_own(self._loops, hook.name, [key]):
                    for position, name in enumerate(("outputs", "batch")):
                        if _hooks.reads_argument(method, position + 2 * (key != _hooks.MODULE)):
                            wanted[name] = hook.arguments[position]
        try:
            return {name: tree.encode(value, objects=True) for name, value in wanted.items()}
        except (Error, RecursionError):
            raise Inexact(Reason.BATCH_NEEDED(f"{hook.name} still needs the {' and the '.join(wanted)}")) from None

    def restore(self, saved: Captured[Stored], transaction: Transaction) -> None:
        """The counters are set earlier, since the hooks that run again read them."""
        loops, state = self._loops, saved.state
        transaction.undo.callback(loops.set_logged, loops.logged(None))
        transaction.risks += [Reason.UNMATCHED(f'the logged sum "{key}"') for key in loops.set_logged(state["logged"])]
        transaction.on_commit.append(lambda: self._take_up(state))
        loops.let_logging_change(self._patches)

    def _take_up(self, state: Stored) -> None:
        self.epoch_start = state["epoch_start"]
        self.unstepped = [each for index, each in enumerate(self._trainer.optimizers) if index in state["unstepped"]]
        for key, callback in _hooks.callbacks(self._trainer).items():
            if key in state["saved_at"]:
                self._loops.set_step_last_saved(callback, state["saved_at"][key])
            if key == state["stopped_early_by"]:
                self.stopped_early_by, self._trainer.should_stop = key, True
        if state["place"] in _hooks.VALIDATING:
            self._loops.enter_validation()
