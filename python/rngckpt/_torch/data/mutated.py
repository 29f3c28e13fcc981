"""What samplers and iterable datasets carry from one epoch to the next, apart from generators.

`random.shuffle(self.indices)` makes each epoch's order depend on all earlier ones, and so does a count of calls. Such
attributes are saved if they have changed since the object was first seen.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..._base import tensors, tree
from ..._base.errors import Error
from ..._base.risks import Reason, Risk
from ..._generators.search import is_users
from ..._native.context import States
from .recording import fingerprint

PREFIX = "memory:"
LOST = "lost"  # the kind of a state that could not be kept


def samplers(path: str, sampler: Any, dataset: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The user's own samplers, however they are wrapped."""
    is_part = isinstance(sampler, torch.utils.data.Dataset) or hasattr(type(sampler), "__iter__")
    if depth < 5 and is_part and sampler is not dataset and not isinstance(sampler, (torch.Tensor, type)):
        if is_users(sampler):
            yield path, sampler
        for name, value in getattr(sampler, "__dict__", {}).items():
            yield from samplers(f"{path}.{name}", value, dataset, depth + 1)


def _checksum(value: Any) -> Any:
    """Objects have no fingerprint, but their order shows in their ids."""
    if type(value) is list:
        return len(value), fingerprint(value), [id(item) for item in value[:64] if is_users(item)]
    return fingerprint(value)


def _is_sequence(value: Any) -> bool:
    return type(value) is list or type(value).__name__ == "ndarray" or tensors.is_dense(value)


class MutatedAttributes:
    """It follows the sequences of all `owners`, and the integers of those named in `counting`."""

    def __init__(self, owners: dict[str, Any], counting: set[str], room: int) -> None:
        self._room = room
        self._places: dict[str, tuple[dict[str, Any], str, Any, Any]] = {}
        for path, owner in owners.items():
            attributes = getattr(owner, "__dict__", {})
            for name, value in attributes.items():
                if _is_sequence(value) or (type(value) is int and path in counting):
                    self._places[f"{PREFIX}{path}.{name}"] = attributes, name, value, _checksum(value)

    def read(self) -> States:
        states = {}
        for key, (attributes, name, first, checksum) in self._places.items():
            value: Any = attributes.get(name)
            if type(value) is not type(first) or _checksum(value) == checksum:
                continue
            if data := self._encoded(value):
                states[key] = tree.KIND, data
            elif value is first:  # a sequence that was replaced has most likely been made from nothing
                states[key] = LOST, b""
        return states

    def _encoded(self, value: Any) -> bytes | None:
        if isinstance(value, list) and len(value) > self._room // 2:
            return None
        try:
            data = tree.encode(value)
        except Error:
            return None
        return data if len(data) <= self._room else None

    def write(self, states: States) -> None:
        for key, (kind, data) in states.items():
            if key in self._places and kind != LOST:
                attributes, name, first, _ = self._places[key]
                value = tree.decode(data)
                if isinstance(first, list) and attributes.get(name) is first:
                    attributes[name][:] = value
                else:
                    attributes[name] = value


def risks(label: str, states: States | None) -> list[Risk]:
    lost = (key.removeprefix(PREFIX) for key, (kind, _) in (states or {}).items() if kind == LOST)
    return [Reason.MUTATED(f"{name} of {label}") for name in lost]
