"""Describes a fit as traits, which tell it from the other fits of its process."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import itertools
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from .._base import sums
from .._native.run import Kind, Trait
from .._state import census
from .inputs import kind_of, trait
from .launch import Launch

if TYPE_CHECKING:
    import torch

_DEPTH, _MOST_TRAITS = 7, 200
_HEAD = re.compile(r"[^.\[]*\.?[^.\[]*")  # a root or a module, and one attribute of it


def literal(name: str, value: object, kind: Kind = Kind.BINDING) -> Trait:
    return Trait(name, str(value), str(value), kind)


def setting(name: str, value: object, outer: Launch) -> Trait:
    """One that the script has declared to its framework. After a requeue, an edit or a random id may explain it."""
    may_vary = outer.edited or (outer.requeued and type(value) is int and kind_of(str(value)) == Kind.VARYING)
    return trait(name, value, Kind.VARYING if may_vary else Kind.BINDING)


def _choices(name: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
    if isinstance(value, (type, types.FunctionType)):
        yield name, value.__qualname__
    elif isinstance(value, (int, float)):
        yield name, value
    elif isinstance(value, (argparse.Namespace, types.SimpleNamespace)) or dataclasses.is_dataclass(value):
        yield from _choices(name, getattr(value, "__dict__", None), depth)
    elif isinstance(value, Mapping) and depth < _DEPTH:
        for key in [each for each in value if isinstance(each, str)]:
            with contextlib.suppress(Exception):  # as from a configuration's value that is missing
                yield from _choices(f"{name}.{key}", value[key], depth + 1)


def hyperparameters(name: str, values: object, outer: Launch) -> Iterator[Trait]:
    """Their numbers, classes and functions."""
    return (setting(*each, outer) for each in itertools.islice(_choices(name, values, 0), _MOST_TRAITS))


def _digest(values: object) -> str:
    return sums.digest(ascii(values).encode())


def of_model(
    model: torch.nn.Module, roots: Mapping[str, object], avoid: tuple[object, ...], drawn: Kind
) -> Iterator[Trait]:
    """The model, and all that it and the `roots` lead to, except through the objects to `avoid`."""
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    yield literal("the model's class", type(model).__qualname__)
    yield literal("the model's shapes", [(name, is_lazy(each) or each.shape) for name, each in tensors.items()])
    yield literal(
        "the frozen parameters", [name for name, each in tensors.items() if not each.requires_grad], Kind.VARYING
    )
    yield literal("the model's weights", _digest(sorted(census.settings(tensors, avoid).items())), drawn)
    groups: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
    for path, digest in sorted(census.settings({"model": model, **roots}, (*avoid, *tensors.values())).items()):
        name = _HEAD.findall(path)[0]
        groups[name if name in groups or len(groups) < _MOST_TRAITS else "other values"].append((path, digest))
    yield from (literal(name, _digest(values), Kind.VARYING) for name, values in groups.items())
