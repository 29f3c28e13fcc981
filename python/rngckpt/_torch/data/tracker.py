"""Follows a loader through its epochs, so that a new process can take it up at the same batch with the same draws.

Iterate the `Tracker` in place of the loader. It yields the same batches and draws the same numbers.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ..._base.guard import Guard, theirs
from ..._base.patches import Patches, pickled_as
from ..._base.risks import Reason, Risk
from ..._generators import kinds
from ..._generators.registry import has_own_state, load_own_state, own_state
from ..._native.context import States
from ..._state.changes import Objects
from .. import compat, objects
from . import mutated, stored
from .source import Source
from .strategies import Epoch, Make, strategy_for
from .workers import WorkerStates

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


class Wrapper:
    """An iterator of ours that is no more than its attributes, and so is saved with a snapshot like any other."""


class Batches:
    """The iterator of one epoch."""

    def __init__(self, epoch: Epoch, iterator: Iterator[Any]) -> None:
        self.epoch, self.iterator = epoch, iterator

    def __reduce__(self) -> Any:  # Lightning pickles a DataLoader's iterator as None
        return pickled_as(None if self.epoch.source.standard else self.iterator)

    def __iter__(self) -> Batches:
        return self

    def inner(self) -> object:
        return None if self.epoch.ended else self.epoch.inner(self.iterator)

    def __next__(self) -> Any:
        if self.epoch.ended:
            raise StopIteration
        epoch, iterator = self.epoch, self.iterator
        return epoch.source.guard.around(lambda fetch: epoch.next(fetch, iterator), iterator.__next__)


begun_early: weakref.WeakKeyDictionary[Any, Tracker] = weakref.WeakKeyDictionary()  # by their loaders


def _without(state: Any, names: Collection[str]) -> Any:
    """A position without the counters that the user has changed."""
    if type(state) is dict:
        return {key: _without(item, names) for key, item in state.items() if key not in names}
    return [_without(item, names) for item in state] if type(state) is list else state


class Tracker:
    """`elder` has noted some of the loader's objects already, and keeps its `roots` itself.

    The other arguments are those of `Source`."""

    def __init__(
        self,
        loader: DataLoader,
        label: str = "the loader",
        guard: Guard | None = None,
        back: int = 0,
        avoid: Any = (),
        elder: Objects | None = None,
        base: bool = False,
        roots: Collection[Any] = (),
    ) -> None:
        self.source = source = Source(loader, label, guard or Guard(), back, avoid, base)
        self._early: Iterator[Any] | None = None
        self.resumed: Iterator[Any] | None = None  # after `restore`: the rest of the epoch, which `iter` gives once
        self.fetched_again: list[Any] = []  # after `restore`: the batches that the state went back over
        self.mutated = mutated.Mutated(functools.partial(source.scope, roots), mutated.ROOM, elder)
        self._strategy = strategy_for(source)
        self._mutated_at_start: States = {}  # of the epoch
        self._mutated_at_spawn: States = {}
        self._epoch: Epoch | None = None
        self._pending: stored.Pending | None = None  # restored persistent workers, until an epoch needs them
        self._risks: dict[Risk, None] = {}
        self._patches = Patches(source.guard)
        self._inner = [self._follow_inner(each, elder) for each in source.inner if each.persistent_workers]
        self._inner_at_start: list[stored.Position] = []

    @property
    def loader(self) -> DataLoader:
        return self.source.loader

    def _follow_inner(self, loader: DataLoader, elder: Objects | None) -> Tracker:
        """A wrapper is replayed, but persistent workers inside it bring their states from the epochs before."""
        source, base = self.source, torch.utils.data.DataLoader
        tracker = Tracker(loader, f"the loader in {source.label}", source.guard, 0, source.avoid, elder, True)
        home = None if compat.is_stateful_loader(loader) else base
        self._patches.wrap(loader, "__iter__", lambda _: theirs(iter, tracker), home=home)
        return tracker

    def objects(self) -> list[Any]:
        """The datasets and samplers whose attributes it keeps."""
        data = (torch.utils.data.Dataset, torch.utils.data.Sampler)
        own = [*self.mutated.objects(), *(each for tracker in self._inner for each in tracker.objects())]
        return [
            self.loader,
            *self.source.stateful_objects().values(),
            *(each for each in own if isinstance(each, data)),
        ]

    def __reduce__(self) -> Any:
        return pickled_as(self.loader)

    def __len__(self) -> int:
        return len(self.loader)

    # ---- Iterating.

    def __iter__(self) -> Iterator[Any]:
        early, self._early = self._early, None
        if early is not None and compat.take_early_iterator(self.loader):
            return early
        resumed, self.resumed = self.resumed, None
        if resumed is None:
            resumed = self.source.guard.around(self._begin, self.source.iterate)
        return resumed

    def begin_early(self) -> None:
        """A StatefulDataLoader that is asked for its state makes the iterator of its next epoch."""
        self._early = iter(self)
        compat.mark_early_iterator(self.loader)

    def _begin(self, make: Make) -> Iterator[Any]:
        source = self.source
        source.generators.refresh()
        alive = source.has_live_workers()
        if alive and self._epoch is None:  # somebody else has started them
            return make()
        self._mutated_at_start = self.mutated.states()
        self._inner_at_start = [each.state(over=True) for each in self._inner]
        pending, self._pending = self._pending, None
        if not (alive or pending):
            self._mutated_at_spawn = self._mutated_at_start
        if source.is_hugging_face and self._epoch and self._epoch.skipped and has_own_state(self.loader.dataset):
            theirs(self.loader.dataset.load_state_dict, None)  # or each epoch would begin where the resume did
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
        epoch.workers.spawned = self._mutated_at_spawn if self.source.persistent else {}
        return epoch.workers.iterate(make, again)

    def close(self) -> None:
        """End the workers that report to this tracker."""
        self._patches.close()
        for tracker in self._inner:
            tracker.close()
        epoch, self._epoch, self.resumed = self._epoch, None, None
        if epoch and (epoch.workers.ring or epoch.workers.substitutes):
            compat.drop_iterator(self.loader)

    # ---- Saving.

    def risks(self) -> list[Risk]:
        source, epoch = self.source, self._epoch
        shared = epoch.risks() if epoch else [Reason.SHARED_WORKERS(source.label)] * source.has_live_workers()
        inner = [risk for tracker in self._inner for risk in tracker.risks()]
        return [*inner, *shared, *self._risks, *mutated.risks(source.label, self._mutated_at_start), *source.risks()]

    def _shape(self) -> dict[str, Any]:
        return {"strategy": self._strategy.strategy, **self.source.shape()}

    def _add_own_states(self, position: stored.Position) -> stored.Position:
        for key, thing in self.source.stateful_objects().items():
            position["dataset" if key == "dataset" else "loader"] = own_state(thing)[1]
        return position

    def _between_epochs(self, position: stored.Position) -> stored.Position:
        position["inner"] = [each.state(over=True) for each in self._inner]
        return self._add_own_states(position)

    def state(self, over: bool = False, back: int = 0) -> stored.Position:
        """The position `back` calls of `next` ago, or as far back as this epoch goes. It draws nothing.

        With `over`, the caller will take no more batches from this epoch.
        """
        generators, epoch = self.source.generators, self._epoch
        generators.refresh()
        position = stored.Position(shape=self._shape(), generators=generators.read(generators.found()))
        position["mutated"], position["pending"] = self.mutated.states(), self._pending
        position["notes"] = self.mutated.notes
        if self.source.persistent:
            position["spawned"] = self.mutated.before(self._mutated_at_spawn, position["mutated"])
        if epoch is None:
            return self._between_epochs(position)
        moments = epoch.moments(back)
        risks = None if moments else [] if epoch.ended else epoch.leave() if over else None
        if risks is not None:  # the epoch is finished, but persistent workers keep their states
            self._risks |= dict.fromkeys(risks)
            if not self.source.persistent:
                return self._between_epochs(position)
            if workers := epoch.workers.settled(epoch.sent(), epoch.used - epoch.skipped):
                position["pending"] = stored.Pending(at_spawn=epoch.workers.at_spawn, workers=workers)
                return self._add_own_states(position)
        used, cursor = moments[0][:2] if moments else (epoch.used, epoch.cursor())
        position["latest"], position["inner"] = position["mutated"], self._inner_at_start
        position["mutated"] = self.mutated.before(self._mutated_at_start, position["latest"])
        position["epoch"] = epoch.state(used, cursor)
        redo = [moment.generators for moment in moments]
        position["epoch"].update({"used": used, "over": over, "at_spawn": epoch.workers.at_spawn, "redo": redo})
        return self._add_own_states(position) if epoch.needs_own_states else position

    # ---- Restoring.

    def reset(self) -> None:
        if self.source.standard:
            compat.drop_iterator(self.loader)
        self._epoch = self.resumed = self._pending = self._early = None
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
        unseen = self.mutated.compare_with(position.get("notes"), position.get("latest", position.get("mutated", {})))
        risks += objects.named(Reason.UNSEEN, unseen, f"in {label}, ")
        risks += [] if changes else objects.changes(self.mutated, f"in {label}, ")
        position = _without(position, self.mutated.mentioned) if self.mutated.mentioned else position
        self._mutated_at_start, epoch = position.get("mutated", {}), position.get("epoch")
        self._mutated_at_spawn, self._inner_at_start = position.get("spawned", {}), position.get("inner", [])
        holder = epoch or position["pending"]
        for states in (self._mutated_at_start, *((holder and holder["workers"]) or ())):
            risks += mutated.risks(label, states)
        before, own = generators.read(kinds.GLOBAL_NAMES), self.source.stateful_objects()
        try:
            for tracker, inner in zip(self._inner, self._inner_at_start):
                risks += tracker.restore(inner)
            lost = self.mutated.assign(self._mutated_at_start)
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
            if not (epoch and self.source.inner):  # there the replay has set them, and a thread may be using them
                risks += [Reason.UNMATCHED(f'"{n}" of {label}') for n in generators.write(position["generators"])]
                lost += self.mutated.assign(position.get("latest", {}))  # what has changed since the epoch began
        finally:
            generators.write(before)
        return risks + objects.named(Reason.OBJECTS, list(dict.fromkeys(lost)), f"in {label}, ")

    def _resume(self, saved: stored.Epoch) -> bool:
        epoch = self._new_epoch(saved["at_spawn"], saved["workers"])
        epoch.used = saved["used"]
        make = functools.partial(theirs, self.source.iterate)
        iterator = epoch.resume(saved, lambda: self._respawn(epoch, make, again="own" in saved))
        if not saved["over"]:
            self.resumed = Batches(epoch, iterator)
            for states in saved["redo"]:
                self.source.generators.write(states)
                self.fetched_again += itertools.islice(self.resumed, 1)
        if other := epoch.instead(saved, self.fetched_again):
            self.reset()
            return self._resume(other)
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

    # ---- Snapshots, which have the loader's objects and the sampler's iterator as they are.

    def owns(self, batches: Batches) -> bool:
        return batches.epoch.source is self.source

    def risks_of_snapshot(self) -> list[Risk]:
        """Only what goes on in workers is out of the walk's sight."""
        return self.risks() if self.source.workers else []

    def _since_start(self) -> States:
        """What takes the objects back to the start of the epoch, as its workers got them."""
        return self.mutated.before(self._mutated_at_start, self.mutated.small_changes()) if self.source.workers else {}

    def freeze_epoch(self, batches: Batches) -> dict[str, Any]:
        epoch = batches.epoch
        frozen: dict[str, Any] = {"used": epoch.used, "ended": epoch.ended, "is_latest": epoch is self._epoch}
        if epoch.ended or (self.source.persistent and epoch is not self._epoch):
            return frozen | {"ended": True}
        state, workers = epoch.state(epoch.used, epoch.cursor()), epoch.workers
        return frozen | {
            "state": state,
            "at_spawn": workers.at_spawn,
            "at_seed": workers.at_seed,
            "start": self._since_start(),
        }

    def freeze(self, open_epochs: list[Batches]) -> dict[str, Any]:
        frozen: dict[str, Any] = {"at_start": self._mutated_at_start, "spawned": {}, "pending": None}
        if self.source.persistent and any(each.epoch is self._epoch and not each.epoch.ended for each in open_epochs):
            frozen["spawned"] = self.mutated.before(self._mutated_at_spawn, self.mutated.small_changes())
        elif self.source.persistent:
            position = self.state(over=True)
            frozen |= {"spawned": position["spawned"], "pending": position["pending"], "epoch": position.get("epoch")}
        return frozen

    def thaw(self, frozen: dict[str, Any]) -> list[Risk]:
        if self.source.mapped or self.source.workers:
            self.reset()
        self.source.generators.refresh()
        self._epoch, self._pending = None, frozen["pending"]
        self._mutated_at_start, self._mutated_at_spawn = frozen["at_start"], frozen["spawned"]
        with self.source.generators.preserved():
            is_same = not frozen.get("epoch") or self._resume(frozen["epoch"])
        return [] if is_same else [Reason.OTHER_BATCHES(self.source.label)]

    def thaw_epoch(self, batches: Batches, frozen: dict[str, Any], inner: object) -> list[Risk]:
        """`batches` has been made without its `__init__`."""
        latest, state = self._epoch, frozen.get("state", {})
        epoch = batches.epoch = self._new_epoch(frozen.get("at_spawn", {}), state.get("workers"))
        epoch.used, epoch.ended, batches.iterator = frozen["used"], frozen["ended"], iter(())
        if not epoch.ended:
            make, epoch.workers.at_seed = functools.partial(theirs, self.source.iterate), frozen["at_seed"]
            with self.source.generators.preserved(), contextlib.ExitStack() as undo:
                self.mutated.assign(frozen["start"], undo)
                batches.iterator = epoch.thaw(state, inner, lambda: self._respawn(epoch, make, again="own" in state))
        self._epoch = epoch if frozen["is_latest"] and not epoch.ended else latest
        return [] if epoch.exact else [Reason.OTHER_BATCHES(self.source.label)]
