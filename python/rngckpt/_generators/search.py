"""Finds the generators that objects hold.

A generator is named by the first path that leads to it, such as `module.noise.rng`. The search reads instance
dictionaries only, so it runs no property and no `__getattr__` of the user's.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import itertools
import random
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .._base.errors import describe
from .._base.risks import Reason, Risk
from . import kinds

MAX_DEPTH = 32
MAX_OBJECTS = 200_000
MAX_ITEMS = 256  # a longer container holds data, unless it begins with a generator, a dataset or a layer

# Samplers and datasets derive their order from such attributes. Other integers are left alone: one may index a
# cache that a new process has not filled.
_COUNTER_NAME = re.compile(r"_*(cur_|current_|base_)?(epoch|seed)(_count|_counter|_idx|_index|_num)?")

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_LIBRARIES = frozenset({"builtins", "numpy", "torch", "torchmetrics", "lightning", "pytorch_lightning", "rngckpt"})
_NEVER_ENTERED = frozenset({"logging", "threading", "multiprocessing", "concurrent", "asyncio", "rngckpt", "unittest"})


def is_counter(name: Any) -> bool:
    return bool(_COUNTER_NAME.fullmatch(str(name)))


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def is_users(thing: Any) -> bool:
    """Whether its class comes from neither Python nor a framework."""
    return _package(type(thing)) not in {*_LIBRARIES, "lightning_fabric", "torchdata"}


def _loaded(*paths: tuple[str, str]) -> tuple[type, ...]:
    return tuple(getattr(sys.modules[module], name) for module, name in paths if sys.modules.get(module))


def _attributes(thing: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def _names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_used(constant)


def methods(cls: type) -> list[types.FunctionType]:
    own = [base for base in cls.__mro__ if _package(base) not in _LIBRARIES]
    members = [inner for base in own for outer in vars(base).values() for inner in _unwrapped(outer)]
    return [member for member in members if isinstance(member, types.FunctionType)]


def _unwrapped(member: Any) -> tuple[Any, ...]:
    if isinstance(member, (staticmethod, classmethod)):
        return (member.__func__,)
    return member, _attributes(member).get("__wrapped__")


def _short(name: str) -> str:
    encoded = name.encode(errors="backslashreplace")
    if len(encoded) <= 200 and b"\0" not in encoded:
        return encoded.decode()
    return ascii(name)[1:160] + "~" + hashlib.sha256(encoded).hexdigest()[:16]


class Search:
    """One breadth-first search. A place is a container and a key, so that a replaced generator is noticed."""

    def __init__(self, roots: Mapping[str, Any], avoid: Iterable[Any], counters: bool) -> None:
        self.places: dict[str, tuple[Any, Any]] = {}
        self.owners: dict[str, dict[str, Any]] = {}
        self.risks: list[Risk] = []
        self._counters = counters
        self._types = kinds.types()
        self._leaves = (type, types.ModuleType, *_loaded(("torch", "Tensor"), ("numpy", "ndarray")))
        self._leaves += _loaded(("torch.utils.data.dataloader", "_BaseDataLoaderIter"))  # it is made anew
        self._parts = (*self._types, *_loaded(("torch.nn", "Module"), ("torch.utils.data", "Dataset")))
        # Keeping the objects keeps their ids from being used again.
        self._seen = {id(thing): thing for thing in (*avoid, *kinds.process_wide().values())}
        self._queue = collections.deque((name, roots, name, 0) for name in roots)
        while self._queue and len(self._seen) < MAX_OBJECTS:
            path, holder, key, depth = self._queue.popleft()
            try:
                self._visit(path, holder, key, depth)
            except Exception as error:  # an odd object must not end the job
                self.risks.append(Reason.SEARCH(f"{path} ({describe(error)})"))
        if self._queue:
            self.risks.append(Reason.SEARCH(f"{self._queue[0][0]}, after {MAX_OBJECTS} objects"))

    def _visit(self, path: str, holder: Any, key: Any, depth: int) -> None:
        thing = holder[key]
        cls = type(thing)
        if id(thing) in self._seen or issubclass(cls, self._leaves) or _package(cls) in _NEVER_ENTERED:
            return
        self._seen[id(thing)] = thing
        if issubclass(cls, random.SystemRandom):
            self.risks.append(Reason.STATELESS(f"{path}, a SystemRandom,"))
        elif issubclass(cls, self._types):
            self.places[_short(path)] = (holder, key)
        elif depth < MAX_DEPTH:
            for child, container, index in self._children(path, thing):
                if type(container[index]) not in _PLAIN:
                    self._queue.append((child, container, index, depth + 1))

    def _children(self, path: str, thing: Any) -> Iterator[tuple[str, Any, Any]]:
        cls = type(thing)
        if issubclass(cls, (list, tuple, collections.deque)):
            items = list(itertools.islice(thing, None if self._is_searched(thing) else 0))
            holder = thing if cls is list else items
            yield from ((f"{path}[{index}]", holder, index) for index in range(len(items)))
        elif issubclass(cls, dict):
            if self._is_searched(dict.values(thing)):
                holder = thing if cls is dict else dict(dict.items(thing))
                yield from ((f"{path}[{key}]", holder, key) for key in holder if type(key) in _PLAIN)
        elif cls is functools.partial:
            yield from ((f"{path}.{name}", [getattr(thing, name)], 0) for name in ("func", "args", "keywords"))
        elif cls is types.MethodType:
            yield f"{path}.__self__", [thing.__self__], 0
        elif cls is types.FunctionType:
            if _package(thing) not in _LIBRARIES:
                yield from self._globals(thing)
                for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or ()):
                    with contextlib.suppress(ValueError):  # an empty cell
                        yield f"{path}.{name}", [cell.cell_contents], 0
        else:
            yield from self._members(path, thing)

    def _is_searched(self, items: Any) -> bool:
        return len(items) <= MAX_ITEMS or issubclass(type(next(iter(items))), self._parts)

    def _members(self, path: str, thing: Any) -> Iterator[tuple[str, Any, Any]]:
        cls = type(thing)
        attributes = self.owners[path] = _attributes(thing)
        for name, value in list(attributes.items()):
            if self._counters and type(value) is int and is_counter(name):
                self.places[_short(f"{path}.{name}")] = (attributes, name)
            elif name == "_modules" and isinstance(value, dict):  # layers get the names that state_dict gives them
                yield from ((f"{path}.{layer}", value, layer) for layer in value)
            elif not (isinstance(value, (dict, set)) and not value):
                yield f"{path}.{name}", attributes, name
        if _package(cls) in _LIBRARIES:
            return
        for base in cls.__mro__:
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(base):
                    with contextlib.suppress(AttributeError):
                        yield f"{path}.{name}", [member.__get__(thing)], 0
                elif issubclass(type(member), self._types):
                    yield f"{base.__name__}.{name}", vars(base), name
        if id(cls) not in self._seen:
            self._seen[id(cls)] = cls
            for method in methods(cls):
                yield from self._globals(method)

    def _globals(self, function: types.FunctionType) -> Iterator[tuple[str, Any, Any]]:
        """The module-level generators that a function names, directly or through functions of its own module."""
        scope = function.__globals__
        module = str(scope.get("__name__")).replace("__mp_main__", "__main__")  # its name in a spawned worker
        for name in dict.fromkeys(_names_used(function.__code__)):
            value = scope.get(name)
            if issubclass(type(value), self._types) or (
                type(value) is types.FunctionType and value.__globals__ is scope
            ):
                yield f"{module}.{name}", scope, name
