"""Brings an iterator back to where it was, although it draws from generators that others draw from too.

An iterator cannot be saved, so it is run again. That gives the same items only if each call finds the generators as
it first did. A recording notes a generator's state before a call only if the call draws from it and someone else has
moved it since the iterator last did. For most iterators that is once an epoch. Where it is at every call, only the
first and the latest notes are kept: enough for an iterator that does not remember old draws. Fingerprints of the
latest items show whether it was enough.
"""

from __future__ import annotations

import collections
import itertools
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._base import plain, tensors
from ..._base.errors import say
from ..._base.guard import theirs
from ..._generators.group import COUNTER, Generators
from ..._native.context import State, States
from .stored import Recorded

KEPT = 8  # notes for each generator, and fingerprints, besides those of items that were prefetched

_SAMPLED_LEAVES = 1024
_SAMPLED_ARRAYS = 4
_SAMPLED_ELEMENTS = 256
_PROGRESS_SECONDS = 5.0


def fingerprint(item: Any) -> int:
    """A checksum of a bounded sample of an index or a batch."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    checksum = arrays = 0
    for leaf in itertools.islice(plain.leaves(item), _SAMPLED_LEAVES):
        if isinstance(leaf, (int, float, str, bytes)) or (numpy and isinstance(leaf, numpy.generic)):
            checksum = zlib.crc32(ascii(leaf).encode(), checksum)
            continue
        is_tensor = torch and tensors.is_dense(leaf) and leaf.device.type == "cpu"
        if is_tensor or (numpy and type(leaf) is numpy.ndarray and not leaf.dtype.hasobject):
            flat = leaf.reshape(-1)
            sample = flat[:: len(flat) // _SAMPLED_ELEMENTS | 1]
            checksum = zlib.crc32(tensors.to_bytes(sample) if is_tensor else sample.tobytes(), checksum)
            if (arrays := arrays + 1) == _SAMPLED_ARRAYS:
                break
    return checksum


class Recording:
    """One iteration over an iterable. Call 0 makes the iterator, and call n takes its nth item.

    `watched` names the generators that calls after the first item may draw from; None means any. With `indices` the
    items are small and nobody changes them, so fingerprints wait until a save.
    """

    def __init__(self, generators: Generators, watched: list[str] | None, ahead: int, indices: bool) -> None:
        self.count = 0
        self.ended = False
        self._generators = generators
        self._watched = watched
        self._indices = indices
        self._kept = KEPT + ahead
        self._notes: dict[str, dict[int, State]] = {}
        self._left: dict[str, State] = {}
        self._recent: collections.deque[Any] = collections.deque(maxlen=self._kept)

    def start(self, make: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        return self._noted(0, make)  # type: ignore[no-any-return]

    def take(self, fetch: Callable[[], object], now: States | None = None) -> object:
        """`now` spares a reading of the generators, if the caller has just made one."""
        try:
            draws_nothing = self.count and self._watched == []
            item = fetch() if draws_nothing else self._noted(self.count + 1, fetch, now)
        except StopIteration:
            self.ended = True
            raise
        self.count += 1
        self._recent.append(item if self._indices else fingerprint(item))
        return item

    def _noted(self, call: int, function: Callable[[], object], now: States | None = None) -> Any:
        names = self._watched if call > 1 else None
        before = now if now and names is None else self._generators.read(names)
        result = function()
        if call == 1:
            self._generators.refresh()
        after = self._generators.read(names)
        for name, state in before.items():
            # A counter is read without being changed, and set_epoch may come between calls 0 and 1.
            if after.get(name) != state or (state[0] == COUNTER and call <= 1):
                if self._left.get(name) != state:
                    self._note(name, call, state)
                self._left[name] = after.get(name, state)
        return result

    def _note(self, name: str, call: int, state: State) -> None:
        notes = self._notes.setdefault(name, {})
        notes[call] = state
        if len(notes) > self._kept + 2:
            del notes[next(itertools.islice(notes, 2, None))]

    def state(self, count: int) -> Recorded:
        """What `replay` needs to come back to `count` items, which is at most a few items ago."""
        recent = list(self._recent)[: max(len(self._recent) - (self.count - count), 0)]
        return {
            "count": count,
            "notes": {name: {c: s for c, s in notes.items() if c <= count} for name, notes in self._notes.items()},
            "recent": [fingerprint(item) for item in recent] if self._indices else recent,
        }

    def latest(self) -> list[Any]:
        return list(self._recent)

    def adopt(self, state: Recorded, latest: list[object]) -> None:
        """For an iterator that has been restored, and needs no replay."""
        self._notes, self.count = state["notes"], state["count"]
        self._recent.extend(latest)

    def replay(
        self, state: Recorded, make: Callable[[], Iterator[object]], label: str | None = None
    ) -> tuple[Iterator[object], list[object], bool]:
        """Return the iterator, its latest items if they are indices, and whether they are the ones it gave before.

        The generators are left in no useful state. With a `label`, progress goes to standard error.
        """
        self._notes = state["notes"]
        due = collections.defaultdict[int, dict[str, State]](dict)
        for name, notes in self._notes.items():
            for call, note in notes.items():
                due[call][name] = note
        self._generators.write(due.pop(0, {}))
        iterator = make()
        total = state["count"]
        checked = total - len(state["recent"])
        calls: Iterable[int] = range(1, total + 1)
        for call in _with_progress(calls, total, label) if label and total else calls:
            if call in due:
                self._generators.write(due[call])
            try:
                item = theirs(next, iterator)
            except StopIteration:
                self.ended = True
                break
            self.count = call
            if call == 1:
                self._generators.refresh()
            if call > checked:
                self._recent.append(item if self._indices else fingerprint(item))
        same = self.count == total and self.state(total)["recent"] == state["recent"]
        return iterator, list(self._recent) if self._indices else [], same


def _with_progress(calls: Iterable[int], total: int, label: str) -> Iterator[int]:
    shown = -_PROGRESS_SECONDS
    for call in calls:
        if time.monotonic() - shown >= _PROGRESS_SECONDS:
            shown = time.monotonic()
            say(f"replaying {label} to its position: batch {call} of {total}")
        yield call
