"""What a script must save besides its models and optimizers: schedulers, and modules such as a weight average.

Leaving one out may first matter long after the repeated steps, so those steps compare these objects themselves.
"""

from __future__ import annotations

import collections
import gc
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler

from ..._base import sums
from .. import compat

_MOST_CLASSES = 4  # of modules, since a step's fingerprints have little room


def instances(*bases: type) -> list[Any]:
    """It searches the whole heap."""
    things = gc.get_objects()
    classes = {cls for cls in set(map(type, things)) if issubclass(cls, bases)}
    return [each for each in things if type(each) in classes]


def outermost_modules() -> Iterator[Any]:
    """Those that no other holds."""
    layers = list(filter(compat.is_made, instances(torch.nn.Module)))
    inner = {id(child) for layer in layers for child in compat.tables(layer)[0].values()}
    return (each for each in layers if id(each) not in inner)


def _position(scheduler: Any) -> Any:
    """As much of its state as decides the rates to come."""
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return float(scheduler.best), int(scheduler.num_bad_epochs), int(scheduler.cooldown_counter)
    if type(scheduler) is lr_scheduler.StepLR:
        return float(scheduler.last_epoch % scheduler.step_size)
    return None if type(scheduler) is lr_scheduler.ExponentialLR else float(getattr(scheduler, "last_epoch", 0))


class Companions:
    """Those that exist when it is made, held weakly. `trained` are the ids of the models' parameters."""

    def __init__(self, trained: Collection[int]) -> None:
        schedulers = instances(lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau)
        self._schedulers = [weakref.ref(each) for each in schedulers]
        self._modules = [weakref.ref(each) for each in outermost_modules()]
        self._at_start = self._weights(trained)
        self.has_stepped = False

    def positions(self, optimizer: Any) -> Iterator[tuple[str, bytes]]:
        found = collections.defaultdict(list)
        for scheduler in (each() for each in self._schedulers):
            given = getattr(scheduler, "optimizer", None)
            if optimizer is given or optimizer is getattr(given, "optimizer", None):
                found[type(scheduler).__name__].append(repr(_position(scheduler)))
        return ((_name(name, len(each)), repr(sorted(each)).encode()) for name, each in sorted(found.items()))

    def _weights(self, trained: Collection[int]) -> dict[str, bytes]:
        found = collections.defaultdict(list)
        for module in (module for each in self._modules if (module := each()) is not None):
            if own := [each for each in torch.nn.Module.parameters(module) if id(each) not in trained]:
                found[type(module).__name__].append(sums.of_tensors(own))
        return {_name(name, len(each)): b"".join(sorted(sums.read(each))) for name, each in sorted(found.items())}

    def weights(self, trained: Collection[int]) -> list[tuple[str, bytes]]:
        """Once there has been a step, only of the modules that have changed. The others may never be used."""
        now = self._weights(trained).items()
        changed = [each for each in now if not self.has_stepped or each[1] != self._at_start.get(each[0])]
        return changed[:_MOST_CLASSES]


def _name(cls: str, count: int) -> str:
    """Only like names are compared, so a run that holds one copy more raises no alarm."""
    return f"the script's {cls}" if count == 1 else f"one of the script's {count} {cls}"
