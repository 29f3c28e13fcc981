"""The order of a set of numbers. It follows from all that was ever added and removed, which only its table shows."""

from __future__ import annotations

import ctypes
import functools
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .graph import META, may_be_address

_MARK = META.encode() + b"table"
_NUMBERS = frozenset({int, float, bool})  # their hashes are the same in every process
_WORD = ctypes.sizeof(ctypes.c_ssize_t)
_REMOVED = -1  # as a hash

_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_Calloc", ctypes.pythonapi))
_hold = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class _Head(ctypes.Structure):
    """PySetObject, as far as its small table. An entry of a table is a key and a hash."""

    _fields_ = (
        ("object", ctypes.c_char * object.__basicsize__),
        *((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")),
    )


def _entries(head: _Head) -> memoryview:
    table = (ctypes.c_char * (2 * _WORD * (head.mask + 1))).from_address(head.table)
    return memoryview(table).cast("B").cast("l")


@functools.cache
def _removed_key() -> int:
    """What an entry holds once its item has been removed, or 0 if sets are laid out otherwise here."""
    sample = {1, 2}
    sample.remove(2)
    head = _Head.from_address(id(sample))
    if (head.fill, head.used, head.mask, head.table) != (2, 1, 7, id(sample) + ctypes.sizeof(_Head)):
        return 0
    entries = _entries(head)
    return entries[4] if (entries[2], entries[3], entries[5]) == (id(1), 1, _REMOVED) else 0


def has_order(thing: set[Any]) -> bool:
    """Whether it holds only numbers, or only tuples of numbers."""
    classes = set(map(type, set.__iter__(thing)))
    inner = set(map(type, itertools.chain.from_iterable(set.__iter__(thing)))) if classes == {tuple} else classes
    is_of_numbers = bool(inner) and inner <= _NUMBERS and not may_be_address(next(set.__iter__(thing)))
    return is_of_numbers and bool(_removed_key())


def items(thing: set[object]) -> Iterator[object]:
    """Of a set that `has_order`: which entries are filled and which of those removed, and then its items."""
    head = _Head.from_address(id(thing))
    entries = memoryview(_entries(head).tobytes()).cast("l")
    table = bytes(map(bool, entries[::2])) + bytes(map(_REMOVED.__eq__, entries[1::2]))
    layout = _MARK + head.finger.to_bytes(8, "little") + zlib.compress(table, 1)
    return itertools.chain([layout], set.__iter__(thing))


def listed(thing: set[object]) -> Iterable[object]:
    return items(thing) if has_order(thing) else set.__iter__(thing)


def fill(thing: set[object], saved: Sequence[object]) -> None:
    """With what `listed` gave."""
    layout = saved[0] if saved else None
    has_table = isinstance(layout, bytes) and layout.startswith(_MARK)
    own = saved[has_table:]
    if not has_table and set(own) == set(set.__iter__(thing)):  # filling it again could change its order
        return
    set.clear(thing)
    if isinstance(layout, bytes) and has_table and _removed_key():
        _lay_out(thing, layout.removeprefix(_MARK), own)
    if len(own) != set.__len__(thing) or not all(set.__contains__(thing, each) for each in own):  # as for a NaN
        set.clear(thing)
        set.update(thing, own)


def _lay_out(empty: set[object], layout: bytes, own: Sequence[object]) -> None:
    table, head = zlib.decompress(layout[8:]), _Head.from_address(id(empty))
    size = len(table) // 2
    filled = list(itertools.compress(range(size), table))
    used = [slot for slot in filled if not table[size + slot]]
    if size <= head.mask or size & (size - 1) or len(filled) >= size or len(used) != len(own):
        raise ValueError("the table of a set does not fit its items")
    hashes = list(map(hash, own))
    if not (address := head.table if size == head.mask + 1 else _allocate(size, 2 * _WORD)):
        raise MemoryError
    head.table, head.mask = address, size - 1
    entries = _entries(head)
    for slot in filled:
        entries[2 * slot], entries[2 * slot + 1] = _removed_key(), _REMOVED
    for slot, item, number in zip(used, own, hashes):
        _hold(item)
        entries[2 * slot], entries[2 * slot + 1] = id(item), number
    head.fill, head.used, head.finger = len(filled), len(used), int.from_bytes(layout[:8], "little")
