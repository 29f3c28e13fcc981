"""Exact resumes for Lightning: `Trainer(callbacks=[RNGCheckpoint()])`. Under `--rng-ckpt` it is added for you."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from typing import Any

from .._messages import Error, WarnOnce
from . import _private, _requeue
from ._keeper import Keeper

__all__ = ["RNGCheckpoint"]

_IDLE_HOOKS = ("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_train_batch_end")
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_warn_once = WarnOnce()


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


def _unsupported(trainer: Any) -> str | None:
    strategies = _private.package_of(trainer).strategies
    strategy = trainer.strategy
    known = isinstance(strategy, (strategies.SingleDeviceStrategy, strategies.DDPStrategy))
    if not known or isinstance(strategy, strategies.DeepSpeedStrategy) or "XLA" in type(strategy).__name__:
        return f"{type(strategy).__name__} is not supported; use DDP or a single device"
    if strategy.root_device.type not in ("cpu", "cuda"):
        return f"the generator of {strategy.root_device.type} devices is not supported; use the CPU or CUDA"
    return None


class _Recorder:
    """Stands in for `strategy.save_checkpoint`, since no hook is told a checkpoint's path. It can be pickled."""

    def __init__(self, strategy: Any, callback: RNGCheckpoint) -> None:
        self.strategy, self.callback = strategy, callback
        before = vars(strategy).get("save_checkpoint")
        self.before: Any = before.before if isinstance(before, _Recorder) else before

    def __call__(self, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        if self.callback._keeper:
            self.callback._keeper.record(filepath)
        save = self.before or functools.partial(type(self.strategy).save_checkpoint, self.strategy)
        save(checkpoint, filepath, *args, **kwargs)


class RNGCheckpoint:
    """Keeps every rank's random state and data position in each checkpoint, and restores them when `fit` resumes.

    It is a Callback of both `lightning` and `pytorch_lightning`. Only the first one in a Trainer does anything.
    """

    _keeper: Keeper | None = None

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Any:
        return object.__new__(_joined(vars(cls).get("declared", cls), _callback_bases()))

    def __reduce__(self) -> Any:
        declared = vars(type(self))["declared"]
        state = {name: value for name, value in vars(self).items() if name not in ("_keeper", *_IDLE_HOOKS)}
        return RNGCheckpoint.__new__, (declared,), state

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        ours = [callback for callback in trainer.callbacks if isinstance(callback, RNGCheckpoint)]
        if not ours or ours[0] is not self:
            return
        if len(ours) > 1:
            trainer.callbacks = [each for each in trainer.callbacks if each is self or each not in ours]
        if stage != "fit":
            if self._keeper:
                _requeue.step_aside(self._keeper.run.loops)
            return
        self._close()
        self._keeper = None
        try:
            if reason := _unsupported(trainer):
                raise Error(reason)
            self._keeper = Keeper(trainer, self)
        except Error as error:
            if trainer.is_global_zero:
                _warn_once(f"random states will be neither saved nor restored: {error}")
            return
        for hook in _IDLE_HOOKS:  # Lightning passes over a hook that is not callable, and does not time it
            if not hasattr(vars(type(self))["declared"], hook):
                self._keeper.run.patches.set(self, hook, None)
        vars(trainer.strategy)["save_checkpoint"] = _Recorder(trainer.strategy, self)

    def _close(self) -> None:
        if self._keeper:
            self._keeper.close()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._keeper:
            self._keeper.start()

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._keeper:
            self._keeper.run.after_validation_batch()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._keeper and not pl_module.automatic_optimization:
            self._keeper.run.unspent = list(trainer.optimizers)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._keeper and optimizer in self._keeper.run.unspent:
            self._keeper.run.unspent.remove(optimizer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._keeper and self._keeper.trainer is trainer and not _private.called_by_tuner():
            self._keeper.save(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._keeper and trainer.state.fn == "fit" and not _private.called_by_tuner():
            self._keeper.load(checkpoint)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._keeper and trainer.state.fn == "fit":
            self._keeper.interrupt(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()
