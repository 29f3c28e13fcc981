"""A loader that Accelerate has prepared.

Accelerate's wrapper counts the epochs and fetches ahead: one batch, or one for each rank if rank 0 dispatches them.
So a state goes back over those fetches, and a resume makes them again before the wrapper asks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from ._loader import Tracker
from ._messages import Error
from ._resumable import Resumable, StandIn, unwrapped


class _Counted:
    """Only the wrapper holds it, so workers end when they would without us."""

    def __init__(self, iterator: Iterator[Any], loader: Prepared) -> None:
        self._iterator, self._loader = iterator, loader

    def __iter__(self) -> _Counted:
        return self

    def __next__(self) -> Any:
        self._loader._calls += 1
        return next(self._iterator)


class Prepared(Resumable):
    def __init__(self, loader: Any, label: str, speaks: bool) -> None:
        if "base_dataloader" not in getattr(loader, "__dict__", {}):
            raise Error(f"rng-ckpt takes the loaders that accelerator.prepare returns, not a {type(loader).__name__}")
        if loader.use_stateful_dataloader:
            raise Error("rng-ckpt keeps a loader's position itself; set use_stateful_dataloader=False")
        inner = unwrapped(loader.base_dataloader)
        self._dispatches = type(loader).__name__ == "DataLoaderDispatcher"
        self._fetches = 1  # that this rank makes for one batch
        if self._dispatches:
            self._fetches = (
                0 if loader.state.process_index else 1 if loader.split_batches else loader.state.num_processes
            )
        super().__init__(loader, Tracker(inner, label, back=self._fetches), speaks)
        self._calls = 0
        self._resuming = False
        loader.base_dataloader = StandIn(inner, self._batches)

    def _batches(self) -> Iterator[Any]:
        tracker = self._tracker
        again, tracker.fetched_again = tracker.fetched_again if self._resuming else [], []
        self._calls = self._used * self._fetches if self._resuming else 0
        self._resuming = False
        batches = iter(tracker)
        return _Counted(itertools.chain(again, batches), self)

    def _pass_on(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def _sampler_epoch(self) -> None:
        return None

    def _begin(self) -> Iterator[Any]:
        return iter(self._loader)

    def _take_up(self) -> Iterator[Any]:
        assert self._saved is not None
        if not self._used:
            return iter(self._loader)
        return self._run_out() if self._saved["last"] else self._rest()

    def _run_out(self) -> Iterator[Any]:
        self._loader.iteration += 1
        yield from ()

    def _rest(self) -> Iterator[Any]:
        loader = self._loader
        synchronized, loader.rng_types = getattr(loader, "rng_types", None), None  # that was done as the pass began
        self._resuming = True
        for batch in loader:
            loader.rng_types = synchronized
            if self._dispatches and loader.end_of_dataloader and loader.remainder % loader.state.num_processes:
                self._warn("its last batch is filled up from the first after the resume; set drop_last=True")
            yield batch

    def _seedable_sampler(self) -> Any:
        sampler = None if self._dispatches else self._loader.get_sampler()
        return sampler if type(getattr(sampler, "initial_seed", None)) is int else None

    def _source_state(self) -> dict[str, Any]:
        last = bool(self._used and self._loader.end_of_dataloader)
        over = self._ended or last or not self._used
        return {
            "tracker": self._tracker.state(over, 0 if over else self._calls - self._used * self._fetches),
            "last": last,
            "calls": self._calls,
            "iteration": self._loader.iteration,
            "seed": getattr(self._seedable_sampler(), "initial_seed", None),
        }

    def _restore_source(self, state: dict[str, Any]) -> list[str]:
        self._loader.iteration, self._loader.end_of_dataloader = state["iteration"], state["last"]
        self._calls = state["calls"]
        if state["seed"] is not None and (sampler := self._seedable_sampler()) is not None:
            sampler.initial_seed = state["seed"]
        return self._tracker.restore(state["tracker"])
