"""How far each of the process's logs has come. That is part of every snapshot, so that a resume logs nothing twice.

A log is never cut back. A resumed run counts its records from the saved position, and holds back those that an earlier
start has stored already.
"""

from __future__ import annotations

import collections
import contextlib
import os
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

from .._base import tree
from .._native.context import States

NAME = "rngckpt.logs"

Writer = TypeVar("Writer")
Record = tuple[str, int]  # a curve's name, and a step

_positions: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
_streams: weakref.WeakSet[Stream] = weakref.WeakSet()
_flushers: weakref.WeakKeyDictionary[object, Callable[[object], object]] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_flushers.clear)  # their threads are the parent's


class Stream:
    """One log. `read` gives the records that it holds, and is None if no earlier start has written to it."""

    def __init__(self, identifier: str, read: Callable[[], Iterable[Record]] | None) -> None:
        self.position, self.read = _positions[identifier], read
        self.stored: dict[str, tuple[int, int]] | None = None
        _streams.add(self)

    def extent(self, curve: str) -> tuple[int, int]:
        """How many records of the curve are stored, and their highest step."""
        if self.stored is None:
            self.stored = {}
            with contextlib.suppress(Exception):  # a kill may have torn the last record
                for name, step in self.read() if self.read else ():
                    count, highest = self.stored.get(name, (0, step))
                    self.stored[name] = count + 1, max(highest, step)
        return self.stored.get(curve, (0, -1))

    def is_new(self, curve: str, step: int) -> bool:
        """Count a record. The count tells where steps begin again, and the step where a script logs by the clock."""
        self.position[curve] += 1
        count, highest = self.extent(curve)
        return self.position[curve] > count or step > highest


def flush_with(writer: Writer, function: Callable[[Writer], object]) -> None:
    """For as long as the writer lives."""
    _flushers[writer] = function  # type: ignore[assignment]


def flush() -> None:
    """Before a save: a resume does not repeat what has been logged by now."""
    for writer, function in list(_flushers.items()):
        with contextlib.suppress(Exception):  # it is closed, or the script will hear of it from its own next call
            function(writer)


def positions() -> States:
    counts = {identifier: dict(each) for identifier, each in list(_positions.items()) if each}
    return {NAME: (tree.KIND, tree.encode(counts))} if counts else {}


def go_on_from(states: States) -> None:
    for identifier, counts in tree.decode(states[NAME][1]).items() if NAME in states else ():
        _positions[identifier] |= collections.Counter(counts)
    for stream in _streams:
        stream.stored = None


def release() -> None:
    """What follows was never run before, so nothing of it is held back."""
    for stream in _streams:
        stream.read = stream.stored = None
