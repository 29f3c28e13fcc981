"""A loader that Accelerate has prepared.

Accelerate's wrapper counts the epochs and fetches ahead: one batch, or one for each rank if rank 0 dispatches them.
So a state goes back over those fetches, and a resume makes them again before the wrapper asks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._base.errors import Error
from .._base.risks import Reason
from .._session.session import Session
from .._torch.data.tracked import Position, StandIn, Stored, unwrapped
from .._torch.data.tracker import Tracker, Wrapper

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


def is_prepared(loader: DataLoader) -> bool:
    return any(cls.__module__ == "accelerate.data_loader" for cls in type(loader).__mro__)


class _Counted(Wrapper):
    """Only the wrapper holds it, so workers end when they would without us."""

    def __init__(self, iterator: Iterator[object], position: PreparedPosition) -> None:
        self._iterator, self._position = iterator, position

    def __iter__(self) -> _Counted:
        return self

    def __next__(self) -> object:
        self._position.calls += 1
        return next(self._iterator)


class PreparedPosition(Position):
    FIELDS = (*Position.FIELDS, "calls", "_resuming")
    is_collective = True

    def __init__(self, loader: DataLoader, label: str, session: Session, avoid: Any = (), own_iter: Any = None) -> None:
        if not is_prepared(loader):
            raise Error(f"rng-ckpt takes the loaders that accelerator.prepare returns, not a {type(loader).__name__}")
        if getattr(loader, "use_stateful_dataloader", False) and not own_iter:
            raise Error("rng-ckpt keeps a loader's position itself; set use_stateful_dataloader=False")
        self.calls = 0
        self._resuming = False
        self._dispatches = type(loader).__name__ == "DataLoaderDispatcher"
        super().__init__(loader, label, session, avoid, own_iter)

    def _follow(self) -> Tracker:
        loader, self._fetches = self.loader, 1  # that this rank makes for one batch
        if self._dispatches:
            self._fetches = (
                0 if loader.state.process_index else 1 if loader.split_batches else loader.state.num_processes
            )
        tracker = self._track(unwrapped(vars(loader)["base_dataloader"]), self._fetches)
        loader.base_dataloader = StandIn(tracker.loader, self._inner_batches)
        return tracker

    def _inner_batches(self) -> Iterator[object]:
        tracker = self.tracker
        again, tracker.fetched_again = tracker.fetched_again if self._resuming else [], []
        self.calls = self.used * self._fetches if self._resuming else 0
        self._resuming = False
        return _Counted(itertools.chain(again, iter(tracker)), self)

    def abandon(self) -> None:
        if self.is_open and self.used:
            self.loader.end()

    def _pass_on(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def _sampler_epoch(self) -> None:
        return None

    def _begin(self) -> Iterator[object]:
        return self.open()

    def _take_up(self) -> Iterator[object]:
        assert self.saved is not None
        if not self.used:
            return self.open()
        return self._run_out() if self.saved["last"] else self._rest()

    def _run_out(self) -> Iterator[object]:
        self.loader.iteration += 1
        yield from ()

    def _rest(self) -> Iterator[object]:
        loader = self.loader
        synchronized, loader.rng_types = getattr(loader, "rng_types", None), None  # that was done as the epoch began
        self._resuming = True
        for batch in self.open():
            loader.rng_types = synchronized
            if self._dispatches and loader.end_of_dataloader and loader.remainder % loader.state.num_processes:
                self.warn(Reason.PADDED(self.label))
            yield batch

    def _seedable_sampler(self) -> Any:
        sampler = None if self._dispatches else self.loader.get_sampler()
        return sampler if type(getattr(sampler, "initial_seed", None)) is int else None

    def _source_state(self) -> Stored:
        last = bool(self.used and self.loader.end_of_dataloader)
        over = self.ended or last or not self.used
        return {
            "tracker": self.tracker.state(over, 0 if over else self.calls - self.used * self._fetches),
            "last": last,
            "calls": self.calls,
            "iteration": self.loader.iteration,
            "seed": getattr(self._seedable_sampler(), "initial_seed", None),
        }

    def _restore_source(self, state: Stored) -> None:
        self.loader.iteration, self.loader.end_of_dataloader = state["iteration"], state["last"]
        self.calls = state["calls"]
        if state["seed"] is not None and (sampler := self._seedable_sampler()) is not None:
            sampler.initial_seed = state["seed"]
