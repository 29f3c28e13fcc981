"""One epoch of a loader, and the three strategies for getting back into the middle of it.

Indexed   A map-style dataset. The sampler is run again and the workers get their states; no sample is loaded.
Replayed  Any iterable. It is run again from the start of the epoch.
Stateful  A loader that keeps its own position, through `state_dict` and `load_state_dict`.

An epoch holds no reference to the loader's iterator, so workers end when they would without it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..._base import tree
from ..._base.errors import Error
from ..._base.guard import theirs
from ..._base.risks import Reason, Risk
from ..._generators import kinds
from ..._generators.registry import has_own_state, load_own_state, own_state
from ..._native.context import States
from .. import compat
from . import stored
from .recording import Recording, fingerprint
from .sampler import Indices, SamplerTap, is_torchs
from .source import Source
from .workers import OWN_STATE, Skip, WorkerStates

_REPLAYED_BATCHES = 10_000  # the most that are replayed in place of a state which leaves out a shuffle buffer

Make = Callable[[], Iterator[Any]]


class Moment(NamedTuple):
    """Just before a call of `next`."""

    used: int
    cursor: Any
    generators: States


class Epoch:
    strategy = ""
    follows_new_workers = True  # and not only persistent ones
    needs_own_states = False  # within an epoch, besides its own state

    def __init__(self, source: Source, workers: WorkerStates) -> None:
        self.source, self.workers = source, workers
        self.used = 0
        self.skipped = 0  # how many of the used batches these workers never loaded
        self.ended = False
        self.exact = True
        self.history: collections.deque[Moment | Error] = collections.deque(maxlen=source.back)
        self.ahead: int = source.workers and source.workers * source.loader.prefetch_factor

    def start(self, make: Make, rewind: States | None = None) -> Iterator[Any]:
        """`rewind` undoes what `make` draws for persistent workers that the run which saved had already."""
        raise NotImplementedError

    def take(self, fetch: Callable[[], object], iterator: Iterator[object], now: States | None) -> object:
        return fetch()

    def next(self, fetch: Callable[[], object], iterator: Iterator[object]) -> Any:
        now = None
        if self.source.back:
            if self.used == 1:  # datasets make their generators at first use
                self.source.generators.refresh()
            now = self.source.generators.read(self.drawn_from())
            try:
                self.history.append(Moment(self.used, self.cursor(), now))
            except Error as error:  # training goes on, and a save reports it
                self.history.append(error)
        try:
            batch = self.take(fetch, iterator, now)
        except StopIteration:
            self.ended = True
            raise
        self.used += 1
        return batch

    def moments(self, back: int) -> list[Moment]:
        moments = []
        for moment in list(self.history)[-back:] if back else ():
            if isinstance(moment, Error):
                raise moment
            moments.append(moment)
        return moments

    def sent(self) -> int:
        """How many fetches the workers have been asked for, unless one has run out."""
        return self.used - self.skipped + self.ahead

    def drawn_from(self) -> list[str] | None:
        """The generators of this process that taking the next batch can draw from. None means any."""
        return None

    def leave(self) -> list[Risk] | None:
        """The risks of taking no more batches, or None if the position matters even then."""
        return []

    def risks(self) -> list[Risk]:
        return []

    def cursor(self) -> Any:
        """The present position, cheaply, for a later `state`."""
        return self.used

    def state(self, used: int, cursor: object) -> stored.Epoch:
        raise NotImplementedError

    def resume(self, state: stored.Epoch, make: Make) -> Iterator[object]:
        raise NotImplementedError

    def inner(self, iterator: Iterator[object]) -> object:
        """For a snapshot: the objects that hold the position, as far as they are in this process."""
        return None

    def thaw(self, state: stored.Epoch, inner: object, make: Make) -> Iterator[Any]:
        """As `resume`, once those have been restored."""
        return self.resume(state, make)

    def instead(self, state: stored.Epoch, again: list[object]) -> stored.Epoch | None:
        """Another state to resume from, if the batches that were fetched `again` show that this one was wrong."""
        return None


class Indexed(Epoch):
    strategy = "indexed"
    needs_own_states = True

    def __init__(self, source: Source, workers: WorkerStates) -> None:
        super().__init__(source, workers)
        sampler = getattr(source.loader, source.sampler_attribute)
        found = source.generators.found()
        self._watched = [name for name in found if name.endswith("generator")] if is_torchs(sampler) else None
        self._recording = Recording(source.generators, self._watched, self.ahead + source.back, indices=True)
        self._tap = workers.substitutes.setdefault(source.sampler_attribute, SamplerTap(sampler, bool(source.workers)))
        self._iterate_sampler: Make = functools.partial(theirs, iter, self._tap.sampler)
        self._source_of_indices: Iterator[Any] = iter(())

    def start(self, make: Make, rewind: States | None = None) -> Iterator[Any]:
        def on_iter(iterate: Make) -> Iterator[object]:
            self.source.generators.write(rewind or {})
            return self._indices(self._recording.start(iterate), [])

        self._tap.on_idle = self._idle
        self._tap.on_iter = lambda: self.source.guard.around(on_iter, self._iterate_sampler)
        return make()

    def _indices(self, source: Iterator[object], first: list[object]) -> Indices:
        self._source_of_indices = source
        return Indices(self._recording, source, first, self.source.guard)

    def _idle(self) -> Iterator[object]:
        unused = self._iterate_sampler()
        self.workers.at_seed = self.source.generators.read()
        return unused

    def drawn_from(self) -> list[str] | None:
        return self._watched if self.source.workers and self._recording.count else None

    def sent(self) -> int:
        return self._recording.count - self.skipped

    def risks(self) -> list[Risk]:
        return [Reason.SHARED_WORKERS(self.source.label)] * (self._tap.stray and self.source.persistent)

    def cursor(self) -> Any:
        return self._recording.count, self._recording.ended

    def state(self, used: int, cursor: Any) -> stored.Epoch:
        (drawn, ended), count = cursor, self.source.workers
        fetches = [len(range(self.skipped + (w - self.skipped) % count, used, count)) for w in range(count)]
        return {
            "sampler": self._recording.state(drawn),
            "sampler_ended": ended,
            "workers": self.workers.states(fetches),
        }

    def resume(self, state: stored.Epoch, make: Make) -> Iterator[object]:
        def replay() -> tuple[Iterator[object], list[object]]:
            indices, recent, self.exact = self._recording.replay(state["sampler"], self._iterate_sampler)
            return indices, recent

        self._tap.on_idle = self._idle
        return self._enter(state, make, replay)

    def inner(self, iterator: Iterator[object]) -> object:
        return self._source_of_indices, self._recording.latest()

    def thaw(self, state: stored.Epoch, inner: Any, make: Make) -> Iterator[Any]:
        """The sampler is not asked again, since that may change it."""

        def idle() -> Iterator[object]:
            self.source.generators.write(self.workers.at_seed)
            return iter(())

        self._recording.adopt(state["sampler"], inner[1])
        self._tap.on_idle = idle
        return self._enter(state, make, lambda: inner)

    def _enter(
        self, state: stored.Epoch, make: Make, find: Callable[[], tuple[Iterator[object], list[object]]]
    ) -> Iterator[Any]:
        """`find` gives the sampler's iterator in its position, and its latest items."""
        self.skipped = self.used
        turn = self.used % self.source.workers if self.source.workers else 0

        def on_iter() -> Iterator[object]:
            indices, recent = find()
            self._recording.ended |= state["sampler_ended"]
            prefetched = recent[max(len(recent) - (self._recording.count - self.used), 0) :]
            return self._indices(indices, [Skip()] * turn + prefetched)

        self._tap.on_iter = on_iter
        iterator = make()
        for _ in range(turn):
            theirs(next, iterator)
        return iterator


class Replayed(Epoch):
    strategy = "replayed"
    follows_new_workers = False

    def __init__(self, source: Source, workers: WorkerStates) -> None:
        super().__init__(source, workers)
        # A wrapper may run its inner loader in a thread, which moves that loader's generators at any time.
        watched = [] if source.workers else list(kinds.GLOBAL_NAMES) if source.inner else None
        self._recording = Recording(source.generators, watched, source.back, indices=False)

    def start(self, make: Make, rewind: States | None = None) -> Iterator[Any]:
        def make_and_rewind() -> Iterator[object]:
            iterator = make()
            self.source.generators.write(rewind or {})
            return iterator

        return self._recording.start(make_and_rewind)

    def take(self, fetch: Callable[[], object], iterator: Iterator[object], now: States | None) -> object:
        return self._recording.take(fetch, now)

    def drawn_from(self) -> list[str] | None:
        return [] if self.source.workers else None

    def leave(self) -> list[Risk] | None:
        return [Reason.KEEPS_POSITION(self.source.label)] * self.source.may_keep_position()

    def state(self, used: int, cursor: object) -> stored.Epoch:
        return {"batches": self._recording.state(used), "workers": self.workers.states([0] * self.source.workers)}

    def resume(self, state: stored.Epoch, make: Make) -> Iterator[object]:
        iterator, _, self.exact = self._recording.replay(state["batches"], make, self.source.label)
        return iterator

    def inner(self, iterator: Iterator[object]) -> object:
        return None if self.source.workers else (iterator, self._recording.latest())

    def thaw(self, state: stored.Epoch, inner: Any, make: Make) -> Iterator[Any]:
        if inner is None:
            return self.resume(state, make)
        if "batches" in state:
            self._recording.adopt(state["batches"], inner[1])
        self.skipped = 0 if "batches" in state else self.used
        return inner[0]  # type: ignore[no-any-return]


class Stateful(Replayed):
    """A StatefulDataLoader shows only by its state whether its dataset keeps a position. If not, it is replayed.

    So it is if that state turns out to give other batches. A stream of `datasets` leaves its shuffle buffer out of its
    state, and is replayed unless that would take too long.
    """

    strategy = "stateful"
    follows_new_workers = True

    def __init__(self, source: Source, workers: WorkerStates) -> None:
        super().__init__(source, workers)
        self._fetches = [0] * source.workers
        self._keeps_position = True
        self._first: bytes | None = None  # the dataset's state as the epoch began
        self._latest: collections.deque[int] = collections.deque(maxlen=source.back)

    def start(self, make: Make, rewind: States | None = None) -> Iterator[Any]:
        source = self.source
        if source.dataset_has_state and not source.workers:
            with contextlib.suppress(Exception):  # it may have none before its first epoch
                self._first = own_state(source.loader.dataset)[1]
        iterator = super().start(make, rewind)
        if compat.is_stateful_loader(source.loader):
            self._keeps_position = compat.holds_dataset_state(theirs(source.loader.state_dict))
        return iterator

    def _uses_state(self) -> bool:
        replays = self.source.is_hugging_face and self.used < _REPLAYED_BATCHES and not self.skipped
        return self._keeps_position and not replays

    def take(self, fetch: Callable[[], object], iterator: Iterator[object], now: States | None) -> object:
        batch = fetch() if self.skipped or not self.source.standard else super().take(fetch, iterator, now)
        if self.source.back:
            self._latest.append(fingerprint(batch))
        if self.source.workers:
            self._fetches[compat.last_worker(iterator)] += 1
        return batch

    def leave(self) -> list[Risk] | None:
        return [] if self.source.standard else None

    def cursor(self) -> Any:
        if not self._uses_state():
            return None
        return tree.encode(theirs(self.source.loader.state_dict)), list(self._fetches)

    def state(self, used: int, cursor: Any) -> stored.Epoch:
        if cursor is None:
            return super().state(used, cursor)
        # The loader's state has the dataset's, which must not be loaded twice.
        workers = self.workers.states(cursor[1]) or []
        workers = [states and {name: s for name, s in states.items() if name != OWN_STATE} for states in workers]
        state = stored.Epoch(own=cursor[0], workers=workers or None)
        if self.used > used and self.source.standard and not (self.skipped or self.source.is_hugging_face):
            with contextlib.suppress(Error):  # persistent workers have forgotten how the epoch began
                replay = super().state(used, None)
                state["checked"] = {"again": list(self._latest)[used - self.used :], "first": self._first, "or": replay}
        return state

    def resume(self, state: stored.Epoch, make: Make) -> Iterator[object]:
        if "own" not in state:
            iterator = super().resume(state, make)
            if compat.is_stateful_loader(loader := self.source.loader):
                self._keeps_position = self.source.is_hugging_face and not loader.num_workers
            return iterator
        self.skipped = self.used
        theirs(self.source.loader.load_state_dict, tree.decode(state["own"]))
        return make()

    def instead(self, state: stored.Epoch, again: list[object]) -> stored.Epoch | None:
        checked = state.get("checked")
        if not checked or list(map(fingerprint, again)) == checked["again"]:
            return None
        if checked["first"] is not None:
            load_own_state(self.source.loader.dataset, checked["first"])
        rest: Any = {key: value for key, value in state.items() if key not in ("own", "checked")}
        return rest | checked["or"]  # type: ignore[no-any-return]


def strategy_for(source: Source) -> type[Epoch]:
    return Indexed if source.mapped else Stateful if has_own_state(source.loader) else Replayed
