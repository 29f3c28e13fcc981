"""Every use of a private part of Fabric."""

from __future__ import annotations

from typing import Any

from .._base.versions import Tested


def tested(package: Any) -> Tested:
    return Tested(package.__name__.partition(".")[0])


def is_fabric_loader(loader: Any) -> bool:
    return any(cls.__module__.endswith("fabric.wrappers") for cls in type(loader).__mro__)


def loader_class(wrappers: Any) -> Any:
    return wrappers._FabricDataLoader


def inner_loader(loader: Any) -> Any:
    return loader._dataloader


def set_inner_loader(loader: Any, inner: Any) -> None:
    loader._dataloader = inner


def epochs_begun(loader: Any) -> int:
    """Fabric gives the sampler this number as the next epoch."""
    return int(loader._num_iter_calls)


def set_epochs_begun(loader: Any, count: int) -> None:
    loader._num_iter_calls = count


def outermost_module(model: Any) -> Any:
    """Fabric's wrapper shows the user's module as its own, and hides DDP."""
    return model._forward_module if type(model).__module__.endswith("fabric.wrappers") else model
