"""The DataLoaders inside a wrapper, such as timm's PrefetchLoader, WebLoader or MONAI's ThreadDataLoader."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ..._base import plain

_DEPTH = 3


def loaders_in(thing: object, depth: int = 0) -> Iterator[torch.utils.data.DataLoader]:
    """A subclass of DataLoader with an `__iter__` of its own is its own inner loader."""
    if isinstance(thing, torch.utils.data.DataLoader):
        yield thing
    elif depth < _DEPTH and not isinstance(thing, torch.nn.Module):
        if isinstance(thing, (list, tuple, dict)):
            parts = list(thing.values() if isinstance(thing, dict) else thing) if len(thing) <= 64 else []
        else:
            parts = list(plain.attributes(thing).values()) if hasattr(type(thing), "__iter__") else []
        for part in parts:
            yield from loaders_in(part, depth + 1)
