"""A model in a loop that the user wrote, where only hooks can tell that a backward pass awaits its step."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from ..._session.part import Captured, Transaction
from .. import objects
from . import order
from .leftovers import Leftovers, after_each_step, watched
from .state import ModelState, Stored

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer


def _weakly(method: Callable[[object], None]) -> Callable[[Any], None]:
    reference = weakref.WeakMethod(method)
    return lambda parameter: (reference() or id)(parameter) and None  # type: ignore[return-value]


class TrackedModel(ModelState):
    has_loaded = True  # at a restore, the script has loaded all that it is going to

    def __init__(self, model: Module, replicated: bool) -> None:
        module = model if (ddp := self.find_ddp(model)) is None else ddp.module
        super().__init__(model, module, replicated)
        self.model = model
        self.backward_passes = 0  # a multiple of their number
        self._watched = watched(module)
        self._unstepped = set[int]()
        self._hooks = [each.register_post_accumulate_grad_hook(_weakly(self._accumulated)) for each in self._watched]
        self._stepped_by: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        self._leftovers = Leftovers(self)
        self.on_step: Callable[[], None] = lambda: None
        self._orders: list[order.Order] = []
        after_each_step(self._stepped)

    def close(self) -> None:
        super().close()
        self._leftovers.close()
        for hook in self._hooks:
            hook.remove()

    def _accumulated(self, parameter: Tensor) -> None:
        self._unstepped.add(id(parameter))
        self.backward_passes += 1

    def optimizers(self) -> list[Any]:
        return list(self._stepped_by)

    def restore_order(self, saved: list[order.Order], undo: contextlib.ExitStack) -> None:
        """The program may load its optimizer after the restore."""
        undo.callback(setattr, self, "awaits_first_step", False)
        self._orders, self.awaits_first_step = saved, bool(saved)

    def before_first_step(self, optimizers: list[Optimizer]) -> None:
        self.awaits_first_step = False
        order.restore(self._orders, optimizers, self.parameters(), contextlib.ExitStack())

    def _stepped(self, optimizer: Optimizer) -> None:
        self.buckets.poll()
        own = self._stepped_by.get(optimizer, set())
        if not self._unstepped <= own:
            own = self._stepped_by[optimizer] = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if stepped := self._unstepped & own:
            self._unstepped -= stepped
            self.steps += 1
            self.on_step()

    def pending(self) -> Collection[int]:
        waiting = any(id(each) in self._unstepped and each.grad is not None for each in self._watched)
        return set(map(id, self.parameters().values())) if waiting else ()

    def capture(self) -> Captured[Stored]:
        captured = super().capture()
        captured.state["pending"] = bool(self.pending())
        return captured

    def restore(self, saved: Captured[Stored], transaction: Transaction) -> None:
        super().restore(saved, transaction)
        transaction.risks += objects.forgotten(self.attributes, saved) if self.attributes and self.has_loaded else []
        pending = {id(each) for name, each in self.parameters().items() if f"gradient:{name}" in saved.data}
        pending = pending if saved.state.get("pending", True) else set()
        transaction.on_commit += [self._unstepped.clear, lambda: self._unstepped.update(pending)]
