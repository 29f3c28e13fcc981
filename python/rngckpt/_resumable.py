"""A loader for a loop that the user wrote, where nobody but the program knows which epoch comes next.

A pass that has not run out is always saved as it stands. After a restore, the first `iter` either takes it up or lets
it go, by whether the program has set the same epoch again.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from ._loader import Tracker
from ._messages import warn

_REMEDY = "call its set_epoch(epoch) at the start of each epoch"


class _Batches:
    def __init__(self, loader: Resumable, iterator: Iterator[Any]) -> None:
        self._loader, self._iterator = loader, iterator

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        try:
            batch = next(self._iterator)
        except StopIteration:
            self._loader._ended = True
            raise
        self._loader._used += 1
        return batch


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


class Resumable:
    """Yields what the loader yields, and has its attributes. Methods named `rng_*` are for rng-ckpt's own use."""

    def __init__(self, loader: Any, tracker: Tracker, speaks: bool) -> None:
        self._loader, self._tracker, self._speaks = loader, tracker, speaks
        self._pass: weakref.ref[_Batches] | None = None
        self._used = 0
        self._ended = True
        self._left_before = False  # whether the program is in the habit of leaving passes early
        self._told: int | None = None
        self._epoch: int | None = None
        self._saved: dict[str, Any] | None = None  # the restored state, until the program iterates
        self._replaced = False
        # A wrapper is part of reference cycles. If the collector took the loader along, it would close the queues of
        # persistent workers before telling them to end, and then wait five seconds for each.
        weakref.finalize(self, id, tracker.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch begins or goes on. The loader, or else its sampler, is told too."""
        self._told = int(epoch)
        self._pass_on(epoch)

    @property
    def position(self) -> int:
        """How many batches of this epoch have been used: `enumerate(loader, loader.position)`."""
        if self._saved is not None:
            return self._used if self._goes_on() else 0
        return 0 if self._ended or self._is_left() else self._used

    def __iter__(self) -> Iterator[Any]:
        if self._replaced:
            self._replaced = False
            self._warn("a later call of track has replaced it; give all models and loaders to one call")
        if self._saved is not None and self._decide():
            iterator = self._take_up()
        else:
            self._left_before |= not self._ended
            self._used, self._ended = 0, False
            self._tracker.resumed = None  # a wrapper that was never asked for a batch has left it there
            self._epoch = self._sampler_epoch() if self._told is None else self._told
            iterator = self._begin()
        batches = _Batches(self, iterator)
        self._saved, self._told, self._pass = None, None, weakref.ref(batches)
        return batches

    def _warn(self, text: str) -> None:
        if self._speaks:
            warn(f"this run is not resumed exactly: {self._tracker.label}: {text}")

    # ---- What a framework's loader does differently.

    def _samplers(self) -> list[Any]:
        batches = getattr(self._loader, "batch_sampler", None)
        return [batches, getattr(batches, "sampler", None), getattr(self._loader, "sampler", None)]

    def _pass_on(self, epoch: int) -> None:
        for each in (self._loader, *self._samplers(), getattr(self._loader, "dataset", None)):
            if callable(getattr(each, "set_epoch", None)):
                each.set_epoch(epoch)
                return

    def _sampler_epoch(self) -> int | None:
        """The epoch as the program tells it to a sampler such as DistributedSampler."""
        epochs = (getattr(each, "epoch", None) for each in self._samplers() if hasattr(each, "set_epoch"))
        return next((epoch for epoch in epochs if type(epoch) is int), None)

    def _begin(self) -> Iterator[Any]:
        return iter(self._tracker)

    def _take_up(self) -> Iterator[Any]:
        return iter(self._tracker)

    def _let_go(self) -> None:
        """Leave the restored pass as the program that saved did: if nothing was left of it, by running out."""
        assert self._saved is not None
        tracker = self._tracker
        rest, tracker.resumed, tracker.fetched_again = tracker.fetched_again or tracker.resumed, None, []
        self._ended = not self._saved["left"]
        if self._ended and any(True for _ in rest or ()):
            self._warn(f"it was saved after batch {self._used} of epoch {self._epoch}; go on with that epoch")

    def _source_state(self) -> dict[str, Any]:
        return {"tracker": self._tracker.state()}

    def _restore_source(self, state: dict[str, Any]) -> list[str]:
        return self._tracker.restore(state["tracker"])

    # ---- Deciding where the program goes on.

    def _is_left(self) -> bool:
        return self._pass is None or self._pass() is None

    def _announced(self) -> int | None:
        """The epoch that the program has set since the restore, if that can be told."""
        assert self._saved is not None
        if self._epoch is None:
            return None
        if self._told is not None:
            return self._told
        epoch = self._sampler_epoch()
        # A sampler that is still at 0 may never be told, as is usual for validation.
        return None if epoch == self._epoch == 0 and self._saved["left"] else epoch

    def _goes_on(self) -> bool:
        assert self._saved is not None
        epoch = self._announced()
        return not self._ended and (not self._saved["left"] if epoch is None else epoch == self._epoch)

    def _decide(self) -> bool:
        assert self._saved is not None
        if self._ended:
            return False
        goes_on = self._goes_on()
        if self._announced() is None and self._speaks:
            if not goes_on and not self._left_before:
                warn(
                    f"{self._tracker.label} was saved after its loop had been left at batch {self._used}, so it "
                    f"starts a new epoch; to be sure of that, or to go on with the old one, {_REMEDY}"
                )
            elif goes_on and self._used == _length(self._loader):
                warn(
                    f"{self._tracker.label} was saved on its last batch, so its next pass is empty, which is exact "
                    f"only if the program goes on with the epoch of the save; to be sure, {_REMEDY}"
                )
        if not goes_on:
            self._let_go()
        return goes_on

    # ---- Saving and restoring.

    def rng_state(self, stopping: bool) -> dict[str, Any]:
        """With `stopping`, a loop that has been left would have gone on but for a warning signal."""
        if self._saved is not None:
            return self._saved
        return {
            "used": self._used,
            "ended": self._ended,
            "left": self._is_left() and not stopping,
            "left_before": self._left_before,
            "epoch": self._epoch,
            **self._source_state(),
        }

    def rng_restore(self, state: dict[str, Any]) -> list[str]:
        doubts = self._restore_source(state)
        self._used, self._ended, self._epoch = state["used"], state["ended"], state["epoch"]
        self._left_before, self._saved, self._told, self._pass = state["left_before"], state, None, None
        return doubts

    def rng_doubts(self) -> list[str]:
        return self._tracker.doubts()

    def rng_progress(self) -> tuple[int, bool]:
        """How many batches the latest pass has given, and whether it has run out."""
        return self._used, self._ended

    def rng_is_untouched(self) -> bool:
        """Whether it has been restored, and not iterated since."""
        return self._saved is not None

    def rng_bypassed(self, text: str) -> None:
        """The program has taken the rest of the restored pass from somewhere else."""
        if self._saved is not None and self._goes_on():
            self._warn(text)
            self._saved, self._ended = None, True

    def rng_leave(self) -> None:
        """No more batches will be taken from this pass, although its iterator lives."""
        self._pass = None

    def rng_replaced(self) -> None:
        self._replaced = True


class StandIn:
    """Takes the place of the DataLoader inside a framework's wrapper, and gives it the tracker's batches."""

    def __init__(self, loader: Any, batches: Any) -> None:
        vars(self).update(rng_loader=loader, rng_batches=batches)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.rng_loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("rng_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.rng_loader, name, value)

    def __len__(self) -> int:
        return len(self.rng_loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rng_batches())


def unwrapped(loader: Any) -> Any:
    return loader.rng_loader if type(loader) is StandIn else loader
