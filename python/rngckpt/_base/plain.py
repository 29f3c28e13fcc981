"""Plain data: numbers, strings, arrays, tensors, and containers and small objects made of those."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import os
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from . import sums, tensors

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
CONTAINERS = (list, tuple, set, frozenset, collections.deque, dict)

_MAX_DEPTH = 12

Result = TypeVar("Result")


def per_class(function: Callable[[type], Result]) -> Callable[[type], Result]:
    """Remembers the answers for the latest classes."""
    return functools.lru_cache(4096)(function)


@functools.cache
def is_installed(module: str) -> bool:
    """Whether a module comes with Python or from a package, and so is not the user's own code."""
    path = getattr(sys.modules.get(module), "__file__", None)
    if path is None:
        return module in sys.builtin_module_names
    return module != "__main__" and ("-packages/" in path or path.startswith(os.path.dirname(os.__file__) + os.sep))


def is_record_class(cls: Any) -> bool:
    """Whether an instance is no more than its attributes, and can be made without running any code."""
    if cls in (types.SimpleNamespace, argparse.Namespace):
        return True
    simple = isinstance(cls, type) and cls.__new__ is object.__new__ and not hasattr(cls, "__del__")  # type: ignore[comparison-overlap]
    is_layer = "torch" in sys.modules and simple and issubclass(cls, sys.modules["torch"].nn.Module)
    return simple and not is_layer and (dataclasses.is_dataclass(cls) or not is_installed(cls.__module__))


@per_class
def slots(cls: type) -> dict[str, Any]:
    own = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return {name: each for names in own for name, each in names.items() if type(each) is types.MemberDescriptorType}


def attributes(thing: Any) -> dict[str, Any]:
    """Its own dictionary, or a copy if it has slots. No code of the user's runs."""
    found: Any = None
    with contextlib.suppress(AttributeError):
        found = object.__getattribute__(thing, "__dict__")
    found = found if isinstance(found, dict) else {}
    for name, slot in slots(type(thing)).items():
        with contextlib.suppress(AttributeError):
            found = {**found, name: slot.__get__(thing)}
    return found  # type: ignore[no-any-return]


def pieces(value: object) -> sums.Pieces:
    """For a fingerprint. It owes nothing to the walk, and takes what is not plain data by its class alone."""
    text: list[str] = []
    found: list[object] = []

    def add(value: Any, within: tuple[int, ...]) -> None:
        cls, numpy, torch = type(value), sys.modules.get("numpy"), sys.modules.get("torch")
        if cls in SCALARS:
            text.append(repr(value.rpartition(os.sep)[2] if cls is str else value))  # a path's folder may be another
        elif torch and issubclass(cls, torch.Tensor):
            text.append(f"{value.dtype}{tuple(value.shape)}" if tensors.is_dense(value) else cls.__name__)
            found.append(value)
        elif numpy and issubclass(cls, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biufcSU":
            text.extend([f"{value.dtype}{tuple(value.shape)}", str(zlib.crc32(value.tobytes()))])
        elif issubclass(cls, enum.Enum):
            text.append(str(value.name))
        else:
            is_open = id(value) not in within and len(within) <= _MAX_DEPTH
            is_builtin = issubclass(cls, (*CONTAINERS, collections.UserDict))
            text.extend([] if is_builtin and is_open else [cls.__name__])
            if is_open and (is_builtin or is_record_class(cls) or isinstance(value, Mapping)):
                items = (
                    value.items() if isinstance(value, Mapping) else value if is_builtin else attributes(value).items()
                )
                text.append(f"[{len(items)}")
                for item in sorted(items, key=repr) if issubclass(cls, (set, frozenset)) else items:
                    add(item, (*within, id(value)))

    add(value, ())
    joined = " ".join(text).encode(errors="backslashreplace")
    return [joined, *sums.of_tensors(found)] if found else [joined]


def leaves(value: object, depth: int = 0) -> Iterator[Any]:
    if depth < 8 and isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item, depth + 1)
    else:
        yield value
