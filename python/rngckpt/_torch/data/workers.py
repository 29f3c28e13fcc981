"""The generators inside DataLoader workers, from both sides: `Reporter` runs in a worker, `WorkerStates` outside."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._base.errors import Error
from ..._base.guard import is_theirs
from ..._generators.group import Generators
from ..._generators.registry import load_own_state, own_state
from ..._native import signals
from ..._native.context import States
from .. import compat, objects
from .mutated import PREFIX, ROOM_IN_WORKER, Mutated
from .ring import Progress, StateRing, wait_for
from .source import Source
from .stored import WorkerList

OWN_STATE = "dataset.state_dict"


class Skip:
    """An index that loads nothing. Batches go to the workers in turn, and this lets a resume begin with any."""


class Shield:
    """Stands in for the loader's `worker_init_fn`, so that a worker outlasts the SIGTERM that a save follows."""

    def __init__(self, source: Source) -> None:
        self._init = source.loader.worker_init_fn
        self._shield = signals.worker_shield()

    def __call__(self, worker: int) -> None:
        if self._shield:
            signals.shield(self._shield)
        if self._init is not None:
            self._init(worker)


class Reporter(Shield):
    """Stands in for the loader's `worker_init_fn`, and so runs inside each worker.

    `preload` holds the states that each worker starts from. With `again` they are set once more before the first
    fetch, for a loader that sets the dataset's position in between.
    """

    def __init__(
        self, ring: StateRing, source: Source, preload: WorkerList | None, again: bool, spawned: States
    ) -> None:
        super().__init__(source)
        self._ring, self._spawned = ring, spawned
        self._collate = source.loader.collate_fn
        self._preload = preload
        self._again = again
        self._own = source.dataset_has_state  # the states then include `dataset.state_dict()`
        self._number = 0

    def __call__(self, worker: int) -> None:
        super().__call__(worker)
        info: Any = torch.utils.data.get_worker_info()
        self._worker, self._dataset = worker, info.dataset
        self._generators = Generators({"dataset": self._dataset, "collate_fn": self._collate}, counters=True)
        self._attributes: States = {}
        self._due = self._preload[worker] if self._preload else None
        self._iterable = isinstance(self._dataset, torch.utils.data.IterableDataset) and not self._own
        roots = {"dataset": self._dataset, "collate_fn": self._collate}
        if self._spawned:
            Mutated(lambda: objects.data_scope(roots, in_worker=True), 0).assign(self._spawned)
        roots = roots if self._iterable else {}
        self._mutated = Mutated(lambda: objects.data_scope(roots, in_worker=True), ROOM_IN_WORKER)
        compat.wrap_fetchers(self._dataset, self._begin_epoch)

    def _load(self) -> None:
        states = dict(self._due or {})
        if own := states.pop(OWN_STATE, None):
            load_own_state(self._dataset, own[1])
        self._mutated.assign(states)
        self._generators.write({name: state for name, state in states.items() if not name.startswith(PREFIX)})

    def _post(self, ended: bool = False) -> None:
        states: States | None
        try:
            if self._fetches <= 1:  # datasets make their generators at first use
                self._generators.refresh()
            if self._fetches <= 1 or ended:
                self._attributes = self._mutated.states()
            states = self._generators.read() | self._attributes
            if self._own:
                states[OWN_STATE] = own_state(self._dataset)
        except Exception:  # training goes on, and the next save reports it
            states = None
        self._ring.post(self._worker, self._number, Progress(self._fetches, ended), states)

    def _begin_epoch(self, create: Callable[[], Any]) -> Any:
        self._number += 1
        self._fetches = 0
        self._load()
        if not (self._again and self._number == 1):
            self._due = None
        self._post()
        fetcher = create()
        fetch = fetcher.fetch

        def fetch_and_post(index: object) -> Any:
            if isinstance(index, Skip):
                return None
            if self._due:
                self._load()
                self._due = None
            ended = False
            try:
                return fetch(index)
            except StopIteration:
                ended = True
                raise
            finally:
                self._fetches += 1
                self._post(ended)

        fetcher.fetch = fetch_and_post
        return fetcher


class WorkerStates:
    """One set of workers, which may be empty. `at_spawn` are the training process's generators as they start."""

    def __init__(self, source: Source, at_spawn: States, preload: WorkerList | None, followed: bool) -> None:
        self.at_spawn = at_spawn if source.workers or not source.standard else {}
        self.at_seed: States = {}  # and as their seed is drawn, once the sampler has been asked
        self.substitutes: dict[str, Any] = {}  # the loader's attributes that its iterator gets from us
        self.ring: StateRing | None = None
        self.spawned: States = {}  # the attributes that restored persistent workers once began with
        self._source, self._preload, self._epochs = source, preload, 0
        if source.workers and followed:
            size = sum(len(name) + len(data) + 64 for name, (_, data) in at_spawn.items())
            try:
                size += len(own_state(source.loader.dataset)[1]) if source.dataset_has_state else 0
            except Exception as error:  # a save reports it
                if not (isinstance(error, Error) or is_theirs(error)):
                    raise
            self.ring = StateRing(source.workers, source.loader.prefetch_factor + source.back + 2, 4 * size + 65536)

    def iterate(self, make: Callable[[], Iterator[object]], again: bool = False) -> Iterator[Any]:
        """`make` is the loader's own `__iter__`. `again` is as for Reporter."""
        source, substitutes = self._source, dict(self.substitutes)
        if self.ring:
            self._epochs += 1
            substitutes["worker_init_fn"] = Reporter(self.ring, source, self._preload, again, self.spawned)
        elif source.workers:
            substitutes["worker_init_fn"] = Shield(source)
        if not (substitutes or source.workers):
            return make()
        with signals.shielded(bool(source.workers)), compat.substituted(source.loader, **substitutes):
            return make()

    def states(self, fetches: list[int]) -> WorkerList | None:
        """Each worker's states after so many fetches of this epoch."""
        if not self.ring:
            return None
        return [
            self.ring.states(worker, self._epochs, count)
            if count or self._epochs > 1
            else (self._preload[worker] if self._preload else None)
            for worker, count in enumerate(fetches)
        ]

    def settled(self, sent: int, used: int) -> WorkerList | None:
        """The states from which persistent workers will begin their next epoch, if they can be known.

        Workers finish the `sent` fetches whether or not they are used. Once some, but not all, have run out of data,
        it is a matter of timing how many more the others get.
        """

        def final() -> list[Progress] | None:
            assert self.ring is not None
            now = [self.ring.progress(worker, self._epochs) for worker in range(self.ring.workers)]
            fetches, ended = sum(each.fetches for each in now), sum(each.ended for each in now)
            if ended == len(now) or (not ended and fetches >= sent):
                return now
            return [] if ended and fetches - ended > used else None

        progress = wait_for(final)
        return self.states([each.fetches for each in progress]) if progress else None
