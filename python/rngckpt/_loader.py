"""Follows a loader through its passes, so that a new process can take it up at the same batch with the same draws.

Iterate the `Tracker` in place of the loader. It yields the same batches and draws the same numbers.
"""

from __future__ import annotations

import collections
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from . import _generators, _memory, _torch_private, _tree
from ._generators import States
from ._holders import Generators, has_own_state, is_counter, own_state
from ._messages import Error
from ._passes import Indexed, Pass, Replayed, SamplerTap, Stateful
from ._workers import Crew, Reporter, shielded

_PARTS = ("generator", "dataset", "collate_fn", "sampler", "batch_sampler")
_MEMORY_ROOM = 1 << 20


class Batches:
    """The iterator of one pass."""

    def __init__(self, tracker: Tracker, walk: Pass, iterator: Iterator[Any]) -> None:
        self._pass, self._iterator = walk, iterator
        self._history = tracker.history

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        walk = self._pass
        if walk.ended:
            raise StopIteration
        now = None
        if self._history.maxlen:
            if walk.used == 1:  # datasets make their generators at first use
                walk.generators.refresh()
            now = walk.generators.read() if walk.draws_here() else {}
            try:
                self._history.append((walk.used, walk.cursor(), now))
            except Error as error:  # training goes on, and a save reports it
                self._history.append(error)
        try:
            batch = walk.take(self._iterator, now)
        except StopIteration:
            walk.ended = True
            raise
        walk.used += 1
        return batch


class Tracker:
    """`back` is how many calls of `next` a state may be asked to go back. `avoid` is not searched for generators."""

    def __init__(self, loader: Any, label: str = "the loader", back: int = 0, avoid: tuple[Any, ...] = ()) -> None:
        self.loader = loader
        self.label = label
        self.history: collections.deque[Any] = collections.deque(maxlen=back)
        self.resumed: Iterator[Any] | None = None  # after `restore`: the rest of the pass, which `iter` gives once
        self.fetched_again: list[Any] = []  # after `restore`: the batches that the state went back over
        self._standard = _torch_private.is_standard_loader(loader)
        self._workers: int = loader.num_workers if self._standard else 0
        self._persistent = self._standard and bool(loader.persistent_workers)
        mapped = self._standard and not isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self._way: type[Pass] = Indexed if mapped else Stateful if has_own_state(loader) else Replayed
        self._own = self._standard and has_own_state(loader) and has_own_state(loader.dataset)
        roots = {name: getattr(loader, name) for name in _PARTS} if self._standard else {"loader": loader}
        self.generators = Generators(roots, avoid, counters=True)
        self._memory = self._new_memory(mapped)
        self._remembered: States = {}  # as the pass began
        self._pass: Pass | None = None
        self._crew: Crew | None = None
        self._tap: SamplerTap | None = None
        self._birth: States = {}
        self._carries_on = False
        self._numbers = self._dataset_numbers()
        self._dormant: dict[str, Any] | None = None  # restored persistent workers, until a pass needs them
        self._unfollowed = self._standard and _torch_private.has_live_workers(loader)

    def _new_memory(self, mapped: bool) -> _memory.Memory:
        loader, owners = self.loader, {}
        if mapped:
            name = self._sampler_attribute()
            owners = dict(_memory.samplers(name, getattr(loader, name), loader.dataset))
        elif self._standard and not self._own:
            owners = {"dataset": loader.dataset}
        elif self._way is Replayed:
            owners = {"loader": loader}
        return _memory.Memory(owners, set(owners) if mapped else set(), _MEMORY_ROOM)

    def __len__(self) -> int:
        return len(self.loader)

    # ---- Iterating.

    def __iter__(self) -> Iterator[Any]:
        if self.resumed is not None:
            resumed, self.resumed = self.resumed, None
            return resumed
        self.generators.refresh()
        alive = self._standard and _torch_private.has_live_workers(self.loader)
        self._unfollowed = alive and (self._unfollowed or self._crew is None)
        if self._unfollowed:
            self._pass = None
            return iter(self.loader)
        self._remembered = self._memory.read()
        dormant, self._dormant = self._dormant, None
        now = self.generators.read() if not alive else {}
        if not alive:
            self._hire(dormant["birth"] if dormant else now, dormant and dormant["workers"])
        walk = self._new_pass()
        if not dormant or alive:
            return Batches(self, walk, walk.start(self._make))
        # The run that saved had these workers already, and drew no seed for them here.
        if isinstance(walk, Indexed):
            walk.rewind = now

        def make() -> Iterator[Any]:
            iterator = self._make_as_born()
            if not isinstance(walk, Indexed):
                self.generators.write(now)
            return iterator

        return Batches(self, walk, walk.start(make))

    def _hire(self, birth: States, preload: Any) -> None:
        """Prepare for an iterator with new workers, if any."""
        self._birth = birth if self._workers or not self._standard else {}
        followed = self._workers and (self._persistent or self._way is not Replayed)
        self._crew = Crew(self.loader, birth, preload, self.history.maxlen or 0, self._own) if followed else None
        if self._way is Indexed:
            self._tap = SamplerTap(getattr(self.loader, self._sampler_attribute()))
            self._tap.idle_calls = 1 if self._workers else 0

    def _sampler_attribute(self) -> str:
        return "sampler" if self.loader.batch_sampler is None else "batch_sampler"

    def _new_pass(self) -> Pass:
        self.history = collections.deque(maxlen=self.history.maxlen)
        walk = self._pass = self._way(self.loader, self.generators, self._crew, self.history.maxlen or 0)
        if isinstance(walk, Indexed) and self._tap is not None:
            walk.tap = self._tap
        if isinstance(walk, Replayed):
            walk.label = self.label
        return walk

    def _make(self, again: bool = False) -> Iterator[Any]:
        substitutes: dict[str, Any] = {}
        if self._tap is not None:
            substitutes[self._sampler_attribute()] = self._tap
        if crew := self._crew:
            crew.passes += 1
            substitutes["worker_init_fn"] = Reporter(crew.board, self.loader, crew.preload, again, self._own)
        if not (substitutes or self._workers):
            return iter(self.loader)
        with shielded(), _torch_private.substituted(self.loader, **substitutes):
            return iter(self.loader)

    def _make_as_born(self, again: bool = False) -> Iterator[Any]:
        self.generators.write(self._birth)
        return self._make(again)

    def close(self) -> None:
        """End the workers that report to this tracker."""
        if self._standard and (self._crew or self._tap is not None):
            _torch_private.drop_iterator(self.loader)
        self._pass = self._crew = self._tap = self.resumed = None

    # ---- Saving.

    def doubts(self) -> list[str]:
        """Why a state may not resume exactly, each with its remedy."""
        loader, found = self.loader, []
        if self._unfollowed or (self._tap is not None and self._tap.stray and self._persistent):
            found.append("its persistent workers are also iterated outside training; use another loader for that")
        if self._workers and not getattr(loader, "in_order", True):
            found.append("in_order=False makes its order a matter of timing; leave it True")
        if self._workers and self._way is Stateful and getattr(loader, "snapshot_every_n_steps", 1) != 1:
            found.append("it takes a snapshot only every few steps; set snapshot_every_n_steps=1")
        if self._persistent and isinstance(loader.dataset, torch.utils.data.IterDataPipe):
            found.append("persistent workers keep a DataPipe's seed to themselves; set persistent_workers=False")
        if self._carries_on:
            found.append(
                "a pass may carry on where the one before was left; begin anew in __iter__, or give the dataset a "
                "state under StatefulDataLoader"
            )
        hidden = not self._standard and getattr(loader, "num_workers", None)
        if hidden and (self._way is Stateful or getattr(loader, "persistent_workers", False)):
            found.append(f"the workers of a {type(loader).__name__} cannot be followed; use a DataLoader")
        return [
            f"{self.label}: {doubt}" for doubt in (*found, *_memory.doubts(self._remembered), *self.generators.doubts)
        ]

    def _shape(self) -> dict[str, Any]:
        shape: dict[str, Any] = {"way of resuming": self._way.way}
        if self._standard:
            loader = self.loader
            shape |= {name: getattr(loader, name) for name in ("num_workers", "persistent_workers", "prefetch_factor")}
            shape["batch_size"] = loader.batch_size and int(loader.batch_size)
            if self._way is Indexed and hasattr(loader.dataset, "__len__"):
                shape["dataset length"] = len(loader.dataset)
            if isinstance(loader.dataset, torch.utils.data.Subset):  # a random_split that was not seeded
                sample = [int(index) for index in loader.dataset.indices[:1024]]
                shape["subset checksum"] = zlib.crc32(repr(sample).encode())
        return shape

    def state(self, over: bool = False, back: int = 0) -> dict[str, Any]:
        """The position `back` calls of `next` ago, or as far back as this pass goes. It draws nothing.

        With `over`, the caller will take no more batches from this pass.
        """
        self.generators.refresh()
        state: dict[str, Any] = {"shape": self._shape(), "held": self.generators.read(self.generators.held())}
        state["memory"] = self._memory.read()
        walk = self._pass
        if walk is None:
            return state | self._own_between_passes() | {"dormant": self._dormant}
        moments = list(self.history)[-back:] if back else []
        for moment in moments:
            if isinstance(moment, Error):
                raise moment
        finished = not moments and (walk.ended or (over and self._standard) or (over and self._way is Replayed))
        if finished:
            self._carries_on |= self._way is Replayed and not walk.ended and self._remembers()
            crew = self._crew if self._persistent else None
            workers = crew and crew.settled(walk.sent(), walk.used - walk.skipped)
            if workers or not crew:
                dormant = {"birth": self._birth, "workers": workers} if workers else None
                return state | self._own_between_passes() | {"dormant": dormant}
        used, cursor = moments[0][:2] if moments else (walk.used, walk.cursor())
        if self._own and self._way is Indexed:
            state["dataset"] = own_state(self.loader.dataset)[1]
        position = {"used": used, "over": over, "birth": self._birth, "redo": [moment[2] for moment in moments]}
        return state | {"memory": self._remembered, "pass": position | walk.state(used, cursor)}

    def _dataset_numbers(self) -> dict[str, int]:
        attributes = getattr(self.loader.dataset if self._standard else self.loader, "__dict__", {})
        return {name: value for name, value in attributes.items() if type(value) is int and not is_counter(name)}

    def _remembers(self) -> bool:
        """Whether a source that was left in the middle shows signs of keeping its place."""
        if not self._standard:
            return hasattr(self.loader, "__next__") or self._dataset_numbers() != self._numbers
        if self._workers:
            return self._persistent and (hasattr(self.loader.dataset, "__next__") or has_own_state(self.loader.dataset))
        return hasattr(self.loader.dataset, "__next__") or self._dataset_numbers() != self._numbers

    def _own_between_passes(self) -> dict[str, Any]:
        if self._own:
            return {"dataset": own_state(self.loader.dataset)[1]}
        return {"loader": own_state(self.loader)[1]} if self._way is Stateful and not self._standard else {}

    # ---- Restoring.

    def restore(self, state: dict[str, Any]) -> list[str]:
        """Take up a `state`, leaving the global generators as they are. Return why the result is not exact, if so."""
        if self._standard:
            _torch_private.drop_iterator(self.loader)
        self.close()
        self.generators.refresh()
        self._unfollowed, self._dormant, self.fetched_again = False, None, []
        shape = self._shape()
        changes = [
            f"{key} was {was} and is {shape.get(key)}" for key, was in state["shape"].items() if was != shape.get(key)
        ]
        doubts = [f"{', '.join(changes)}; resume with the loader of the save"] if changes else []
        self._remembered = state.get("memory", {})
        for states in (self._remembered, *((state.get("pass") or state["dormant"] or {}).get("workers") or ())):
            doubts += _memory.doubts(states)
        before = self.generators.read(_generators.GLOBAL_NAMES)
        try:
            self._memory.write(self._remembered)
            if "dataset" in state and self._own:
                self.loader.dataset.load_state_dict(_tree.decode(state["dataset"]))
            if "loader" in state and not changes:
                self.loader.load_state_dict(_tree.decode(state["loader"]))
            if "pass" not in state:
                self._dormant = None if changes else state["dormant"]
            elif changes:
                self._approach(state)
            elif not self._resume(state["pass"]):
                doubts.append(
                    "it did not give the same batches again; give the sampler or dataset a seeded generator of its "
                    "own, or a state of its own under StatefulDataLoader"
                )
            doubts += [f'"{name}" is gone' for name in self.generators.write(state["held"])]
        finally:
            self.generators.write(before)
        return [f"{self.label}: {doubt}" for doubt in doubts]

    def _resume(self, saved: dict[str, Any]) -> bool:
        self._hire(saved["birth"], saved["workers"])
        walk = self._new_pass()
        walk.used = saved["used"]
        iterator = walk.resume(saved, lambda: self._make_as_born(again="own" in saved))
        self.resumed = None if saved["over"] else Batches(self, walk, iterator)
        self._fetch_again(saved["redo"])
        return walk.exact

    def _approach(self, state: dict[str, Any]) -> None:
        """For a loader that has changed: at least go on from the same batch number, in the same order if possible."""
        saved = state["pass"]
        if saved["over"]:
            return
        self.generators.write(state["held"])
        self._hire(self.generators.read(), None)
        walk = self._new_pass()
        walk.used = saved["used"]
        recording = {"count": walk.used, "notes": saved.get("sampler", {}).get("notes", {}), "recent": []}
        position = {"sampler": recording, "sampler_ended": False, "batches": recording}
        self.resumed = Batches(self, walk, walk.resume(position, self._make))
        self._fetch_again(saved["redo"])

    def _fetch_again(self, generators: list[States]) -> None:
        for states in generators if self.resumed else ():
            self.generators.write(states)
            self.fetched_again += itertools.islice(self.resumed or (), 1)
