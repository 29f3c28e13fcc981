"""Follows a loader through its epochs, so that a new process can take it up at the same batch with the same draws.

Iterate the `Tracker` in place of the loader. It yields the same batches and draws the same numbers.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from ..._base.guard import Guard, theirs
from ..._base.patches import pickled_as
from ..._base.risks import Reason, Risk
from ..._generators import kinds
from ..._generators.registry import load_own_state, own_state
from ..._native.context import States
from .. import compat
from . import mutated, stored
from .source import Source
from .strategies import Epoch, Make, strategy_for
from .workers import WorkerStates


class Batches:
    """The iterator of one epoch."""

    def __init__(self, epoch: Epoch, iterator: Iterator[Any]) -> None:
        self._epoch, self._iterator = epoch, iterator

    def __reduce__(self) -> Any:  # Lightning pickles a DataLoader's iterator as None
        return pickled_as(None if self._epoch.source.standard else self._iterator)

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        if self._epoch.ended:
            raise StopIteration
        epoch, iterator = self._epoch, self._iterator
        return epoch.source.guard.around(lambda fetch: epoch.next(fetch, iterator), iterator.__next__)


class Tracker:
    """The arguments are those of `Source`."""

    def __init__(
        self, loader: Any, label: str = "the loader", guard: Guard | None = None, back: int = 0, avoid: Any = ()
    ) -> None:
        self.loader = loader
        self.source = Source(loader, label, guard or Guard(), back, tuple(avoid))
        self.resumed: Iterator[Any] | None = None  # after `restore`: the rest of the epoch, which `iter` gives once
        self.fetched_again: list[Any] = []  # after `restore`: the batches that the state went back over
        self._strategy = strategy_for(self.source)
        self._mutated = self._strategy.mutated(self.source)
        self._mutated_at_start: States = {}  # of the epoch
        self._epoch: Epoch | None = None
        self._pending: stored.Pending | None = None  # restored persistent workers, until an epoch needs them
        self._risks: dict[Risk, None] = {}

    def __reduce__(self) -> Any:
        return pickled_as(self.loader)

    def __len__(self) -> int:
        return len(self.loader)

    # ---- Iterating.

    def __iter__(self) -> Iterator[Any]:
        resumed, self.resumed = self.resumed, None
        if resumed is None:
            resumed = self.source.guard.around(self._begin, functools.partial(iter, self.loader))
        return resumed

    def _begin(self, make: Make) -> Iterator[Any]:
        source = self.source
        source.generators.refresh()
        alive = source.has_live_workers()
        if alive and self._epoch is None:  # somebody else has started them
            return make()
        self._mutated_at_start = self._mutated.read()
        pending, self._pending = self._pending, None
        now = {} if alive else source.generators.read()
        if self._epoch and alive:
            epoch = self._epoch = self._strategy(source, self._epoch.workers)
        elif pending:
            epoch = self._new_epoch(pending["at_spawn"], pending["workers"])
            return Batches(epoch, epoch.start(lambda: self._respawn(epoch, make), rewind=now))
        else:
            epoch = self._new_epoch(now, None)
        return Batches(epoch, epoch.start(lambda: epoch.workers.iterate(make)))

    def _new_epoch(self, at_spawn: States, preload: stored.WorkerList | None) -> Epoch:
        followed = self.source.persistent or self._strategy.follows_new_workers
        self._epoch = self._strategy(self.source, WorkerStates(self.source, at_spawn, preload, followed))
        return self._epoch

    def _respawn(self, epoch: Epoch, make: Make, again: bool = False) -> Iterator[Any]:
        self.source.generators.write(epoch.workers.at_spawn)
        return epoch.workers.iterate(make, again)

    def close(self) -> None:
        """End the workers that report to this tracker."""
        epoch, self._epoch, self.resumed = self._epoch, None, None
        if epoch and (epoch.workers.ring or epoch.workers.substitutes):
            compat.drop_iterator(self.loader)

    # ---- Saving.

    def risks(self) -> list[Risk]:
        source, epoch = self.source, self._epoch
        shared = epoch.risks() if epoch else [Reason.SHARED_WORKERS(source.label)] * source.has_live_workers()
        return [*shared, *self._risks, *mutated.risks(source.label, self._mutated_at_start), *source.risks()]

    def _shape(self) -> dict[str, Any]:
        return {"strategy": self._strategy.strategy, **self.source.shape()}

    def _add_own_states(self, position: stored.Position) -> stored.Position:
        for key, thing in self.source.stateful_objects().items():
            position["dataset" if key == "dataset" else "loader"] = own_state(thing)[1]
        return position

    def state(self, over: bool = False, back: int = 0) -> stored.Position:
        """The position `back` calls of `next` ago, or as far back as this epoch goes. It draws nothing.

        With `over`, the caller will take no more batches from this epoch.
        """
        generators, epoch = self.source.generators, self._epoch
        generators.refresh()
        position = stored.Position(shape=self._shape(), generators=generators.read(generators.found()))
        position["mutated"], position["pending"] = self._mutated.read(), self._pending
        if epoch is None:
            return self._add_own_states(position)
        moments = epoch.moments(back)
        risks = None if moments else [] if epoch.ended else epoch.leave() if over else None
        if risks is not None:  # the epoch is finished, but persistent workers keep their states
            self._risks |= dict.fromkeys(risks)
            if not self.source.persistent:
                return self._add_own_states(position)
            if workers := epoch.workers.settled(epoch.sent(), epoch.used - epoch.skipped):
                position["pending"] = stored.Pending(at_spawn=epoch.workers.at_spawn, workers=workers)
                return self._add_own_states(position)
        used, cursor = moments[0][:2] if moments else (epoch.used, epoch.cursor())
        position["mutated"], position["epoch"] = self._mutated_at_start, epoch.state(used, cursor)
        redo = [moment.generators for moment in moments]
        position["epoch"].update({"used": used, "over": over, "at_spawn": epoch.workers.at_spawn, "redo": redo})
        return self._add_own_states(position) if epoch.needs_own_states else position

    # ---- Restoring.

    def reset(self) -> None:
        if self.source.standard:
            compat.drop_iterator(self.loader)
        self._epoch = self.resumed = self._pending = None
        self.fetched_again = []

    def restore(self, position: stored.Position) -> list[Risk]:
        """Take up a `state`, leaving the global generators as they are."""
        generators, label, shape = self.source.generators, self.source.label, self._shape()
        self.reset()
        generators.refresh()
        changes = [
            f"{k} was {was} and is {shape.get(k)}" for k, was in position["shape"].items() if was != shape.get(k)
        ]
        risks = [Reason.LOADER_CHANGED(f"in {label}, {', '.join(changes)}")] if changes else []
        self._mutated_at_start, epoch = position.get("mutated", {}), position.get("epoch")
        holder = epoch or position["pending"]
        for states in (self._mutated_at_start, *((holder and holder["workers"]) or ())):
            risks += mutated.risks(label, states)
        before, own = generators.read(kinds.GLOBAL_NAMES), self.source.stateful_objects()
        try:
            self._mutated.write(self._mutated_at_start)
            if "dataset" in position and "dataset" in own:
                load_own_state(own["dataset"], position["dataset"])
            if "loader" in position and not changes:
                load_own_state(self.loader, position["loader"])
            if epoch is None:
                self._pending = None if changes else position["pending"]
            elif changes:
                self._approach(epoch, position["generators"])
            elif not self._resume(epoch):
                risks.append(Reason.OTHER_BATCHES(label))
            risks += [Reason.UNMATCHED(f'"{name}" of {label}') for name in generators.write(position["generators"])]
        finally:
            generators.write(before)
        return risks

    def _resume(self, saved: stored.Epoch) -> bool:
        epoch = self._new_epoch(saved["at_spawn"], saved["workers"])
        epoch.used = saved["used"]
        make = functools.partial(theirs, iter, self.loader)
        iterator = epoch.resume(saved, lambda: self._respawn(epoch, make, again="own" in saved))
        if not saved["over"]:
            self.resumed = Batches(epoch, iterator)
            for states in saved["redo"]:
                self.source.generators.write(states)
                self.fetched_again += itertools.islice(self.resumed, 1)
        return epoch.exact

    def _approach(self, saved: stored.Epoch, generators: States) -> None:
        """For a loader that has changed: at least go on from the same batch number, in the same order if possible."""
        if not saved["over"]:
            self.source.generators.write(generators)
            notes = saved["sampler"]["notes"] if "sampler" in saved else {}
            recorded = stored.Recorded(count=saved["used"], notes=notes, recent=[])
            nearest = stored.Epoch(used=saved["used"], over=False, redo=saved["redo"], workers=None)
            nearest["at_spawn"] = self.source.generators.read()
            nearest.update({"sampler": recorded, "sampler_ended": False, "batches": recorded})
            self._resume(nearest)
