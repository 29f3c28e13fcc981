"""One pass over a loader, and the three ways back into the middle of it.

Indexed   A map-style dataset. The sampler is run again and the workers get their states; no sample is loaded.
Replayed  Any iterable. It is run again from the start of the pass.
Stateful  A loader that keeps its own position, through `state_dict` and `load_state_dict`.

A pass holds no reference to the loader's iterator, so workers end when they would without it.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any

from . import _torch_private, _tree
from ._generators import States
from ._holders import Generators
from ._recording import Recording
from ._workers import OWN_STATE, Crew, Skip

Make = Callable[[], Iterator[Any]]


class Pass:
    way = ""

    def __init__(self, loader: Any, generators: Generators, crew: Crew | None, back: int) -> None:
        self.loader = loader
        self.generators = generators
        self.crew = crew
        self.used = 0
        self.skipped = 0  # how many of the used batches these workers never loaded
        self.ended = False
        self.exact = True
        self.workers: int = getattr(loader, "num_workers", 0) if _torch_private.is_standard_loader(loader) else 0
        self.ahead: int = self.workers and self.workers * loader.prefetch_factor

    def start(self, make: Make) -> Iterator[Any]:
        return make()

    def take(self, iterator: Iterator[Any], now: States | None) -> Any:
        return next(iterator)

    def sent(self) -> int:
        """How many fetches the workers have been asked for, unless one has run out."""
        return self.used - self.skipped + self.ahead

    def draws_here(self) -> bool:
        """Whether taking a batch can draw from this process's generators."""
        return True

    def cursor(self) -> Any:
        """The present position, cheaply, for a later `state`."""
        return self.used

    def state(self, used: int, cursor: Any) -> dict[str, Any]:
        raise NotImplementedError

    def resume(self, state: dict[str, Any], make: Make) -> Iterator[Any]:
        raise NotImplementedError


class _Indices:
    """The iterator that the loader gets in place of its sampler's."""

    def __init__(self, recording: Recording, source: Iterator[Any], first: list[Any]) -> None:
        self._recording, self._source, self._first = recording, source, collections.deque(first)
        _forward_state(source, self)

    def __iter__(self) -> _Indices:
        return self

    def __next__(self) -> Any:
        if self._first:
            return self._first.popleft()
        if self._recording.ended:
            raise StopIteration
        return self._recording.take(self._source)


def _forward_state(source: Any, target: Any) -> None:
    """StatefulDataLoader looks for these, and its own state must stay as it is without us."""
    for name in ("state_dict", "load_state_dict"):
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


class SamplerTap:
    """Stands in for the sampler. An iterator with persistent workers keeps it from pass to pass."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.idle_calls = 0  # a new iterator with workers asks twice, and draws the workers' seed in between
        self.on_iter: Callable[[Any], Iterator[Any]] | None = None
        self.stray = False
        _forward_state(sampler, self)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        if self.idle_calls:
            self.idle_calls -= 1
            return iter(self.sampler)
        on_iter, self.on_iter = self.on_iter, None
        if on_iter is None:
            self.stray = True
            return iter(self.sampler)
        return on_iter(self.sampler)


def _is_torchs(sampler: Any) -> bool:
    """Whether it draws from the global generators only as it begins, as torch's samplers and their wrappers do."""
    package = type(sampler).__module__.partition(".")[0]
    if package not in ("torch", "torchdata", "lightning", "lightning_fabric", "pytorch_lightning", "builtins"):
        return False
    return not hasattr(sampler, "sampler") or _is_torchs(sampler.sampler)


class Indexed(Pass):
    way = "indexed"
    tap: SamplerTap
    rewind: States | None = None  # set as the sampler begins, to undo the draw of a seed for reborn workers

    def __init__(self, loader: Any, generators: Generators, crew: Crew | None, back: int) -> None:
        super().__init__(loader, generators, crew, back)
        watched = None
        if _is_torchs(loader.sampler if loader.batch_sampler is None else loader.batch_sampler):
            watched = [name for name in generators.held() if name.endswith("generator")]
        self._recording = Recording(generators, watched, self.ahead + back, indices=True)

    def start(self, make: Make) -> Iterator[Any]:
        def on_iter(sampler: Any) -> Iterator[Any]:
            self.generators.write(self.rewind or {})
            return _Indices(self._recording, self._recording.start(lambda: iter(sampler)), [])

        self.tap.on_iter = on_iter
        return make()

    def sent(self) -> int:
        return self._recording.count - self.skipped

    def cursor(self) -> Any:
        return self._recording.count, self._recording.ended

    def state(self, used: int, cursor: Any) -> dict[str, Any]:
        drawn, ended = cursor
        fetches = [
            len(range(self.skipped + (w - self.skipped) % self.workers, used, self.workers))
            for w in range(self.workers)
        ]
        return {
            "sampler": self._recording.state(drawn),
            "sampler_ended": ended,
            "workers": self.crew.states(fetches) if self.crew else None,
        }

    def resume(self, state: dict[str, Any], make: Make) -> Iterator[Any]:
        self.skipped = self.used
        turn = self.used % self.workers if self.workers else 0

        def on_iter(sampler: Any) -> Iterator[Any]:
            source, recent, self.exact = self._recording.replay(state["sampler"], lambda: iter(sampler))
            self._recording.ended |= state["sampler_ended"]
            prefetched = recent[max(len(recent) - (self._recording.count - self.used), 0) :]
            return _Indices(self._recording, source, [Skip()] * turn + prefetched)

        self.tap.on_iter = on_iter
        iterator = make()
        for _ in range(turn):
            next(iterator)
        return iterator


class Replayed(Pass):
    way = "replayed"
    label = "a loader"

    def __init__(self, loader: Any, generators: Generators, crew: Crew | None, back: int) -> None:
        super().__init__(loader, generators, crew, back)
        self._recording = Recording(generators, [] if self.workers else None, back, indices=False)

    def start(self, make: Make) -> Iterator[Any]:
        return self._recording.start(make)

    def take(self, iterator: Iterator[Any], now: States | None) -> Any:
        return self._recording.take(iterator, now)

    def draws_here(self) -> bool:
        return not self.workers

    def state(self, used: int, cursor: Any) -> dict[str, Any]:
        workers = self.crew.states([0] * self.workers) if self.crew else None
        return {"batches": self._recording.state(used), "workers": workers}

    def resume(self, state: dict[str, Any], make: Make) -> Iterator[Any]:
        iterator, _, self.exact = self._recording.replay(state["batches"], make, self.label)
        return iterator


class Stateful(Replayed):
    """A StatefulDataLoader shows only by its state whether its dataset keeps a position. If not, it is replayed."""

    way = "stateful"

    def __init__(self, loader: Any, generators: Generators, crew: Crew | None, back: int) -> None:
        super().__init__(loader, generators, crew, back)
        self._fetches = [0] * self.workers
        self._keeps_position = True

    def start(self, make: Make) -> Iterator[Any]:
        iterator = super().start(make)
        if _torch_private.is_stateful_loader(self.loader):
            self._keeps_position = _torch_private.holds_dataset_state(self.loader.state_dict())
        return iterator

    def take(self, iterator: Iterator[Any], now: States | None) -> Any:
        if not self._keeps_position:
            return super().take(iterator, now)
        batch = next(iterator)
        if self.workers:
            self._fetches[_torch_private.last_worker(iterator)] += 1
        return batch

    def cursor(self) -> Any:
        return (_tree.encode(self.loader.state_dict()), list(self._fetches)) if self._keeps_position else None

    def state(self, used: int, cursor: Any) -> dict[str, Any]:
        if cursor is None:
            return super().state(used, cursor)
        workers = self.crew.states(cursor[1]) if self.crew else []
        # The loader's state has the dataset's, which must not be loaded twice.
        workers = [states and {name: s for name, s in states.items() if name != OWN_STATE} for states in workers]
        return {"own": cursor[0], "workers": workers or None}

    def resume(self, state: dict[str, Any], make: Make) -> Iterator[Any]:
        self._keeps_position = "own" in state
        if not self._keeps_position:
            return super().resume(state, make)
        self.skipped = self.used
        self.loader.load_state_dict(_tree.decode(state["own"]))
        return make()
