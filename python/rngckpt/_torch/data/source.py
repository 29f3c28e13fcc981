"""A loader, and the facts about it that do not change from epoch to epoch."""

from __future__ import annotations

import sys
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from ..._base import plain
from ..._base.guard import Guard, theirs
from ..._base.risks import Reason, Risk
from ..._generators.group import Generators
from ..._generators.registry import has_own_state
from ..._generators.search import counters_of
from ..._state.walk import Scope
from .. import compat, objects
from . import inner

if TYPE_CHECKING:
    from torch.utils.data import DataLoader, Dataset

_HOLDERS = ("generator", "dataset", "collate_fn", "sampler", "batch_sampler")


def length(loader: DataLoader) -> int | None:
    try:
        return theirs(len, loader)
    except (TypeError, NotImplementedError):
        return None


def _holds_hugging_face(dataset: Dataset) -> bool:
    stream = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    return any(isinstance(each, stream) for each in (dataset, *plain.attributes(dataset).values()))


class Source:
    """`back` is how many calls of `next` a state may be asked to go back. `avoid` is not searched.

    With `base`, it is a DataLoader whose own `__iter__` is meant, whatever has been put around that. It is then held
    weakly, since its workers must end when the program lets go of it.
    """

    def __init__(
        self, loader: DataLoader, label: str, guard: Guard, back: int, avoid: Iterable[Any], base: bool
    ) -> None:
        self.label, self.guard, self.back, self.avoid = label, guard, back, avoid
        self._loader: Callable[[], Any] = weakref.ref(loader) if base else lambda: loader
        self._iterate = compat.own_iter(loader) if base else iter
        self.standard = standard = base or compat.is_standard_loader(loader)
        self.inner = [] if standard else list(inner.loaders_in(loader))
        self.mapped = standard and not isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self.workers: int = loader.num_workers if standard else 0
        self.persistent = standard and bool(loader.persistent_workers)
        self.is_hugging_face = standard and _holds_hugging_face(loader.dataset)
        self.dataset_has_state = standard and has_own_state(loader) and has_own_state(loader.dataset)
        self.dataset_has_state &= not self.is_hugging_face  # theirs is a position in one epoch, and nothing more
        roots = {name: getattr(loader, name) for name in _HOLDERS} if standard else {"loader": loader}
        self.generators = Generators(roots, avoid, counters=True)
        self._first_numbers = self._numbers()

    @property
    def loader(self) -> DataLoader:
        return self._loader()

    def iterate(self) -> Iterator[Any]:
        return self._iterate(self.loader)

    @property
    def sampler_attribute(self) -> str:
        return "sampler" if self.loader.batch_sampler is None else "batch_sampler"

    def scope(self, kept: Collection[Any]) -> Scope:
        """The objects whose attributes go with the loader's position. One that has a state keeps its own."""
        loader, avoid = self.loader, (*self.avoid, *kept)
        if not self.standard:
            roots = {} if has_own_state(loader) else {"loader": loader}
            for index, each in enumerate(each for each in self.inner if not each.persistent_workers):
                roots |= {f"inner {index}: {name}": getattr(each, name) for name in _HOLDERS}
            return objects.data_scope(roots, avoid)
        roots = {name: getattr(loader, name) for name in ("dataset", self.sampler_attribute, "collate_fn")}
        return objects.data_scope(
            roots, (*avoid, *([loader.dataset] if self.dataset_has_state and not self.mapped else []))
        )

    def has_live_workers(self) -> bool:
        return self.persistent and compat.has_iterator(self.loader)

    def stateful_objects(self) -> dict[str, Any]:
        """What keeps a `state_dict` between epochs, by its key in a position."""
        if self.standard:
            return {"dataset": self.loader.dataset} if self.dataset_has_state else {}
        return {"loader": self.loader} if has_own_state(self.loader) else {}

    def shape(self) -> dict[str, Any]:
        """The settings that must be the same at a resume."""
        if not self.standard:
            return {}
        loader = self.loader
        shape = {name: getattr(loader, name) for name in ("num_workers", "persistent_workers", "prefetch_factor")}
        shape["batch_size"] = loader.batch_size and int(loader.batch_size)
        if self.mapped and hasattr(loader.dataset, "__len__"):
            shape["dataset length"] = length(loader.dataset)
        if isinstance(loader.dataset, torch.utils.data.Subset):  # a random_split that was not seeded
            shape["subset checksum"] = zlib.crc32(repr([int(i) for i in loader.dataset.indices[:1024]]).encode())
        return shape

    def _numbers(self) -> dict[str, int]:
        owner = self.loader.dataset if self.standard else self.loader
        found = ((name, value) for name, value in plain.attributes(owner).items() if type(value) is int)
        return {name: value for name, value in found if name not in counters_of(type(owner))}

    def may_keep_position(self) -> bool:
        """Whether an iterable that was left in the middle shows signs of going on from there."""
        iterable = self.loader.dataset if self.standard else self.loader
        if self.workers:
            return self.persistent and (hasattr(iterable, "__next__") or has_own_state(iterable))
        return hasattr(iterable, "__next__") or self._numbers() != self._first_numbers

    def risks(self) -> list[Risk]:
        loader, label, risks = self.loader, self.label, self.generators.risks
        if self.workers and not getattr(loader, "in_order", True):
            risks.append(Reason.OUT_OF_ORDER(label))
        if self.workers and not self.mapped and getattr(loader, "snapshot_every_n_steps", 1) != 1:
            risks.append(Reason.SNAPSHOTS(label))
        if self.persistent and isinstance(loader.dataset, torch.utils.data.IterDataPipe):
            risks.append(Reason.HIDDEN_WORKERS(f"{label}, which keep a DataPipe's seed,"))
        hidden = not self.standard and getattr(loader, "num_workers", None)
        if hidden and (has_own_state(loader) or (getattr(loader, "persistent_workers", False) and not self.inner)):
            risks.append(Reason.HIDDEN_WORKERS(f"{label}, a {type(loader).__name__},"))
        return risks
