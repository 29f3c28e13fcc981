"""The models of a plain loop. They are found from its optimizers, and let go with them."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from .._session.part import Captured
from .._torch import compat
from .._torch.model.buckets import BucketLayout
from .._torch.model.state import Stored
from .._torch.model.tracked import TrackedModel

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.nn.parallel import DistributedDataParallel
    from torch.optim import Optimizer


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _outermost_modules() -> Iterator[torch.nn.Module]:
    """Those that no other holds."""
    things = gc.get_objects()
    classes = {cls for cls in set(map(type, things)) if issubclass(cls, torch.nn.Module)}
    layers = [each for each in things if type(each) in classes and compat.is_made(each)]
    inner = {id(child) for layer in layers for child in compat.tables(layer)[0].values()}
    return (each for each in layers if id(each) not in inner)


def outermost(parameters: list[Tensor]) -> list[Any]:
    """The modules that hold these parameters, without wrappers. It searches the whole heap."""
    order = {id(each): index for index, each in enumerate(parameters)}
    found = []
    for layer in _outermost_modules():
        while (wrapped := compat.inner_module(layer)) is not None:
            layer = wrapped
        if held := {id(each) for each in torch.nn.Module.parameters(layer)} & order.keys():
            found.append((held, layer))
    roots, left = [], set(order)
    for held, layer in sorted(found, key=lambda pair: (-len(pair[0]), min(map(order.__getitem__, pair[0])))):
        if held & left:
            roots.append(layer)
            left -= held
    return roots


def holder_of(tensors: list[Tensor]) -> Any:
    """A module for what an optimizer has outside any."""
    holder = torch.nn.Module()
    compat.tables(holder)[2].update({f"tensor {index}": each for index, each in enumerate(tensors)})
    return holder


class Replica:
    """A DDP, held weakly. It may be made before or after its optimizer."""

    def __init__(self, ddp: DistributedDataParallel, on_end: Callable[[Replica], None]) -> None:
        self.buckets = BucketLayout(weakref.proxy(ddp))
        self.ddp = weakref.ref(ddp)
        self.size: int = ddp.process_group.size()
        self.synced = {id(layer) for layer in ddp.module.modules() if ddp.broadcast_buffers}
        weakref.finalize(ddp, on_end, self).atexit = False  # type: ignore[misc]


class FoundModel(TrackedModel):
    """The buckets are a `Replica`'s, and so is the knowledge of which buffers DDP takes from rank 0."""

    has_loaded = False

    def __init__(self, module: Module, replicas: list[Replica]) -> None:
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # its optimizers
        self.with_modes = True  # not at a save, after which the script sets them itself
        self._replicas = replicas
        super().__init__(module, False)

    @staticmethod
    def find_ddp(model: Module) -> Any:
        return None

    def optimizers(self) -> list[Any]:
        return list(self.users)

    def modes(self) -> dict[str, bool]:
        return super().modes() if self.with_modes else {}

    def _is_replica(self) -> bool:
        layers = set(map(id, self.module.modules()))
        return any(layers & each.synced for each in self._replicas)

    def checked_buffers(self) -> dict[str, Any]:
        return {} if self._is_replica() and torch.distributed.get_rank() else super().checked_buffers()

    def capture(self) -> Captured[Stored]:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._replicated = distributed and not self._is_replica() and bool(self._shards or torch.distributed.get_rank())
        return super().capture()
