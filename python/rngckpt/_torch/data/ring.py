"""Shared memory in which DataLoader workers leave their states after every batch.

Workers run ahead of the training loop, so their present states are not the ones to save. The ring is longer than they
can run ahead. The training process pays nothing for a batch, and at a save picks the entries that match what it used.
"""

from __future__ import annotations

import ctypes
import marshal
import struct
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._base.errors import Error
from ..._native.context import States

PATIENCE = 120.0  # seconds that a save waits for workers to finish what they were given

_CHECKSUM = struct.Struct("<I")
_HEADER = struct.Struct("<qq?q")  # which epoch, how many fetches, whether the last ended the epoch, the size or -1


def wait_for(condition: Callable[[], object]) -> Any:
    """The condition's first result that is not None, or None if patience runs out."""
    deadline = time.monotonic() + PATIENCE
    while (result := condition()) is None and time.monotonic() < deadline:
        time.sleep(0.002)
    return result


class Progress(NamedTuple):
    fetches: int
    ended: bool


class StateRing:
    """Shared memory. A worker has a slot for the start of its epoch, and a ring of slots for its fetches."""

    def __init__(self, workers: int, ring: int, room: int) -> None:
        self.workers = workers
        self._ring = ring
        self._room = room
        self._stride = _CHECKSUM.size + _HEADER.size + room
        size = workers * (ring + 1) * self._stride
        self._memory = torch.zeros(size, dtype=torch.uint8, device="cpu").share_memory_()

    def _address(self, worker: int, fetches: int) -> int:
        slot = 1 + fetches % self._ring if fetches else 0
        return int(self._memory.data_ptr()) + (worker * (self._ring + 1) + slot) * self._stride

    def post(self, worker: int, number: int, progress: Progress, states: States | None) -> None:
        payload = marshal.dumps(states)  # this never leaves the processes of one loader
        fits = states is not None and len(payload) <= self._room
        entry = _HEADER.pack(number, *progress, len(payload) if fits else -1) + (payload if fits else b"")
        entry = _CHECKSUM.pack(zlib.crc32(entry)) + entry
        ctypes.memmove(self._address(worker, progress.fetches), entry, len(entry))

    def _entry(self, worker: int, number: int, fetches: int) -> tuple[Progress, bytes | None] | None:
        """What a slot holds of epoch `number`. The checksum shows up an entry that is being written."""
        slot = ctypes.string_at(self._address(worker, fetches), self._stride)
        found, fetches, ended, size = _HEADER.unpack_from(slot, _CHECKSUM.size)
        entry = slot[_CHECKSUM.size : _CHECKSUM.size + _HEADER.size + max(size, 0)]
        if found != number or _CHECKSUM.unpack_from(slot)[0] != zlib.crc32(entry):
            return None
        return Progress(fetches, ended), entry[_HEADER.size :] if size >= 0 else None

    def progress(self, worker: int, number: int) -> Progress:
        entries = (self._entry(worker, number, slot) for slot in range(1, self._ring + 1))
        return max((entry[0] for entry in entries if entry), default=Progress(0, False))

    def states(self, worker: int, number: int, fetches: int) -> States:
        """A worker's states after so many fetches of an epoch."""

        def wanted() -> Any:
            entry = self._entry(worker, number, fetches)
            return entry if entry and entry[0].fetches == fetches else None

        entry = wait_for(wanted)
        if entry is None:
            raise Error(f"worker {worker} did not report its generators in {PATIENCE:g} s")
        if entry[1] is None:
            raise Error(f"the state of worker {worker} cannot be read, or has outgrown {self._room} bytes")
        return dict(marshal.loads(entry[1]))
