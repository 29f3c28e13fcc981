"""Stands between a DataLoader and its sampler, to record the indices and to replay them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..._base.guard import Guard
from ..._base.patches import pickled_as
from .recording import Recording

if TYPE_CHECKING:
    from torch.utils.data import Sampler

_PACKAGES = ("torch", "torchdata", "lightning", "lightning_fabric", "pytorch_lightning", "accelerate", "builtins")


class Indices:
    """The iterator that the loader gets in place of its sampler's."""

    def __init__(self, recording: Recording, source: Iterator[object], first: list[object], guard: Guard) -> None:
        self._recording, self.source, self._first = recording, source, collections.deque(first)
        self._guard = guard
        _forward_state(source, self)

    def __iter__(self) -> Indices:
        return self

    def __next__(self) -> object:
        if self._first:
            return self._first.popleft()
        if self._recording.ended:
            raise StopIteration
        return self._guard.around(self._recording.take, self.source.__next__)


def _forward_state(source: object, target: object) -> None:
    """StatefulDataLoader looks for these, and its own state must stay as it is without us."""
    for name in ("state_dict", "load_state_dict"):
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


class SamplerTap:
    """Stands in for the sampler. An iterator with persistent workers keeps it from epoch to epoch."""

    def __init__(self, sampler: Sampler, has_workers: bool) -> None:
        self.sampler = sampler
        self.idle_calls = int(
            has_workers
        )  # a new iterator with workers asks twice, and draws the workers' seed in between
        self.on_iter: Callable[[], Iterator[Any]] | None = None
        self.on_idle: Callable[[], Iterator[Any]] | None = None
        self.stray = False
        _forward_state(sampler, self)

    def __reduce__(self) -> Any:
        return pickled_as(self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[object]:
        if self.idle_calls:
            self.idle_calls -= 1
            return self.on_idle() if self.on_idle else iter(self.sampler)
        on_iter, self.on_iter, self.on_idle = self.on_iter, None, None  # they would keep the loader in a cycle
        if on_iter is None:
            self.stray = True
            return iter(self.sampler)
        return on_iter()


def is_torchs(sampler: Sampler) -> bool:
    """Whether it draws from the global generators only as it begins, as torch's samplers and their wrappers do."""
    package = type(sampler).__module__.partition(".")[0]
    inner = (getattr(sampler, name) for name in ("sampler", "batch_sampler") if hasattr(sampler, name))
    return package in _PACKAGES and all(map(is_torchs, inner))
