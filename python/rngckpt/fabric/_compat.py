"""Every use of a private part of Fabric."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._base.versions import Tested

if TYPE_CHECKING:
    from types import ModuleType

    from torch.nn import Module
    from torch.utils.data import DataLoader


def tested(package: ModuleType) -> Tested:
    return Tested(package.__name__.partition(".")[0])


def is_fabric_loader(loader: DataLoader) -> bool:
    return any(cls.__module__.endswith("fabric.wrappers") for cls in type(loader).__mro__)


def loader_class(wrappers: ModuleType) -> Any:
    return wrappers._FabricDataLoader


def inner_loader(loader: DataLoader) -> object:
    return loader._dataloader


def set_inner_loader(loader: DataLoader, inner: object) -> None:
    loader._dataloader = inner


def epochs_begun(loader: DataLoader) -> int:
    """Fabric gives the sampler this number as the next epoch."""
    return int(loader._num_iter_calls)


def set_epochs_begun(loader: DataLoader, count: int) -> None:
    loader._num_iter_calls = count


def outermost_module(model: Module) -> object:
    """Fabric's wrapper shows the user's module as its own, and hides DDP."""
    return model._forward_module if type(model).__module__.endswith("fabric.wrappers") else model
