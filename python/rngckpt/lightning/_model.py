"""The module, the data module and the callbacks of a fit, as a model's state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

import torch

from .._base import plain, tensors
from .._base.guard import theirs
from .._session.part import Captured, Transaction
from .._state import borders
from .._state.changes import Objects
from .._state.walk import Scope
from .._torch import objects
from .._torch.model import state
from .._torch.model.leftovers import Leftovers
from .._torch.model.state import ModelState
from .._torch.objects import ROOT
from . import _hooks
from ._compat import Loops
from ._position import LoopPosition

if TYPE_CHECKING:
    from types import ModuleType


def training_callbacks(loops: Loops) -> dict[str, Any]:
    """Those that can change what is trained, and do not only report it."""
    named, stock = _hooks.callbacks(loops.trainer).items(), loops.reporter_classes()
    return {key: each for key, each in named if not isinstance(each, stock) and not _hooks.is_ours(each)}


def _extended_reporters(loops: Loops) -> dict[str, Any]:
    """What the user adds to a class that only reports may do more."""
    named, stock = _hooks.callbacks(loops.trainer).items(), loops.reporter_classes()
    return {
        key: each
        for key, each in named
        if isinstance(each, stock) and borders.package(type(each).__module__) not in borders.FRAMEWORKS
    }


@functools.cache
def _lightnings_own(package: ModuleType) -> frozenset[str]:
    bases = (package.LightningModule(), package.LightningDataModule())
    names = {"_hparams_initial", "_hparams_name", *(name for each in bases for name in vars(each))}
    return frozenset(names - vars(torch.nn.Module()).keys())


def roots_of(loops: Loops) -> dict[str, Any]:
    roots = {ROOT: loops.trainer.lightning_module, "datamodule": loops.trainer.datamodule}
    callbacks = training_callbacks(loops) | _extended_reporters(loops)
    return roots | {f"callbacks[{key}]": each for key, each in callbacks.items()}


def attributes_of(loops: Loops, loaders_own: Callable[[], Iterable[Any]]) -> Objects:
    trainer = loops.trainer

    def scope() -> Scope:
        roots = roots_of(loops)
        hidden = {
            id(vars(each)): _lightnings_own(loops.package)
            for each in (roots[ROOT], roots["datamodule"])
            if each is not None
        }
        hidden |= {id(vars(each)): borders.frameworks_names(type(each)) for each in _extended_reporters(loops).values()}
        others = (each for each in trainer.callbacks if not any(each is root for root in roots.values()))
        avoid = (trainer, trainer.strategy, trainer.precision_plugin, *trainer.loggers, *others, *loaders_own())
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        optimizing = objects.optimizing(trainer.optimizers, schedulers)
        return objects.scope({**roots, **optimizing.roots}, [roots[ROOT]], avoid, {**hidden, **optimizing.hidden})

    def in_state_dicts() -> set[int]:
        owners = (each for name, each in roots_of(loops).items() if name != ROOT and each is not None)
        held = (leaf for each in owners for leaf in plain.leaves(theirs(each.state_dict)) if tensors.is_dense(leaf))
        return {each.untyped_storage().data_ptr() for each in held if tensors.has_address(each)}

    found = Objects(scope, seed=torch.initial_seed())
    found.elsewhere = in_state_dicts
    return found


class LightningModel(ModelState):
    """The loop knows which gradients are pending."""

    def __init__(self, loops: Loops, position: LoopPosition, attributes: Objects) -> None:
        trainer, module = loops.trainer, loops.trainer.lightning_module
        self._loops, self._position = loops, position
        super().__init__(trainer.strategy.model, module, trainer.world_size > 1, attributes)
        stock = loops.package.LightningModule.optimizer_zero_grad
        clears = module.automatic_optimization and type(module).optimizer_zero_grad is stock
        self._leftovers = None if clears else Leftovers(self)

    def close(self) -> None:
        super().close()
        if self._leftovers:
            self._leftovers.close()

    def pending(self) -> Collection[int]:
        optimizers = self.optimizers() if self._loops.will_reuse_gradients() else self._position.awaiting_step()
        return {id(each) for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}

    def optimizers(self) -> list[Any]:
        return list(self._loops.trainer.optimizers)

    def roots(self) -> dict[str, Any]:
        return roots_of(self._loops)

    def capture(self) -> Captured[state.Stored]:
        captured = super().capture()
        captured.state["rewound"] = [live.data_ptr() == first.data_ptr() for live, first in self._tickets()]
        return captured

    def restore(self, saved: Captured[state.Stored], transaction: Transaction) -> None:
        super().restore(saved, transaction)
        for (live, first), rewound in zip(self._tickets(), saved.state.get("rewound", ())):
            if rewound:
                transaction.undo.callback(setattr, first, "data", first.data)
                first.data = live.data

    def _tickets(self) -> list[tuple[Any, Any]]:
        return [pair for pair in self._loops.lottery_tickets() if all(map(tensors.is_dense, pair))]

    def modes(self) -> dict[str, bool]:
        validating = self._position.hook.name in _hooks.VALIDATING
        return self._loops.modes_before_validation() if validating else super().modes()
