"""The commonest iterators of itertools, which Python 3.14 no longer pickles. Their fields are read from memory."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)


def _count(number: int, large: float | None, step: float) -> Iterator[object]:
    return itertools.count(number if large is None else large, step)


def _repeat(item: object, left: int) -> Iterator[object]:
    return itertools.repeat(item) if left < 0 else itertools.repeat(item, left)


def _chain(rest: Any, active: Any) -> Iterator[object]:
    return itertools.chain.from_iterable(
        itertools.chain([() if active is None else active], () if rest is None else rest)
    )


def _islice(source: Any, following: int, stop: int, step: int, taken: int) -> Iterator[object]:
    return itertools.islice(
        () if source is None else source, following - taken, None if stop < 0 else max(stop - taken, 0), step
    )


def _cycle(source: Any, seen: list[object], index: int) -> Iterator[object]:
    if source is None:
        return itertools.cycle(seen[index:] + seen[:index])
    cycle = itertools.cycle(itertools.chain(list(seen), source))
    next(itertools.islice(cycle, len(seen), len(seen)), None)
    return cycle


# How each is made again from its fields, which are objects (O) and numbers (n), and a sample to try that on.
_KINDS: dict[str, tuple[Callable[..., Iterator[object]], str, Callable[[], Iterator[object]]]] = {
    "count": (_count, "nOO", lambda: itertools.count(5)),
    "repeat": (_repeat, "On", lambda: itertools.repeat("a", 6)),
    "chain": (_chain, "OO", lambda: itertools.chain("abcd", "ef")),
    "islice": (_islice, "Onnnn", lambda: itertools.islice(range(99), 1, 16, 2)),
    "cycle": (_cycle, "OOn", lambda: itertools.cycle("abcde")),
}


def _fields(thing: object, layout: str) -> tuple[object, ...]:
    addresses = (id(thing) + object.__basicsize__ + _WORD * place for place in range(len(layout)))
    words = (ctypes.c_ssize_t.from_address(each).value for each in addresses)
    return tuple(
        word if kind == "n" else ctypes.cast(word, ctypes.py_object).value if word else None
        for kind, word in zip(layout, words)
    )


def make(name: str, *fields: object) -> Iterator[object]:
    return _KINDS[name][0](*fields)


@functools.cache
def _is_understood(name: str) -> bool:
    _, layout, sample = _KINDS[name]
    ours, theirs = sample(), sample()
    if type(ours).__basicsize__ - object.__basicsize__ - _WORD * len(layout) not in (0, _WORD):
        return False
    for each in (ours, theirs) * 3:
        next(each)
    return list(itertools.islice(make(name, *_fields(ours, layout)), 12)) == list(itertools.islice(theirs, 12))


def arguments(thing: object) -> tuple[object, ...] | None:
    """For `make`."""
    name = type(thing).__name__
    is_known = name in _KINDS and type(thing) is getattr(itertools, name) and _is_understood(name)
    return (name, *_fields(thing, _KINDS[name][1])) if is_known else None
