"""The module, the data module and the callbacks of a fit, as a model's state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from .._base import plain, tensors
from .._session.part import Captured, Transaction
from .._torch.model import state
from .._torch.model.leftovers import Leftovers
from .._torch.model.state import ROOT, ModelState
from .._torch.objects.attributes import Attributes, Stored
from .._torch.objects.walk import Scope
from . import _hooks
from ._compat import Loops
from ._position import LoopPosition

_REPORTERS = """Checkpoint ProgressBar Timer ModelSummary LearningRateMonitor DeviceStatsMonitor ThroughputMonitor
    BasePredictionWriter LearningRateFinder BatchSizeFinder"""


def training_callbacks(loops: Loops) -> dict[str, Any]:
    """Those that can change what is trained, and do not only report it."""
    stock = tuple(getattr(loops.package.callbacks, name, ()) for name in _REPORTERS.split())
    named = _hooks.callbacks(loops.trainer).items()
    return {key: each for key, each in named if not isinstance(each, stock) and not _hooks.is_ours(each)}


@functools.cache
def _lightnings_own(package: Any) -> frozenset[str]:
    bases = (package.LightningModule(), package.LightningDataModule())
    return frozenset({"_hparams_initial", "_hparams_name", *(name for each in bases for name in vars(each))}) - {
        "training"
    }


def roots_of(loops: Loops) -> dict[str, Any]:
    roots = {ROOT: loops.trainer.lightning_module, "datamodule": loops.trainer.datamodule}
    return roots | {f"callbacks[{key}]": each for key, each in training_callbacks(loops).items()}


def attributes_of(loops: Loops, loaders_own: Callable[[], Iterable[Any]]) -> Attributes:
    trainer = loops.trainer

    def scope() -> Scope:
        roots = roots_of(loops)
        others = (each for each in trainer.callbacks if not any(each is root for root in roots.values()))
        avoid = (trainer, trainer.strategy, trainer.precision_plugin, *trainer.loggers, *others, *loaders_own())
        stateful = [name for name, root in roots.items() if name != ROOT and root is not None]
        return Scope(roots, avoid, [roots[ROOT]], _lightnings_own(loops.package), stateful)

    return Attributes(scope, plain.MAX_BYTES)


class LightningModel(ModelState):
    """The loop knows which gradients are pending."""

    def __init__(self, loops: Loops, position: LoopPosition, attributes: Attributes) -> None:
        trainer, module = loops.trainer, loops.trainer.lightning_module
        self.is_own_run = False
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

    def compare_attributes(self, saved: Stored) -> None:
        self.attributes.compare(saved, self.is_own_run)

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
