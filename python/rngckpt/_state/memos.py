"""What a function under functools.lru_cache remembers. No public call reads or sets that."""

from __future__ import annotations

import ctypes
import functools
import gc
from collections.abc import Sequence
from typing import Any

CLASS = type(functools.lru_cache(len))
_WORD = ctypes.sizeof(ctypes.c_void_p)


def read(memo: Any) -> list[object]:
    """Each key and then its result, the least recently used first."""
    held = gc.get_referents(memo)
    table = next(each for each in reversed(held) if type(each) is dict and each is not vars(memo))
    if memo.cache_info().maxsize is None:
        return [each for pair in table.items() for each in pair]
    keys, found, rest = set(map(id, table)), list[object](), iter(held)
    for each in rest:
        if id(each) in keys and len(found) < 2 * len(table):
            found += [each, next(rest)]
    return found


@functools.cache
def _keywords_mark() -> object:
    probe: Any = functools.lru_cache(None)(dict)
    probe(name=0)
    key: Any = read(probe)[0]
    return key[0]


def write(memo: Any, items: Sequence[object]) -> None:
    """It is called with each key, while a stand-in for its function gives the results."""
    addresses = range(id(memo), id(memo) + CLASS.__basicsize__, _WORD)
    field = next(each for each in map(ctypes.c_void_p.from_address, addresses) if each.value == id(memo.__wrapped__))
    result: object = None

    def stand_in(*_: object) -> object:
        return result

    memo.cache_clear()
    field.value = id(stand_in)
    try:
        for key, result in zip(items[::2], items[1::2]):  # noqa: B007
            arguments = key if type(key) is tuple else (key,)
            memo(*(_keywords_mark() if type(each) is object else each for each in arguments))
    finally:
        field.value = id(memo.__wrapped__)
