"""Notices a loop that does not clear its gradients between two steps. They are then state, like the weights."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import compat
from .state import ModelState

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

_WATCHED = 8  # parameters, spread over the model


_listeners: list[weakref.WeakMethod[Callable[[Any], None]]] = []


@functools.cache
def _hook_optimizers() -> None:
    def stepped(optimizer: Optimizer, *_: Any) -> None:
        for listener in [each() for each in _listeners]:
            if listener:
                listener(optimizer)

    register_optimizer_step_post_hook(stepped)


def after_each_step(method: Callable[[Any], None]) -> None:
    """Call `method(optimizer)` after any optimizer's step, for as long as its object lives."""
    _hook_optimizers()
    _listeners.append(weakref.WeakMethod(method, _listeners.remove))


def watched(module: Module) -> list[Any]:
    trainable = [each for each in module.parameters() if each.requires_grad and each.is_leaf and not is_lazy(each)]
    return trainable[:: len(trainable) // _WATCHED + 1] + trainable[-1:]


class Leftovers:
    """It sets the model's `keeps_gradients`. Clearing a gradient replaces it, or writes to it once more."""

    def __init__(self, model: ModelState) -> None:
        self._model, model.keeps_gradients = weakref.ref(model), None
        self._has_stepped = False
        self._watched = watched(model.module)[-1:]
        for each in self._watched:
            compat.version(each)  # the hooks have no guard, so it must fail here if it ever does
        self._after_step: tuple[Any, int] | None = None
        self._hooks = [each.register_post_accumulate_grad_hook(self._accumulated) for each in self._watched]
        after_each_step(self._stepped)

    def _stepped(self, optimizer: Optimizer) -> None:
        self._has_stepped = True
        for each in self._watched:
            if each.grad is not None and any(
                each is p for group in optimizer.param_groups for p in reversed(group["params"])
            ):
                self._after_step = weakref.ref(each.grad), compat.version(each.grad)

    def _accumulated(self, parameter: Tensor) -> None:
        before, self._after_step = self._after_step, None
        # FSDP adds to a gradient without counting that as a write.
        is_kept = before and before[0]() is parameter.grad and compat.version(parameter.grad) <= before[1] + 1
        if self._has_stepped and (model := self._model()):
            model.keeps_gradients = bool(model.keeps_gradients or is_kept)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._watched = []
