"""Exact resumes for Lightning: `Trainer(callbacks=[RNGCheckpoint()])`. Under `--rng-ckpt` it is added for you."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from .._base.errors import Error
from .._base.patches import assign_item
from . import _choice
from ._adapter import LightningAdapter

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from torch.optim import Optimizer

__all__ = ["RNGCheckpoint"]

_IDLE_HOOKS = ("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_train_batch_end")
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _callback_bases() -> tuple[type, ...]:
    """Each package knows only its own Callback. The ones that are imported are the ones in use."""
    names = [name for name in _PACKAGES if name in sys.modules]
    names = names or [name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    if not names:
        raise Error("RNGCheckpoint needs the package lightning or pytorch_lightning")
    return tuple(importlib.import_module(name).Callback for name in names)


@functools.cache
def _joined(cls: type, bases: tuple[type, ...]) -> type:
    missing = tuple(base for base in bases if not issubclass(cls, base))
    return type(cls.__name__, (cls, *missing), {"__module__": cls.__module__, "declared": cls})


class RNGCheckpoint:
    """Keeps every rank's random state and data position in each checkpoint, and restores them when `fit` resumes.

    It is a Callback of both `lightning` and `pytorch_lightning`. Only the first one in a Trainer does anything.
    """

    _adapter: LightningAdapter | None = None

    def __new__(cls, *_args: object, **_kwargs: object) -> Any:
        bases = _callback_bases()
        with contextlib.suppress(Exception):  # the fit meets it again, and reports it
            _choice.prepare([each.__module__.partition(".callbacks")[0] for each in bases])
        return object.__new__(_joined(vars(cls).get("declared", cls), bases))

    def __reduce__(self) -> Any:
        declared = vars(type(self))["declared"]
        state = {name: value for name, value in vars(self).items() if name not in ("_adapter", *_IDLE_HOOKS)}
        return RNGCheckpoint.__new__, (declared,), state

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        ours = [callback for callback in trainer.callbacks if isinstance(callback, RNGCheckpoint)]
        if not ours or ours[0] is not self:
            return
        if len(ours) > 1:
            trainer.callbacks = [each for each in trainer.callbacks if each is self or each not in ours]
        adapter = self._adapter
        if stage != "fit":
            if adapter and adapter.stops:
                adapter.stops.boundary.step_aside()
            return
        if adapter:
            adapter.end_fit()
            adapter.lasting.close()
        adapter, self._adapter = LightningAdapter(trainer), None
        if adapter.set_up():
            self._adapter = adapter
            for hook in _IDLE_HOOKS:  # Lightning passes over a hook that is not callable, and does not time it
                if not hasattr(vars(type(self))["declared"], hook):
                    assign_item(vars(self), hook, None, adapter.patches)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if adapter := self._adapter:
            with adapter.guard:
                adapter.observer.start()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if (adapter := self._adapter) and adapter.stops:
            with adapter.guard:
                adapter.stops.after_validation_batch()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._adapter and not pl_module.automatic_optimization:
            self._adapter.observer.position.unstepped = list(trainer.optimizers)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._adapter and optimizer in self._adapter.observer.position.unstepped:
            self._adapter.observer.position.unstepped.remove(optimizer)

    def _active(self, trainer: Trainer) -> LightningAdapter | None:
        adapter = self._adapter
        is_ours = adapter and adapter.trainer is trainer and not (adapter.guard.off or adapter.observer.tuning)
        return adapter if is_ours else None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, object]) -> None:
        if adapter := self._active(trainer):
            with adapter.guard:
                adapter.save(checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, object]) -> None:
        if trainer.state.fn == "fit" and (adapter := self._active(trainer)):
            with adapter.guard:
                adapter.load(checkpoint)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._adapter and trainer.state.fn == "fit":
            self._adapter.end_fit(exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._adapter:
            self._adapter.end_fit()
