"""Writes a rank's share of a snapshot. A large one is copied first, and written while training goes on."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from .._base import memory
from .._base.errors import describe
from .._session import background
from .._state.blocks import Block, Copy, Memory, side_by_side
from . import shelf

_BLOCKING_BYTES = 8 << 20  # less is written at once, which a kill then cannot undo
_SECONDS_FOR_FIRST_RANK = 60.0


class Board(Protocol):
    def post(self, key: str, value: bytes) -> None: ...

    def posted(self, key: str) -> bytes | None: ...


class Writer:
    """`failure` is why the last snapshot was not stored, once `background.wait` has returned."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self._buffer: Memory | None = None  # it is used again, since touching new memory costs more than copying

    def _copies(self, blocks: Mapping[int, Block]) -> dict[int, Block] | None:
        """None if memory is short."""
        torch, plain = sys.modules["torch"], [each for each in blocks.values() if isinstance(each, Memory)]
        size, on_gpu = sum(each.size for each in plain), {each.device for each in plain} - {"cpu"}
        if self._buffer is None or self._buffer.size < size:
            self._buffer = None
            if memory.available() < 2 * size:
                return None
            self._buffer = Memory.of_tensor(
                torch.empty(size + size // 64, dtype=torch.uint8, device="cpu", pin_memory=bool(on_gpu))
            )
        whole, offset, copies = self._buffer.tensor(), 0, dict[int, Block]()
        sources: dict[Memory, Memory] = {}
        for index, block in blocks.items():
            if not isinstance(block, Memory):
                copies[index] = Copy(block.copy())
                continue
            copy = copies[index] = Memory(whole, whole.data_ptr() + offset, block.size)
            if block.device == "cpu":
                sources[copy] = block
            else:
                whole[offset : offset + block.size].copy_(block.tensor(), non_blocking=True)
            offset += block.size
        side_by_side(lambda copy: ctypes.memmove(copy.address, sources[copy].address, copy.size), sources)
        for device in on_gpu:
            torch.cuda.synchronize(device)
        return copies

    def write(self, job: Job, blocks: Mapping[int, Block], blocking: bool) -> None:
        def run(blocks: Mapping[int, Block]) -> None:
            try:
                job.run(blocks)
            except Exception as error:
                self.failure = describe(error)

        self.failure, is_small = None, sum(each.size for each in blocks.values()) < _BLOCKING_BYTES
        if copies := not (blocking or is_small) and self._copies(blocks):
            background.start(functools.partial(run, copies))
        else:
            run(blocks)


class Job(NamedTuple):
    """`record` gets the digests. Rank 0 tells the others which blocks it has, so that those are stored once."""

    directory: str
    earlier: str | None
    rank: int
    record: dict[str, Any]
    board: Board | None
    done: Callable[[], None]

    def _of_first_rank(self, board: Board, mine: Collection[Block]) -> set[str]:
        side_by_side(Block.read_digest, mine)
        label, deadline = self.directory.rpartition("/")[2], time.monotonic() + _SECONDS_FOR_FIRST_RANK
        if not self.rank:
            board.post("blocks", " ".join({label, *(each.digest for each in mine)}).encode())
        while self.rank and time.monotonic() < deadline:
            if label in (words := set((board.posted("blocks") or b"").decode().split())):
                return words
            time.sleep(0.005)
        return set()

    def run(self, blocks: Mapping[int, Block]) -> None:
        shared = self._of_first_rank(self.board, blocks.values()) if self.board else set()
        with ThreadPoolExecutor(1) as pool:  # freeing a large file takes a good part of the time of writing one
            if not self.rank:
                kept = [os.path.basename(each) for each in (self.directory, self.earlier or "")]
                pool.submit(shelf.prune, os.path.dirname(self.directory), kept)
            small = shelf.write_blocks(self.directory, self.earlier, blocks.values(), shared)
        self.record["graph"]["digests"] |= {index: block.digest for index, block in blocks.items()}
        shelf.write_rank(self.directory, self.rank, self.record, small)
        self.done()
