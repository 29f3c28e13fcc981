"""Gather and scatter between the ranks of torch.distributed.

The bytes travel as CPU tensors over a gloo group of our own, whatever backend the program uses. So a rank that
saves alone cannot be paired with another rank's all-reduce, and the time limit is ours. The group is made at first
use and is unknown to torch's registry, so it outlives `destroy_process_group`.
"""

from __future__ import annotations

import ctypes
import datetime
import itertools
import struct
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from . import _library, _tree
from ._messages import Code, Error, describe

NAME = b"torch.distributed"

_LENGTH = struct.Struct("<Q")
_FIRST = 256  # a message begins with a frame of this size, which holds its length and as much of it as fits
_ROOM = _FIRST - _LENGTH.size

_serial = itertools.count()


def default_group() -> Any:
    """torch's group of all ranks, or None if the program has none."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else None


class Group:
    """Both calls are collective. After one has failed, all fail."""

    def __init__(self) -> None:
        import torch.distributed as dist

        from . import _torch_private

        self.rank: int = dist.get_rank()
        self.world_size: int = dist.get_world_size()
        self.timeout = 600.0
        self._store = dist.PrefixStore(f"rngckpt/{next(_serial)}", _torch_private.default_store())
        self._gloo: Any = None
        self._failure: Error | None = None
        self._deadline = 0.0

    def gather(self, mine: bytes) -> list[bytes]:
        """Every rank's bytes on rank 0, and an empty list elsewhere."""
        if self.rank:
            self._guarded(self._send, {0: mine})
            return []
        return [mine, *self._guarded(self._receive, range(1, self.world_size))]

    def scatter(self, parts: Sequence[bytes]) -> bytes:
        """Rank 0's `parts[r]` on rank r."""
        if self.rank:
            return bytes(self._guarded(self._receive, [0])[0])
        self._guarded(self._send, {rank: parts[rank] for rank in range(1, self.world_size)})
        return parts[0]

    def _guarded(self, transfer: Callable[[Any], Any], argument: Any) -> Any:
        if self._failure is None:
            self._deadline = time.monotonic() + self.timeout
            try:
                self._connect()
                return transfer(argument)
            except RuntimeError as error:
                late = time.monotonic() >= self._deadline - 0.01
                what = f"a rank did not arrive in {self.timeout:g} s" if late else "a rank cannot be reached"
                self._failure = Error(
                    f"{what} over gloo; every rank must make the same rng-ckpt calls, and RNGCKPT_TIMEOUT sets the "
                    f"limit ({str(error).splitlines()[0]})",
                    Code.TIMEOUT if late else Code.EXCHANGE,
                )
        raise self._failure

    def _connect(self) -> None:
        if self._gloo is None:
            from . import _torch_private

            limit = datetime.timedelta(seconds=self.timeout)
            # gloo's own wait for the other ranks' addresses is retried, and in some releases has no end.
            self._store.set(f"here/{self.rank}", b"1")
            if self.rank == 0:
                self._store.wait([f"here/{rank}" for rank in range(self.world_size)], limit)
                self._store.set("all", b"1")
            self._store.wait(["all"], limit)
            self._gloo = _torch_private.gloo_group(self._store, self.rank, self.world_size, limit)

    def _finish(self, works: list[Any]) -> None:
        for work in works:
            work.wait(datetime.timedelta(seconds=max(self._deadline - time.monotonic(), 0.01)))

    def _send(self, messages: dict[int, bytes]) -> None:
        works = []
        for rank, data in messages.items():
            first = (_LENGTH.pack(len(data)) + data[:_ROOM]).ljust(_FIRST, b"\0")
            works.append(self._gloo.send([_tree.bytes_tensor(first)], rank, 0))
            if len(data) > _ROOM:
                works.append(self._gloo.send([_tree.bytes_tensor(data[_ROOM:])], rank, 1))
        self._finish(works)

    def _frames(self, sizes: dict[int, int], tag: int) -> dict[int, bytes]:
        import torch

        frames = {rank: torch.empty(size, dtype=torch.uint8, device="cpu") for rank, size in sizes.items()}
        self._finish([self._gloo.recv([frame], rank, tag) for rank, frame in frames.items()])
        return {rank: _library.contents(frame.data_ptr(), sizes[rank]) for rank, frame in frames.items()}

    def _receive(self, ranks: Sequence[int]) -> list[bytes]:
        firsts = self._frames(dict.fromkeys(ranks, _FIRST), 0)
        sizes = {rank: _LENGTH.unpack_from(first)[0] for rank, first in firsts.items()}
        rests = self._frames({rank: size - _ROOM for rank, size in sizes.items() if size > _ROOM}, 1)
        return [firsts[rank][_LENGTH.size :][: sizes[rank]] + rests.get(rank, b"") for rank in ranks]


class Table:
    """A group as an `rngckpt_exchange_t`. It must live as long as the context that uses it."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._lent: list[bytes] = []
        self.interruption: BaseException | None = None  # such as KeyboardInterrupt, which cannot pass through C
        self.struct = _library.Exchange(
            size=ctypes.sizeof(_library.Exchange),
            name=NAME,
            rank=group.rank,
            world_size=group.world_size,
            gather=self._callback(self._gather),
            scatter=self._callback(self._scatter),
        )

    def _callback(self, transfer: Callable[[Any, Any], list[bytes]]) -> Any:
        def call(_arg: Any, source: Any, target: Any, failure: Any) -> int:
            try:
                self._lent = transfer(source, target)
                for index, data in enumerate(self._lent):
                    target[index].data, target[index].size = _library.address(data), len(data)
            except BaseException as error:
                if not isinstance(error, Exception):
                    self.interruption = error
                code = error.code if isinstance(error, Error) else int(Code.EXCHANGE)
                if failure:
                    failure[0].code, failure[0].rank = code, -1
                    failure[0].text = describe(error).encode(errors="replace")[:1023]
                return code
            return 0

        return _library.TRANSFER(call)

    def _gather(self, mine: Any, _all: Any) -> list[bytes]:
        return self._group.gather(_library.contents(mine[0].data, mine[0].size))

    def _scatter(self, parts: Any, _mine: Any) -> list[bytes]:
        count = 0 if self._group.rank else self._group.world_size
        return [self._group.scatter([_library.contents(parts[r].data, parts[r].size) for r in range(count)])]
