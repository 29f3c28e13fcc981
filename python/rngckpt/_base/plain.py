"""Plain data: numbers, strings, arrays, tensors, and containers and small objects made of those."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import os
import sys
import types
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from . import sums, tensors

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
CONTAINERS = (list, tuple, set, frozenset, collections.deque, dict)
MAX_BYTES = 256 << 20

_ITEMS_READ = 1024
_BYTES_READ = 16 << 20
_MAX_DEPTH = 12
_BYTES_PER_ITEM, _BYTES_PER_ARRAY = 64, 1024  # they stand for the time of encoding, too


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


def _slots(cls: type) -> dict[str, Any]:
    own = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return {name: each for names in own for name, each in names.items() if type(each) is types.MemberDescriptorType}


slots: Callable[[type], dict[str, Any]] = functools.lru_cache(1024)(_slots)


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


class Summary:
    """One pass over a value, for its checksum and its size.

    With `sampled`, a long container or a large array is read only in part, and a path counts by its last name.
    `foreign` are the things in it that are not plain, or that `is_reference` picks.
    """

    def __init__(self, value: Any, sampled: bool, is_reference: Callable[[Any], bool] = lambda _: False) -> None:
        self.size = 0
        self.foreign: list[Any] = []
        self.has_floats = False  # in an array
        self._sampled, self._is_reference = sampled, is_reference
        self._text: list[str] = []
        self._tensors: list[Any] = []
        self._within: set[int] = set()
        self._add(value, 1)

    @property
    def fits(self) -> bool:
        return not self.foreign and self.size <= MAX_BYTES

    def pieces(self) -> sums.Pieces:
        text = " ".join(self._text).encode(errors="backslashreplace")
        return [text, *sums.of_tensors(self._tensors)] if self._tensors else [text]

    def _add(self, value: Any, weight: int) -> None:
        cls, numpy, torch = type(value), sys.modules.get("numpy"), sys.modules.get("torch")
        self.size += _BYTES_PER_ITEM * weight
        if cls in SCALARS:
            self.size += len(value) * weight if cls in (str, bytes) else 0
            self._text.append(repr(value.rpartition(os.sep)[2] if cls is str else value))
        elif self._is_reference(value) or id(value) in self._within or len(self._within) > _MAX_DEPTH:
            self._add_foreign(value)
        elif torch and issubclass(cls, torch.Tensor):
            self._add_tensor(value, weight)
        elif numpy and issubclass(cls, (numpy.ndarray, numpy.generic)):
            self._add_array(value, weight)
        elif issubclass(cls, enum.Enum):
            self._text.append(str(value.name))
        else:
            self._within.add(id(value))
            self._add_whole(value, weight)
            self._within.remove(id(value))

    def _add_foreign(self, value: Any) -> None:
        self.foreign.append(value)
        self._text.append(type(value).__name__)

    def _add_whole(self, value: Any, weight: int) -> None:
        cls = type(value)
        if issubclass(cls, (dict, collections.UserDict)):
            self._add_items(value.items(), weight)
        elif issubclass(cls, (set, frozenset)):
            self._add_items(sorted(value, key=repr) if len(value) <= _ITEMS_READ else [len(value)], weight)
            self.size += _BYTES_PER_ITEM * len(value) * weight
        elif issubclass(cls, CONTAINERS):
            self._add_items(value, weight)
        elif is_record_class(cls):
            self._text.append(cls.__name__)
            self._add_items(attributes(value).items(), weight)
        else:
            self._add_foreign(value)
            if not self._sampled and isinstance(value, Mapping):
                self._add_items(value.items(), weight)

    def _add_items(self, items: Collection[Any], weight: int) -> None:
        """The last one counts too, since a full deque changes there first."""
        step = -(-len(items) // max(_ITEMS_READ // weight, 8)) if self._sampled and items else 1
        some: Iterable[Any] = items
        if step > 1:
            some = items[::step] if type(items) in (list, tuple) else itertools.islice(items, 0, None, step)  # type: ignore[index]
            some = [*some, *itertools.islice(reversed(items), 1)] if hasattr(items, "__reversed__") else some  # type: ignore[call-overload]
        self._text.append(f"[{len(items)}")
        for item in some:
            self._add(item, weight * step)

    def _part(self, array: Any, size: int, weight: int) -> Any:
        self.size += (_BYTES_PER_ARRAY + size) * weight
        self._text.append(f"{array.dtype}{tuple(array.shape)}")
        room = _BYTES_READ // weight
        return array[:: -(-4 * size // max(room, 1))] if self._sampled and size > room and array.ndim else array

    def _add_tensor(self, tensor: Any, weight: int) -> None:
        if tensors.is_dense(tensor):
            self.has_floats |= tensor.is_floating_point()
            self._tensors.append(self._part(tensor.detach(), tensor.numel() * tensor.element_size(), weight))
        else:
            self._add_foreign(tensor)
            self._tensors.append(tensor)

    def _add_array(self, array: Any, weight: int) -> None:
        if array.dtype.kind in "biufcSU" and not (self._sampled and hasattr(array, "filename")):  # a mapped file
            self.has_floats |= array.dtype.kind == "f"
            self._text.append(str(zlib.crc32(self._part(array, array.nbytes, weight).tobytes())))
        else:
            self._add_foreign(array)


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if depth < 8 and isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item, depth + 1)
    else:
        yield value


def is_plain(value: Any) -> bool:
    return Summary(value, sampled=True).fits
