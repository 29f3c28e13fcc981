"""Finds the models and loaders of this process that would make a resume inexact because nobody tracks them."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._base.risks import Reason, Risk

if TYPE_CHECKING:
    from torch.utils.data import Dataset


def _family(cls: type) -> Iterator[type]:
    yield cls
    for child in cls.__subclasses__():
        yield from _family(child)


def _look(models: list[object], datasets: list[Dataset]) -> list[str]:
    from . import compat

    ddp = sys.modules["torch"].nn.parallel.DistributedDataParallel
    classes = (*_family(ddp), *_family(compat.iterator_class()))
    found = []
    for thing in gc.get_referrers(*classes):  # an instance refers to its class
        if type(thing) not in classes:
            continue
        if not isinstance(thing, ddp):
            dataset = compat.dataset_in_use(thing)
            if dataset is not None and not any(dataset is each for each in datasets):
                found.append(f"a DataLoader of {type(dataset).__name__} is within an epoch or has persistent workers")
        elif not any(thing is each for each in models) and hasattr(thing, "reducer"):
            if thing.process_group.size() >= 3 and not thing.find_unused_parameters:
                found.append("a DistributedDataParallel model has three ranks or more")
    return sorted(set(found))


def risks(models: list[Any], datasets: list[Dataset], call: str) -> list[Risk]:
    """It searches the whole heap, which takes some tens of milliseconds once torch is loaded."""
    if "torch.utils.data" not in sys.modules or not _look(models, datasets):
        return []
    gc.collect()  # what was found may be garbage
    return [Reason.UNTRACKED(f"{text}, but was not given to {call}") for text in _look(models, datasets)]
