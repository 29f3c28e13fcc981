"""Data that is too large to walk: the memory under tensors and arrays, long texts, and long containers of data.

A block is compared by a digest of all of it, and is copied only to be stored.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, Union

from .._base import plain, sums, tensors

if TYPE_CHECKING:
    import numpy
    import torch

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
Bytes = Union[bytes, bytearray, memoryview]

_Block = TypeVar("_Block", bound="Block")

LARGE = 1 << 20  # bytes

_THREADS = 4
_DEVICE_PIECE = 32 << 20
_ITEMS_IN_PIECE = 1 << 14
_BYTES_PER_RECORD = 1 << 16  # past this, the records most likely share something, which each would be read with

_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


class _Plain(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) != ("builtins", "complex"):
            raise pickle.UnpicklingError(f"it names {module}.{name}, and may hold only plain data")
        return complex


def dumps(data: object) -> bytes:
    """Equal data give equal bytes."""
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.fast = True
    pickler.dump(data)
    return file.getvalue()


def loads(data: Bytes) -> Any:
    """It makes only numbers, strings and builtin containers, and so runs no code."""
    return _Plain(io.BytesIO(data)).load()


class Block:
    size = 0

    def pieces(self) -> Iterator[Bytes]:
        """Each is valid until the next is taken."""
        raise NotImplementedError

    @functools.cached_property
    def digest(self) -> str:
        return sums.digest_of_pieces(self.pieces())

    def read_digest(self) -> None:
        """Threads may call it side by side, which a cached property does not allow before Python 3.12."""
        if "digest" not in vars(self):
            vars(self)["digest"] = sums.digest_of_pieces(self.pieces())

    def copy(self) -> bytes:
        return b"".join(self.pieces())


def side_by_side(function: Callable[[_Block], object], blocks: Iterable[_Block]) -> None:
    """For copying, hashing and writing, during which other threads can run."""
    large, small = list[_Block](), list[_Block]()
    for block in blocks:
        (large if block.size >= LARGE and not isinstance(block, Items) else small).append(block)
    on_host = len(large) > 1 and all(getattr(each, "device", "cpu") == "cpu" for each in large)
    with ThreadPoolExecutor(_THREADS) if on_host else contextlib.nullcontext() as pool:
        list((pool.map if pool else map)(function, large))
    list(map(function, small))


class Copy(Block):
    def __init__(self, data: bytes) -> None:
        self._data, self.size = data, len(data)

    def pieces(self) -> Iterator[Bytes]:
        yield self._data


class Memory(Block):
    """It is known by its address, so that views stay views. `owner` is a storage, an array or a buffer."""

    def __init__(self, owner: Any, address: int, size: int, device: str = "cpu", writable: bool = True) -> None:
        self.owner, self.address, self.size, self.device, self.writable = owner, address, size, device, writable
        self.key = device, address, size
        self.is_parameter = False

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor) -> Memory:
        storage = tensor.untyped_storage()
        return cls(storage, storage.data_ptr(), storage.nbytes(), tensors.device_name(tensor))

    @classmethod
    def of_array(cls, root: numpy.ndarray) -> Memory:
        return cls(root, root.ctypes.data, root.nbytes, writable=root.flags.writeable)

    @classmethod
    def new(cls, size: int, device: str) -> Memory:
        if "torch" not in sys.modules:
            return cls.of_array(importlib.import_module("numpy").empty(size, "u1"))
        return cls.of_tensor(
            sys.modules["torch"].empty(size, dtype=sys.modules["torch"].uint8, device=tensors.device_here(device))
        )

    def array(self) -> numpy.ndarray:
        """Its bytes. The result keeps them alive."""
        if hasattr(self.owner, "data_ptr"):
            return self.tensor().numpy()
        return self.owner.reshape(-1, order="A").view("u1")

    def tensor(self) -> torch.Tensor:
        module = sys.modules["torch"]
        if not hasattr(self.owner, "data_ptr"):
            return module.from_numpy(self.array())
        return module.empty(0, dtype=module.uint8, device=self.device).set_(self.owner)

    def view(self) -> memoryview:
        return _view_of(self.address, self.size, _WRITABLE) if self.size else memoryview(bytearray())

    def pieces(self) -> Iterator[Bytes]:
        if self.device == "cpu":
            yield self.view()
            return
        for part in self.tensor().split(_DEVICE_PIECE):
            yield tensors.to_bytes(part)

    def write(self, data: Bytes) -> None:
        if len(data) != self.size:
            raise ValueError("a block has another size than its memory")
        if self.device == "cpu":
            self.view()[:] = data
        elif data:
            self.tensor().copy_(sys.modules["torch"].frombuffer(bytearray(data), dtype=sys.modules["torch"].uint8))
        vars(self).pop("digest", None)


def is_flat(items: Callable[[], Iterable[Any]]) -> bool:
    """Whether they are all atoms, or all tuples of atoms."""
    classes = set(map(type, items()))
    return classes <= ATOMS or (
        classes == {tuple} and ATOMS.issuperset(map(type, itertools.chain.from_iterable(items())))
    )


class Items(Block):
    """A text, or the items of a container that holds nothing which can change. `items` iterates them."""

    def __init__(self, items: Callable[[], Iterator[object]], count: int) -> None:
        self.items, self.size = items, 16 * count

    @classmethod
    def of_text(cls, text: str | bytes) -> Items:
        return cls(lambda: (text[start : start + 256] for start in range(0, len(text), 256)), len(text) // 16)

    def _chunks(self) -> Iterator[list[object]]:
        items = self.items()
        return iter(lambda: list(itertools.islice(items, _ITEMS_IN_PIECE)), [])

    def pieces(self) -> Iterator[Bytes]:
        return map(dumps, self._chunks())

    @staticmethod
    def read(data: Bytes) -> list[Any]:
        file, items = io.BytesIO(data), []
        while file.tell() < len(data):
            items += _Plain(file).load()
        return items


class NotRecords(Exception):
    pass


class _Reader(pickle.Pickler):
    """It writes what records hold, and not what would rebuild them."""

    def __init__(self, is_record: Callable[[type], bool], room: int) -> None:
        self.written: list[bytes] = []
        self.classes: dict[type, None] = {}
        self._is_record, self._room = is_record, room
        super().__init__(self, 5)
        self.fast = True

    def write(self, data: bytes) -> None:
        self.written.append(data)
        self._room -= len(data)
        if self._room < 0:
            self._refuse()

    def _refuse(self) -> NoReturn:
        raise NotRecords

    def reducer_override(self, thing: Any) -> Any:
        cls, arrays = type(thing), sys.modules.get("numpy")
        if thing is tuple or cls is complex or thing is complex:
            return NotImplemented
        if tensors.is_dense(thing) and not thing.requires_grad and thing.is_cpu:
            whole = thing.contiguous()
            content: object = Memory(whole, whole.data_ptr(), whole.nbytes).digest, str(thing.dtype), tuple(thing.shape)
        elif arrays and (cls is arrays.ndarray or isinstance(thing, arrays.generic)) and not thing.dtype.hasobject:
            content = sums.digest(thing.tobytes()), thing.dtype.str, thing.shape
        elif hasattr(cls, "__fspath__"):
            content = str(thing)
        elif self._is_record(cls):
            items = dict(thing) if isinstance(thing, dict) else list(thing) if isinstance(thing, (list, tuple)) else ()
            content, self.classes[cls] = (plain.attributes(thing), items), None
        else:
            self._refuse()
        return tuple, (cls.__qualname__, content)


class Records(Items):
    """The items of a container of plain records. It has a digest and no copy, so it stands only for unchanged data."""

    def __init__(self, items: Callable[[], Iterator[object]], count: int, is_record: Callable[[type], bool]) -> None:
        super().__init__(items, count)
        self.classes: dict[type, None] = {}  # of the records, once they have been read
        self._is_record = is_record

    def pieces(self) -> Iterator[Bytes]:
        """It raises NotRecords."""
        items = self.items()
        for chunk in iter(lambda: list(itertools.islice(items, 256)), []):
            reader = _Reader(self._is_record, _BYTES_PER_RECORD * 256)
            try:
                reader.dump(chunk)
            except (ValueError, RecursionError, pickle.PicklingError):  # a cycle
                raise NotRecords from None
            self.classes |= reader.classes
            yield from reader.written
