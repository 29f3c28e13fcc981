"""The loaders of one stage of a fit: how they were made, and where each of them stands."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sized
from typing import Any, TypedDict

from .._base.guard import theirs
from .._base.patches import Patches, pickled_as
from .._base.risks import Reason
from .._generators.group import Generators
from .._generators.registry import has_own_state
from .._native.context import States
from .._session.part import Captured, Transaction
from .._state.changes import Changes, Objects
from .._torch import compat, old_attributes
from .._torch.data import stored
from .._torch.data.source import length
from .._torch.data.tracker import Tracker
from . import _model
from ._compat import Fetcher, Loops

_MADE_BYTES = 16 << 10


class Made(TypedDict):
    epoch: int
    generators: States  # those that making the loaders drew from, before it did
    attributes: bytes | States  # the changes in the user's small ones, at that time


class Stored(TypedDict):
    made: Made
    load_epoch: float
    fetcher: Fetcher | None
    loaders: list[stored.Position]


class _Unstarted:
    """Stands in for a loader that is about to be restored, so that no worker starts and no sample loads in vain."""

    def __init__(self, loader: Sized) -> None:
        self._loader = loader

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[object]:
        return iter(())


class StageLoaders:
    """`is_over` says at a save whether the next thing that happens to the train loaders is a new epoch."""

    def __init__(
        self,
        loops: Loops,
        stage: str,
        patches: Patches,
        generators: Callable[[], Generators],
        is_over: Callable[[], bool],
        users: Callable[[], tuple[Objects | None, list[object]]],
    ) -> None:
        self.stage = stage
        self.trackers: list[Tracker] = []
        self._expected: Stored | None = None
        self._loops, self._generators, self._is_over = loops, generators, is_over
        self._users = users
        self._attributes_before = b""
        self._combined: Any = None
        self._diversion = Patches(patches.guard)
        self._before: States | None = None
        self._made: Made = {"epoch": 0, "generators": {}, "attributes": {}}
        self._late = loops.combined(stage) is not None and stage == "train"
        patches.callback(self.close)
        patches.wrap(loops.loop(stage), "setup_data", self._setup_data)
        if stage == "train":
            loops.before_first_iterator(patches, self._before_first_iterator)
        self._follow()

    def close(self) -> None:
        self._diversion.close()
        for tracker in self.trackers:
            tracker.close()
        self.trackers, self._combined = [], None

    def _setup_data(self, original: Callable[[], None]) -> None:
        """`train_dataloader()` may draw, look at the epoch or count. On a resume it sees what it saw before."""
        if not self._loops.will_load(self.stage):
            original()
            return
        generators, attributes = self._generators(), self._users()[0]
        if self._expected:
            made = self._expected["made"]
            with generators.preserved(), self._loops.in_epoch(made["epoch"]), contextlib.ExitStack() as undo:
                if isinstance(then := made.get("attributes"), dict):
                    old_attributes.write(_model.roots_of(self._loops), then, undo)
                elif attributes and then:
                    attributes.rewind(Changes.decode(then), undo)
                generators.write(made["generators"])
                original()
                self._follow()
            return
        self._before = generators.read()
        self._attributes_before = attributes.changes(_MADE_BYTES, since_start=True).encode() if attributes else b""
        original()
        self._follow()

    def _before_first_iterator(self, load_states: Callable[[], None]) -> None:
        self._follow()
        if not self._expected:
            load_states()

    def _follow(self) -> None:
        combined = self._loops.combined(self.stage)
        if self._before is not None:
            now = self._generators().read()
            drawn = {name: state for name, state in self._before.items() if now.get(name) != state}
            self._made = Made(
                epoch=self._loops.trainer.current_epoch, generators=drawn, attributes=self._attributes_before
            )
            self._before = None
        if combined is None:
            return
        # Lightning fetches one batch ahead if it cannot tell the last one by counting.
        back = int(self.stage == "train" and not all(length(each) is not None for each in combined.flattened))
        known = {id(tracker.loader): tracker for tracker in self.trackers}
        elder, roots = self._users()
        avoid = (self._loops.trainer, self._loops.trainer.lightning_module)
        self.trackers = [
            known.pop(id(loader))
            if id(loader) in known
            else Tracker(loader, f"{self.stage} loader {index}", self._diversion.guard, back, avoid, elder, roots=roots)
            for index, loader in enumerate(combined.flattened)
        ]
        if combined is not self._combined:
            self._diversion.close()
            self._combined = combined
            self._loops.divert(self._diversion, combined, self._iterables, self._own_states)

    def _iterables(self) -> list[object]:
        self._late = False
        return [_Unstarted(tracker.loader) for tracker in self.trackers] if self._expected else list(self.trackers)

    def _own_states(self) -> list[object]:
        """For Lightning's own checkpoint. Asked for its state, a StatefulDataLoader at rest would start an epoch."""
        loaders = [tracker.loader for tracker in self.trackers if has_own_state(tracker.loader)]
        return [
            {} if compat.is_stateful_loader(each) and not compat.has_iterator(each) else theirs(each.state_dict)
            for each in loaders
        ]

    def capture(self) -> Captured[Stored | None]:
        if self._loops.combined(self.stage) is None:
            return Captured(None)
        over = self.stage != "train" or self._is_over()
        fetcher = None if over else self._loops.fetcher_state()
        positions = [tracker.state(over, fetcher["waiting"] if fetcher else 0) for tracker in self.trackers]
        state = Stored(
            made=self._made, load_epoch=self._loops.load_epoch(self.stage), fetcher=fetcher, loaders=positions
        )
        risks = [Reason.LOADER_STARTED("the train loader")] * self._late
        return Captured(state, risks=risks + [risk for tracker in self.trackers for risk in tracker.risks()])

    def expect(self, saved: Stored | None) -> None:
        """Until `restore`, the loaders are made as they were in the run that saved, and are not started."""
        self._expected = saved

    def is_expected(self) -> bool:
        return self._expected is not None

    def restore(self, saved: Captured[Stored | None], transaction: Transaction) -> None:
        state = saved.state
        if state is None:
            return
        if self.stage == "train":
            self._loops.restart_fetcher()  # to let go of any real iterator
        self._made, self._expected = state["made"], None
        self._loops.set_load_epoch(self.stage, state["load_epoch"])
        if len(state["loaders"]) != len(self.trackers):
            if state["fetcher"]:
                self._loops.restart_fetcher()
            change = f"there were {len(state['loaders'])} {self.stage} loaders, and now there are {len(self.trackers)}"
            transaction.risks.append(Reason.LOADER_CHANGED(change))
            return
        for tracker, position in zip(self.trackers, state["loaders"]):
            transaction.undo.callback(tracker.reset)
            transaction.risks += tracker.restore(position)
        if fetcher := state["fetcher"]:
            iterators = [iter(tracker) if tracker.resumed else iter(()) for tracker in self.trackers]
            waiting = [next(iter(tracker.fetched_again), None) for tracker in self.trackers]
            self._loops.set_fetcher(fetcher, list(self.trackers), iterators, [waiting] * fetcher["waiting"])
        for tracker in self.trackers:
            tracker.fetched_again = []
