"""A model in a loop that the user wrote, where only hooks can tell that a backward pass awaits its step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from ..._session.part import Captured, Transaction
from .state import ModelState, Stored

_WATCHED = 8  # parameters, spread over the model, whose gradients show that a backward pass has run

_listeners: list[weakref.WeakMethod[Callable[[Any], None]]] = []


@functools.cache
def _hook_optimizers() -> None:
    def stepped(optimizer: Any, *_: Any) -> None:
        for listener in [each() for each in _listeners]:
            if listener:
                listener(optimizer)

    register_optimizer_step_post_hook(stepped)


def after_each_step(method: Callable[[Any], None]) -> None:
    """Call `method(optimizer)` after any optimizer's step, for as long as its object lives."""
    _hook_optimizers()
    _listeners.append(weakref.WeakMethod(method, _listeners.remove))


class TrackedModel(ModelState):
    def __init__(self, model: Any, replicated: bool) -> None:
        super().__init__(model, replicated)
        self.model = model
        trainable = [each for each in self.module.parameters() if each.requires_grad and each.is_leaf]
        self._watched = trainable[:: len(trainable) // _WATCHED + 1] + trainable[-1:]
        self._unstepped = unstepped = set[int]()
        self._hooks = [p.register_post_accumulate_grad_hook(lambda p: unstepped.add(id(p))) for p in self._watched]
        self._stepped_by: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        after_each_step(self._stepped)

    def close(self) -> None:
        super().close()
        for hook in self._hooks:
            hook.remove()

    def _stepped(self, optimizer: Any) -> None:
        self.buckets.poll()
        if self._unstepped - self._stepped_by.get(optimizer, set()):
            self._stepped_by[optimizer] = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if stepped := self._unstepped & self._stepped_by.get(optimizer, set()):
            self._unstepped -= stepped
            self.steps += 1

    def pending(self) -> Collection[int]:
        waiting = any(id(each) in self._unstepped and each.grad is not None for each in self._watched)
        return set(map(id, self.module.parameters())) if waiting else ()

    def restore(self, saved: Captured[Stored], transaction: Transaction) -> None:
        super().restore(saved, transaction)
        pending = {id(each) for name, each in self.module.named_parameters() if f"gradient:{name}" in saved.data}
        transaction.on_commit += [self._unstepped.clear, lambda: self._unstepped.update(pending)]
