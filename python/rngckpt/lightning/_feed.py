"""The loaders of one stage of a fit: how they were made, and where each of them stands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _torch_private
from .._generators import States
from .._holders import Generators, has_own_state
from .._loader import Tracker
from ._private import Loops, Patches


def _is_sized(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True


class _Held:
    """Stands in for a loader that is about to be restored, so that no worker starts and no sample loads in vain."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Any:
        return iter(())


class Feed:
    def __init__(self, loops: Loops, stage: str, patches: Patches, held: Callable[[], Generators]) -> None:
        self.stage = stage
        self.trackers: list[Tracker] = []
        self.saved: dict[str, Any] | None = None  # set until a resume has restored this feed
        self.holding = False
        self._loops = loops
        self._held = held
        self._combined: Any = None
        self._diversion = Patches()
        self._before: States | None = None
        self._made: dict[str, Any] = {"epoch": 0, "generators": {}}
        self._late = loops.combined(stage) is not None and stage == "train"
        patches.later(self.close)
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
        """`train_dataloader()` may draw, and may look at the epoch. On a resume it sees what it saw before."""
        if not self._loops.will_load(self.stage):
            original()
            return
        held = self._held()
        if self.saved:
            with held.preserved(), self._loops.in_epoch(self.saved["made"]["epoch"]):
                held.write(self.saved["made"]["generators"])
                original()
                self._follow()
            return
        self._before = held.read()
        original()
        self._follow()

    def _before_first_iterator(self, load_states: Callable[[], None]) -> None:
        self._follow()
        if not self.holding:
            load_states()

    def _follow(self) -> None:
        combined = self._loops.combined(self.stage)
        if self._before is not None:
            now = self._held().read()
            drawn = {name: state for name, state in self._before.items() if now.get(name) != state}
            self._made, self._before = {"epoch": self._loops.trainer.current_epoch, "generators": drawn}, None
        if combined is None:
            return
        if combined is not self._combined:
            self._diversion.close()
            self._combined = combined
            self._loops.divert(self._diversion, combined, self._iterables, self._own_states)
        # Lightning fetches one batch ahead if it cannot tell the last one by counting.
        back = int(self.stage == "train" and not all(map(_is_sized, combined.flattened)))
        known = {id(tracker.loader): tracker for tracker in self.trackers}
        avoid = (self._loops.trainer, self._loops.trainer.lightning_module)
        self.trackers = [
            known.pop(id(loader))
            if id(loader) in known
            else Tracker(loader, f"{self.stage} loader {index}", back, avoid)
            for index, loader in enumerate(combined.flattened)
        ]

    def _iterables(self) -> list[Any]:
        self._late = False
        return [_Held(tracker.loader) for tracker in self.trackers] if self.holding else list(self.trackers)

    def _own_states(self) -> list[Any]:
        """For Lightning's own checkpoint. Asked for its state, a StatefulDataLoader at rest would start a pass."""
        loaders = [tracker.loader for tracker in self.trackers if has_own_state(tracker.loader)]
        return [
            {}
            if _torch_private.is_stateful_loader(each) and not _torch_private.has_iterator(each)
            else each.state_dict()
            for each in loaders
        ]

    def doubts(self) -> list[str]:
        late = ["the train loader was started before rng-ckpt was set up; resume from a later epoch"] * self._late
        return late + [doubt for tracker in self.trackers for doubt in tracker.doubts()]

    def state(self, over: bool) -> dict[str, Any] | None:
        """With `over`, the next thing that happens to the loaders is a new pass."""
        if self._loops.combined(self.stage) is None:
            return None
        fetcher = None if over else self._loops.fetcher_state()
        return {
            "made": self._made,
            "load_epoch": self._loops.load_epoch(self.stage),
            "fetcher": fetcher,
            "loaders": [tracker.state(over, fetcher["waiting"] if fetcher else 0) for tracker in self.trackers],
        }

    def restore(self) -> list[str]:
        """Return the doubts. The global generators are left in no useful state."""
        saved, doubts = self.saved, []
        if saved is None:
            return []
        if self.stage == "train":
            self._loops.restart_fetcher()  # to let go of any real iterator
        self._made, self.saved, self.holding = saved["made"], None, False
        self._loops.set_load_epoch(self.stage, saved["load_epoch"])
        if len(saved["loaders"]) != len(self.trackers):
            if saved["fetcher"]:
                self._loops.restart_fetcher()
            return [f"there were {len(saved['loaders'])} {self.stage} loaders, and now there are {len(self.trackers)}"]
        for tracker, state in zip(self.trackers, saved["loaders"]):
            doubts += tracker.restore(state)
        if fetcher := saved["fetcher"]:
            iterators = [iter(tracker) if tracker.resumed else iter(()) for tracker in self.trackers]
            waiting = [next(iter(tracker.fetched_again), None) for tracker in self.trackers]
            self._loops.set_fetcher(fetcher, list(self.trackers), iterators, [waiting] * fetcher["waiting"])
        for tracker in self.trackers:
            tracker.fetched_again = []
        return doubts
