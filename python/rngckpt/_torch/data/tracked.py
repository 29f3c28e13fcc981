"""A loader for a loop that the user wrote, where nobody but the program knows which epoch comes next.

An epoch that has not run out is always saved as it stands. After a restore, the first `iter` either takes it up or lets
it go, by whether the program has set the same epoch again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypedDict

from ..._base import tree
from ..._base.errors import Error
from ..._base.patches import pickled_as
from ..._base.risks import Reason, Risk
from ..._session.part import Captured, Transaction
from ..._session.session import AT_RESUME, Session
from .. import compat
from . import stored
from .ahead import Lookahead
from .source import length
from .tracker import Tracker, Wrapper, begun_early

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_HELD = "batches fetched ahead"


class Stored(TypedDict, total=False):
    used: int
    ended: bool
    left: bool  # the program had left the epoch early
    left_before: bool
    epoch: int | None
    tracker: stored.Position
    epochs: int  # Fabric
    last: bool  # Accelerate
    calls: int
    iteration: int
    seed: int | None
    habit: tuple[int, int]  # of fetching ahead


class _Batches(Wrapper):
    def __init__(self, position: Position, iterator: Iterator[Any]) -> None:
        self._position, self.iterator = position, iterator

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        position = self._position
        if position.held:
            batch = position.held.pop(0)
        else:
            try:
                batch = next(self.iterator)
            except StopIteration:
                position.ended = True
                position.ahead.end_epoch()
                raise
            position.used += 1
        position.ahead.fetched(batch)
        return batch


class Position:
    """The part behind a `TrackedLoader`. A subclass follows a framework's wrapper around the DataLoader.

    `own_iter` is the loader's `__iter__` if the program calls ours in its place. The loader is then held weakly.
    """

    FIELDS: tuple[str, ...] = ("used", "ended", "held", "_left_before", "_told", "_epoch")
    tracker: Tracker
    is_collective = False  # the ranks talk to each other as they iterate
    judges_lookahead = True  # false where a framework's loop does the fetching

    def __init__(
        self, loader: DataLoader, label: str, session: Session, avoid: Iterable[Any] = (), own_iter: Any = None
    ) -> None:
        self.label, self.session, self._avoid, self._own_iter = label, session, avoid, own_iter
        self._loader: Callable[[], Any] = weakref.ref(loader) if own_iter else lambda: loader
        self.used = 0
        self.ended = True
        self.replaced = False  # by a later call of track
        self.saved: Stored | None = None  # the restored state, until the program iterates
        self._batches: weakref.ref[_Batches] | None = None
        self._left_before = False  # whether the program is in the habit of leaving epochs early
        self._told: int | None = None
        self._epoch: int | None = None
        self._followed = False
        self.ahead = Lookahead(session.backward_passes)
        self.held: list[Any] = []  # restored batches that the loop had fetched, and not yet trained on
        with session.guard:
            self.tracker = self._follow()
            self._followed = True
            # A wrapper is part of reference cycles. If the collector took the loader along, it would close the queues
            # of persistent workers before telling them to end, and then wait five seconds for each.
            weakref.finalize(self, id, self.tracker.source)

    @property
    def loader(self) -> DataLoader:
        return self._loader()

    def open(self) -> Iterator[Any]:
        """The loader's own iterator."""
        return (self._own_iter or iter)(self.loader)

    @property
    def is_open(self) -> bool:
        return not (self.ended or self._is_left())

    def warn(self, risk: Risk) -> None:
        self.session.warn(AT_RESUME, risk)

    def loaders(self) -> list[Any]:
        return [self.loader, *(self.tracker.source.inner if self._followed else ())]

    def objects(self) -> list[Any]:
        return [self.loader, *(self.tracker.objects() if self._followed else ())]

    def set_epoch(self, epoch: int) -> None:
        self._told = int(epoch)
        self._pass_on(epoch)

    def batches_used(self) -> int:
        if self.saved is not None:
            return self.used - len(self.held) if self._goes_on() else 0
        return 0 if self.ended or self._is_left() else self.used

    def iterate(self, goes_on: bool | None = None) -> Iterator[Any]:
        """`goes_on` says whether to take up a restored epoch, if the caller knows."""
        if self.replaced:
            self.replaced = False
            self.warn(Reason.UNTRACKED(f"a later call of track has replaced {self.label}"))
        self.session.epoch_begins()
        restored, self.session.restored = self.session.restored, None
        self.ahead.end_epoch()
        if self.saved is not None and self._decide(goes_on):
            if restored and self.used:  # the saving run did not come past the top of this epoch again
                self.session.generators().write(restored)
            iterator = self._take_up()
        else:
            self._left_before |= not self.ended
            self.used, self.ended, self.held = 0, False, []
            self._epoch = self._sampler_epoch() if self._told is None else self._told
            if self._followed:
                self.tracker.resumed = None  # a wrapper that was never asked for a batch has left it there
            iterator = self._begin() if self._followed else self.open()
        batches = _Batches(self, iterator)
        self.saved, self._told, self._batches = None, None, weakref.ref(batches)
        return batches

    def leave(self) -> None:
        """No more batches will be taken from this epoch, although its iterator lives."""
        self._batches = None

    def abandon(self) -> None:
        """The epoch's iterator is about to be dropped, unknown to the program."""

    @staticmethod
    def held_in(saved: Captured[Stored]) -> int:
        """How many batches the loop had fetched ahead."""
        return len(tree.decode(saved.data[_HELD])) if _HELD in saved.data else 0

    def bypass(self) -> None:
        """The program has taken the rest of the restored epoch from somewhere else."""
        if self.saved is not None and self._goes_on():
            self.warn(Reason.SKIPPED(self.label))
            self.saved, self.ended = None, True

    # ---- What a framework's loader does differently.

    def _follow(self) -> Tracker:
        return self._track(self.loader, base=bool(self._own_iter))

    def _track(self, loader: DataLoader, back: int = 0, base: bool = False) -> Tracker:
        early = begun_early.pop(loader, None) if compat.is_stateful_loader(loader) else None
        if early and early.source.back >= back:
            early.source.label = self.label
            return early
        return Tracker(loader, self.label, self.session.guard, back, self._avoid, base=base)

    def _samplers(self) -> list[Any]:
        batches = getattr(self.loader, "batch_sampler", None)
        return [batches, getattr(batches, "sampler", None), getattr(self.loader, "sampler", None)]

    def _pass_on(self, epoch: int) -> None:
        for each in (self.loader, *self._samplers(), getattr(self.loader, "dataset", None)):
            if callable(getattr(each, "set_epoch", None)):
                each.set_epoch(epoch)
                return

    def _sampler_epoch(self) -> int | None:
        """The epoch as the program tells it to a sampler such as DistributedSampler."""
        epochs = (getattr(each, "epoch", None) for each in self._samplers() if hasattr(each, "set_epoch"))
        return next((epoch for epoch in epochs if type(epoch) is int), None)

    def _begin(self) -> Iterator[Any]:
        return iter(self.tracker)

    def _take_up(self) -> Iterator[Any]:
        return iter(self.tracker)

    def _source_state(self) -> Stored:
        return {"tracker": self.tracker.state()}

    def _restore_source(self, state: Stored) -> None:
        pass

    # ---- Deciding where the program goes on.

    def _is_left(self) -> bool:
        return self._batches is None or self._batches() is None

    def _announced(self) -> int | None:
        """The epoch that the program has set since the restore, if that can be told."""
        assert self.saved is not None
        if self._epoch is None:
            return None
        if self._told is not None:
            return self._told
        epoch = self._sampler_epoch()
        # A sampler that is still at 0 may never be told, as is usual for validation.
        return None if epoch == self._epoch == 0 and self.saved["left"] else epoch

    def _goes_on(self) -> bool:
        assert self.saved is not None
        epoch = self._announced()
        return not self.ended and (not self.saved["left"] if epoch is None else epoch == self._epoch)

    def _decide(self, known: bool | None) -> bool:
        if self.ended:
            return False
        if known is not None:
            if not known:
                self._let_go(quietly=True)
            return known
        goes_on, label = self._goes_on(), self.label
        if self._announced() is None and not goes_on and not self._left_before:
            self.warn(Reason.EPOCH_UNKNOWN(f"{label} had been left at batch {self.used}, and starts a new epoch"))
        elif self._announced() is None and goes_on and self.used - len(self.held) == length(self.loader):
            self.warn(Reason.EPOCH_UNKNOWN(f"{label} was saved on its last batch, so its next epoch is empty"))
        if not goes_on:
            self._let_go()
        return goes_on

    def _let_go(self, quietly: bool = False) -> None:
        """Leave the restored epoch as the program that saved did: if nothing was left of it, by running out."""
        assert self.saved is not None
        tracker = self.tracker
        rest, tracker.resumed, tracker.fetched_again = tracker.fetched_again or tracker.resumed, None, []
        self.ended = not self.saved["left"]
        if self.ended and any(True for _ in rest or ()) and not quietly:
            self.warn(Reason.EPOCH_DROPPED(f"{self.label} was saved after batch {self.used} of epoch {self._epoch}"))

    # ---- Snapshots.

    def fields(self) -> dict[str, object]:
        own = {name: vars(self)[name] for name in self.FIELDS}
        return own | {"ahead": self.ahead.fields(), "batches": self._batches and self._batches()}

    def thaw(self, fields: dict[str, Any], tracker: dict[str, Any]) -> list[Risk]:
        vars(self).update({name: fields[name] for name in self.FIELDS})
        self.saved, self._batches = None, fields["batches"] and weakref.ref(fields["batches"])
        self.ahead.thaw(fields["ahead"])
        return self.tracker.thaw(tracker)

    # ---- Saving and restoring.

    def capture(self) -> Captured[Stored]:
        state = self.saved
        if state is None:
            # A loop that has been left after the ranks agreed to stop would have gone on.
            left = self._is_left() and not self.session.stopping
            state = Stored(
                used=self.used, ended=self.ended, left=left, left_before=self._left_before, epoch=self._epoch
            )
            state.update(self._source_state())
            state["habit"] = self.ahead.habit()
        captured = Captured(state, risks=self.tracker.risks())
        if held := self.held or (self.ahead.held() if self.saved is None and self.judges_lookahead else []):
            try:
                captured.data[_HELD] = tree.encode(held, objects=True)
            except Error:
                captured.risks.append(Reason.OBJECTS(f"the batch that was fetched ahead from {self.label}"))
        return captured

    def restore(self, saved: Captured[Stored], transaction: Transaction) -> None:
        transaction.undo.callback(self._set, self.capture().state)
        transaction.undo.callback(setattr, self, "held", self.held)
        transaction.risks += self._set(saved.state)
        self.held = tree.decode(saved.data[_HELD]) if _HELD in saved.data else []

    def _set(self, state: Stored) -> list[Risk]:
        self._restore_source(state)
        self.ahead.restore(*state.get("habit", (0, 0)))
        risks = self.tracker.restore(state["tracker"])
        self.used, self.ended, self._epoch = state["used"], state["ended"], state["epoch"]
        self._left_before, self.saved, self._told, self._batches = state["left_before"], state, None, None
        return risks


class TrackedLoader:
    """Yields what the loader yields, has its attributes, and pickles as it does."""

    def __init__(self, position: Position) -> None:
        self.rng_position = position

    def __reduce__(self) -> Any:
        return pickled_as(self.rng_position.loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "rng_position":
            raise AttributeError(name)
        return getattr(self.rng_position.loader, name)

    def __len__(self) -> int:
        return len(self.rng_position.loader)

    def __iter__(self) -> Iterator[Any]:
        return self.rng_position.iterate()

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch begins or goes on. The loader, or else its sampler, is told too."""
        self.rng_position.set_epoch(epoch)

    @property
    def position(self) -> int:
        """How many batches of this epoch have been used: `enumerate(loader, loader.position)`."""
        return self.rng_position.batches_used()


class StandIn:
    """Takes the place of the DataLoader inside a framework's wrapper, and gives it the tracker's batches."""

    def __init__(self, loader: DataLoader, batches: Callable[[], Any]) -> None:
        vars(self).update(rng_loader=loader, rng_batches=batches)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.rng_loader)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return pickled_as(self.rng_loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("rng_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.rng_loader, name, value)

    def __len__(self) -> int:
        return len(self.rng_loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rng_batches())


def unwrapped(loader: DataLoader) -> Any:
    return loader.rng_loader if type(loader) is StandIn else loader
