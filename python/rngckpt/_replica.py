"""What one rank's copy of a model holds that the model's `state_dict` leaves out.

That is DDP's bucket layout, gradients that await a step, and buffers that differ from rank 0's.
Outside Lightning the checkpoint is not ours to add to, so the tensors go into the manifest while they are small.
"""

from __future__ import annotations

import functools
import weakref
import zlib
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _tree
from ._ddp import BucketLayout

MAX_BYTES = 64 << 20  # of gradients, and again of buffers, from all ranks together

_WATCHED = 8  # parameters, spread over the model, whose gradients show that a backward pass has run

_listeners: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def _hook_optimizers() -> None:
    def stepped(optimizer: Any, *_: Any) -> None:
        for listener in list(_listeners):
            listener.rng_stepped(optimizer)

    register_optimizer_step_post_hook(stepped)


def after_each_step(listener: Any) -> None:
    """Call `listener.rng_stepped(optimizer)` after any optimizer's step, for as long as the listener lives."""
    _hook_optimizers()
    _listeners.add(listener)


def _checksum(tensor: Any) -> int:
    return zlib.crc32(_tree.tensor_bytes(tensor))


class Replica:
    """Make it before the first backward pass."""

    def __init__(self, model: Any, label: str) -> None:
        self.model, self.label = model, label
        # torch.compile and the frameworks wrap DDP in modules of their own.
        self.ddp = next((m for m in model.modules() if isinstance(m, torch.nn.parallel.DistributedDataParallel)), None)
        self.module = model if self.ddp is None else self.ddp.module
        self.steps = 0
        self._layout = BucketLayout(self.ddp)
        self._checksums = {name: _checksum(buffer) for name, buffer in self._buffers().items()}
        self._unspent: set[int] = set()
        trainable = [each for each in self.module.parameters() if each.requires_grad and each.is_leaf]
        self._watched = trainable[:: len(trainable) // _WATCHED + 1] + trainable[-1:]
        unspent = self._unspent
        self._hooks = [p.register_post_accumulate_grad_hook(lambda p: unspent.add(id(p))) for p in self._watched]
        self._stepped_by: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        after_each_step(self)

    def close(self) -> None:
        self._layout.close()
        for hook in self._hooks:
            hook.remove()

    def rng_stepped(self, optimizer: Any) -> None:
        self._layout.poll()
        if self._unspent - self._stepped_by.get(optimizer, set()):
            self._stepped_by[optimizer] = {id(each) for group in optimizer.param_groups for each in group["params"]}
        if spent := self._unspent & self._stepped_by.get(optimizer, set()):
            self._unspent -= spent
            self.steps += 1

    def _buffers(self) -> dict[str, Any]:
        buffers = self.module.named_buffers() if self.ddp is not None else ()
        return {name: buffer for name, buffer in buffers if _tree.is_dense(buffer)}

    def _gradients(self) -> dict[str, Any]:
        if not any(id(each) in self._unspent and each.grad is not None for each in self._watched):
            return {}
        return {name: each.grad for name, each in self.module.named_parameters() if each.grad is not None}

    def _own_buffers(self, rank: int) -> dict[str, Any]:
        if rank == 0:
            return {}
        return {name: each for name, each in self._buffers().items() if _checksum(each) != self._checksums.get(name)}

    def state(self, rank: int, world_size: int) -> tuple[dict[str, Any], list[str]]:
        """The state, and why it may not resume exactly."""
        doubts = list(self._layout.doubts)
        state = {
            "steps": self.steps,
            "buckets": self._layout.state_dict(),
            "syncs_buffers": getattr(self.ddp, "require_forward_param_sync", None),
        }
        for key, tensors, doubt in (
            ("gradients", self._gradients(), "its gradients await a step; save right after the optimizer's step"),
            ("buffers", self._own_buffers(rank), "its buffers differ by rank; save before validating"),
        ):
            plain = all(each.is_sparse or _tree.is_dense(each) for each in tensors.values())
            fits = sum(each.numel() * each.element_size() for each in tensors.values()) <= MAX_BYTES // world_size
            state[key] = tensors if plain and fits else {}
            # DDP's next forward pass will replace the buffers with rank 0's.
            harmless = key == "buffers" and self.ddp is not None and self.ddp.will_sync_module_buffers()
            doubts += [] if (plain and fits) or harmless else [doubt]
        return state, [f"{self.label}: {doubt}" for doubt in doubts]

    def restore(self, state: dict[str, Any]) -> list[str]:
        """Collective over the model's ranks."""
        self._layout.load_state_dict(state["buckets"])
        self._unspent.clear()
        self.steps = state["steps"]
        doubts = list(self._layout.doubts)
        if self.ddp is not None and state["syncs_buffers"] is not None:
            self.ddp.require_forward_param_sync = state["syncs_buffers"]
        for key, places in (("gradients", dict(self.module.named_parameters())), ("buffers", self._buffers())):
            for name, value in state[key].items():
                place = places.get(name)
                if place is None or place.shape != value.shape:
                    doubts.append(f'"{name}" is gone, or has another shape; resume the model of the save')
                elif key == "buffers":
                    place.detach().copy_(value)
                else:
                    place.grad = value if value.is_sparse else torch.empty_like(place).copy_(value)
                    self._unspent.add(id(place))
        return [f"{self.label}: {doubt}" for doubt in doubts]
