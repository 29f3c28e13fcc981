"""The loaders that a plain loop iterates, under labels that a later process gives them too."""

from __future__ import annotations

import inspect
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from torch.utils.data import DataLoader

from .._torch import compat
from .._torch.data.source import length
from .._torch.data.tracked import Position
from .._torch.data.tracker import Tracker, Wrapper, begun_early
from .training import Training


def _signature(loader: DataLoader) -> str:
    dataset, sampler = getattr(loader, "dataset", None), getattr(loader, "sampler", None)
    size = length(dataset) if hasattr(type(dataset), "__len__") and not hasattr(type(dataset), "__iter__") else None
    return f"{type(dataset).__name__}{'' if size is None else f'[{size}]'} with {type(sampler).__name__}"


class Listener(Protocol):
    is_busy: bool

    def is_listening(self) -> bool: ...

    def before_fetch(self, fetching: Fetching) -> None: ...

    def on_last_batch(self, position: Position) -> None: ...


class Followed:
    """It fills the loop's `loaders`, and keeps none of them alive."""

    def __init__(self, loop: Training, listener: Listener, avoid: Iterable[object]) -> None:
        self._loop, self._listener, self._avoid = loop, listener, avoid
        self._positions: dict[int, Position] = {}
        self._skips: weakref.WeakKeyDictionary[Any, tuple[Any, int]] = weakref.WeakKeyDictionary()
        self._within: weakref.WeakSet[Any] = weakref.WeakSet()

    def position(self, loader: DataLoader, kind: type[Position] | None) -> Position:
        if id(loader) not in self._positions:
            name = f"the loader of {_signature(loader)}"
            labels = (name + f" #{number}" * (number > 1) for number in itertools.count(1))
            label = next(each for each in labels if each not in self._loop.loaders)
            self._follow((kind or Position).__new__(kind or Position), loader, label)
        return self._positions[id(loader)]

    def _follow(self, position: Position, loader: DataLoader, label: str) -> None:
        own_iter = compat.own_iter(loader) if type(position) is Position else inspect.unwrap(type(loader).__iter__)
        position.__init__(loader, label, self._loop, self._avoid, own_iter)  # type: ignore[misc]
        self._positions[id(loader)] = self._loop.loaders[label] = position
        weakref.finalize(loader, self._forget, id(loader)).atexit = False  # type: ignore[misc]

    def fetching(self, loader: DataLoader, position: Position, source: Iterator[object]) -> Fetching:
        return Fetching(self._listener, loader, position, source)

    def positions(self) -> list[Position]:
        return [each for each in self._loop.loaders.values() if each.loader is not None]

    def position_of(self, loader: object) -> Position | None:
        return self._positions.get(id(loader))

    def take_up(self, positions: list[tuple[Position, object, str]]) -> None:
        self._loop.loaders = {}
        for position, loader, label in positions:
            if id(loader) not in self._positions:
                self._follow(position, loader, label)
            self._loop.loaders[label], position.label = position, label

    def _forget(self, key: int) -> None:
        """The collector may call it at any time, so the dictionary is replaced and not changed."""
        gone = self._positions.pop(key)
        self._loop.loaders = {label: each for label, each in self._loop.loaders.items() if each is not gone}

    # ---- Scripts that find their own way back into an epoch.

    def note_skip(self, rest: DataLoader, whole: DataLoader, count: int) -> None:
        if type(rest) is type(whole):
            self._skips[rest] = whole, count

    def skipped_from(self, loader: DataLoader) -> tuple[object, int | None]:
        """The loader of which this is the rest, and how many batches it leaves out."""
        return self._skips.get(loader, (loader, None))

    def note_own_state(self, loader: DataLoader, within_epoch: bool) -> None:
        (self._within.add if within_epoch else self._within.discard)(loader)
        if tracker := self._tracker(loader):
            tracker.reset()

    def takes_up_own_state(self, position: Position) -> bool:
        """True once, after the script has loaded a state from within an epoch."""
        found = position.tracker.loader in self._within
        self._within.discard(position.tracker.loader)
        return found

    def _tracker(self, loader: DataLoader) -> Tracker | None:
        trackers = (each.tracker for each in self._positions.values() if each.tracker.loader is loader)
        return next(trackers, begun_early.get(loader))

    def begin_early(self, loader: DataLoader) -> None:
        tracker = self._tracker(loader)
        if tracker is None:
            tracker = begun_early[loader] = Tracker(
                loader, guard=self._loop.guard, back=1, avoid=self._avoid, base=True
            )
        tracker.begin_early()


class Fetching(Wrapper):
    """The iterator that the script gets. A resume may change its `source` once the script has skipped its batches."""

    def __init__(self, loop: Listener, loader: DataLoader, position: Position, source: Iterator[object]) -> None:
        self.position, self.source = position, source
        self.calls = 0
        self.is_over = False
        self._loop, self._loader = loop, loader

    def __iter__(self) -> Fetching:
        return self

    def __next__(self) -> object:
        loop = self._loop
        if not loop.is_listening():
            return next(self.source)
        self.calls += 1
        loop.before_fetch(self)
        loop.is_busy = True  # a dataset may iterate a loader of its own
        try:
            return next(self.source)
        except StopIteration:
            loop.is_busy = False
            if not self.is_over:
                self.is_over = True
                loop.on_last_batch(self.position)
            raise
        finally:
            loop.is_busy = False

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> object:
        """Those of the loader's own iterator."""
        inner: Any = vars(self).get("source")
        while type(inner).__module__.startswith("rngckpt"):
            inner = inner.iterator
        return getattr(inner, name)
