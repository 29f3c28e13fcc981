"""Finds the generators that objects hold. Each is named by the first path to it, such as `module.noise.rng`."""

from __future__ import annotations

import dis
import functools
import inspect
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._base import plain, sums
from .._base.risks import Reason, Risk
from .._state import describe, graph
from .._state.walk import REPORTERS, Scope, Walk
from . import kinds

_ADDING = ("INPLACE_ADD", "+=")


def _stored_by(function: object, only_sums: bool) -> Iterator[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)  # type: ignore[arg-type]
    if code and not (only_sums and code.co_flags & inspect.CO_GENERATOR):
        steps = list(dis.get_instructions(code))
        for earlier, step in zip(steps, steps[2:]):
            if step.opname == "STORE_ATTR" and (
                not only_sums or earlier.opname in _ADDING or earlier.argrepr in _ADDING
            ):
                yield step.argval


@plain.per_class
def told_epochs(cls: type) -> frozenset[str]:
    """The attributes that `set_epoch` sets."""
    return frozenset(
        name for base in cls.__mro__ if "set_epoch" in vars(base) for name in _stored_by(vars(base)["set_epoch"], False)
    )


@plain.per_class
def counters_of(cls: type) -> frozenset[str]:
    """Integers from which an order may be derived: those, what a method counts up, and the seed of torch's sampler."""
    methods = (each for base in cls.__mro__ for each in vars(base).values() if type(each) is types.FunctionType)
    is_seeded = issubclass(cls, getattr(sys.modules.get("torch.utils.data"), "DistributedSampler", ()))
    return told_epochs(cls) | {name for each in methods for name in _stored_by(each, True)} | set(["seed"] * is_seeded)


def _name(keys: list[graph.Key]) -> str:
    name = graph.spell(keys, as_stored=True)
    encoded = name.encode(errors="backslashreplace")
    if len(encoded) <= 200 and b"\0" not in encoded:
        return encoded.decode()
    return ascii(name)[1:160] + "~" + sums.digest(encoded)[:16]


class Search:
    """A place is a container and a key, so that a replaced generator is noticed."""

    def __init__(self, roots: Mapping[str, object], avoid: Iterable[object], counters: bool) -> None:
        self.places: dict[str, tuple[Any, Any]] = {}
        self.epochs: list[str] = []  # the counters that `set_epoch` sets
        self.risks: list[Risk] = []
        iterator = getattr(
            sys.modules.get("torch.utils.data.dataloader"), "_BaseDataLoaderIter", None
        )  # it is made anew
        special = {iterator: describe.handle} if iterator else {}
        passed_over = (*avoid, *kinds.process_wide().values())
        walk = Walk(Scope(roots, avoid=passed_over, closed=REPORTERS, special=special), shallow=True)
        self._origins, classes, avoided = walk.origins, kinds.types(), set(map(id, passed_over))
        self._owners = {index: each for index, each in walk.objects.items() if walk.nodes[index][0] == "object"}
        for index, thing in walk.objects.items():
            if issubclass(type(thing), classes) and id(thing) not in avoided:
                self._add(walk, index, thing)
        for index, owner in self._owners.items() if counters else ():
            attributes = describe.own_parts(owner).get(graph.DICT, {})
            for key in sorted(each for each in counters_of(type(owner)) if type(attributes.get(each)) is int):
                name = _name([*graph.keys_to(self._origins, index), graph.DICT, key])
                self.places[name] = attributes, key
                self.epochs += [name] * (key in told_epochs(type(owner)))

    def _add(self, walk: Walk, index: int, generator: object) -> None:
        (parent, key), name = walk.origins[index], _name(graph.keys_to(walk.origins, index))
        holder = walk.objects.get(parent)
        if isinstance(generator, random.SystemRandom):
            self.risks.append(Reason.STATELESS(f"{name}, a SystemRandom,"))
        else:
            self.places[name] = (
                (holder, key) if type(holder) in (dict, list) and not graph.is_meta(key) else ([generator], 0)
            )

    @functools.cached_property
    def owners(self) -> dict[str, dict[str, Any]]:
        """The dictionary of each object."""
        found = {graph.spell(graph.keys_to(self._origins, i), as_stored=True): each for i, each in self._owners.items()}
        return {name: describe.own_parts(each).get(graph.DICT, {}) for name, each in found.items()}
