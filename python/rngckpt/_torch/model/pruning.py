"""The masks that torch.nn.utils.prune has added during training. A checkpoint usually has only the masked weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.nn.utils import prune

from .. import compat

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def pruned(module: Module) -> Iterator[tuple[str, Any, str]]:
    """The full name of each pruned parameter, its layer, and its name there."""
    for path, layer in module.named_modules():
        for name in compat.tables(layer)[1]:
            if name.endswith("_mask") and hasattr(layer, f"{name[:-5]}_orig"):
                yield f"{path}.{name[:-5]}", layer, name[:-5]


def read(layer: Module, name: str) -> list[Any]:
    return [getattr(layer, f"{name}_orig").detach(), getattr(layer, f"{name}_mask")]


def _unprune(layer: Module, name: str, weight: Tensor) -> None:
    prune.remove(layer, name)
    getattr(layer, name).detach().copy_(weight)


def restore(module: Module, full_name: str, saved: list[Any], undo: contextlib.ExitStack) -> None:
    path, _, name = full_name.rpartition(".")
    layer = module.get_submodule(path)
    if not hasattr(layer, f"{name}_orig"):
        before = getattr(layer, name).detach().to("cpu", copy=True)
        prune.custom_from_mask(layer, name, saved[1].to(getattr(layer, name).device))
        undo.callback(_unprune, layer, name, before)
    for present, value in zip(read(layer, name), saved):
        present.copy_(value)
