"""Writes a rank's share of a snapshot. A large one is copied first, and written while training goes on."""

from __future__ import annotations

import atexit
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from .._base import memory
from .._base.errors import describe
from .._state.blocks import Block, Copy, Memory
from . import shelf

_BLOCKING_BYTES = 8 << 20  # less is written at once, which a kill then cannot undo
_SECONDS_FOR_FIRST_RANK = 60.0


class Board(Protocol):
    def post(self, key: str, value: bytes) -> None: ...

    def posted(self, key: str) -> bytes | None: ...


class Writer:
    """`failure` is why the last snapshot was not stored, once `wait` has returned."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self._thread: threading.Thread | None = None
        self._buffer: Memory | None = None  # it is used again, since touching new memory costs more than copying
        atexit.register(self.wait)

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self._thread = None

    def is_busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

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
        for index, block in blocks.items():
            if not isinstance(block, Memory):
                copies[index] = Copy(block.copy())
                continue
            copy = copies[index] = Memory(whole, whole.data_ptr() + offset, block.size)
            if block.device == "cpu":
                copy.view()[:] = block.view()
            else:
                whole[offset : offset + block.size].copy_(block.tensor(), non_blocking=True)
            offset += block.size
        for device in on_gpu:
            torch.cuda.synchronize(device)
        return copies

    def write(self, job: Job, blocks: Mapping[int, Block], blocking: bool) -> None:
        self.failure = None
        copies = (
            None if blocking or sum(each.size for each in blocks.values()) < _BLOCKING_BYTES else self._copies(blocks)
        )
        if copies is None:
            self._run(job, blocks)
        else:
            self._thread = threading.Thread(target=self._run, args=(job, copies), name="rng-ckpt", daemon=True)
            self._thread.start()

    def _run(self, job: Job, blocks: Mapping[int, Block]) -> None:
        try:
            job.run(blocks)
        except Exception as error:
            self.failure = describe(error)


class Job:
    """`record` gets the digests. Rank 0 tells the others which blocks it has, so that those are stored once."""

    def __init__(
        self,
        directory: str,
        earlier: str | None,
        rank: int,
        record: dict[str, Any],
        board: Board | None,
        done: Callable[[], None],
    ) -> None:
        self._directory, self._earlier, self._rank, self._record = directory, earlier, rank, record
        self._board, self._done = board, done

    def _of_first_rank(self, mine: Mapping[str, Block]) -> set[str]:
        label, deadline = self._directory.rpartition("/")[2], time.monotonic() + _SECONDS_FOR_FIRST_RANK
        if self._board and not self._rank:
            self._board.post("blocks", " ".join([label, *mine]).encode())
        while self._board and self._rank and time.monotonic() < deadline:
            if (words := (self._board.posted("blocks") or b"?").decode().split())[0] == label:
                return set(words)
            time.sleep(0.005)
        return set()

    def run(self, blocks: Mapping[int, Block]) -> None:
        large = [each for each in blocks.values() if each.size > _BLOCKING_BYTES // 8]
        if len(large) > 1:
            with ThreadPoolExecutor(shelf.THREADS) as pool:
                list(pool.map(Block.read_digest, large))
        self._record["graph"]["digests"] |= {index: block.digest for index, block in blocks.items()}
        mine = {block.digest: block for block in blocks.values()}
        shared = self._of_first_rank(mine)
        own = {digest: block for digest, block in mine.items() if digest not in shared}
        shelf.write(self._directory, self._earlier, self._rank, self._record, own)
        self._done()
