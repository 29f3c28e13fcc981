"""Gather and scatter between the ranks of torch.distributed.

The bytes travel as CPU tensors over a gloo group of our own, whatever backend the program uses. So a rank that
saves alone cannot be paired with another rank's all-reduce, and the time limit is ours. The group is made at first
use and is unknown to torch's registry, so it outlives `destroy_process_group`.

Where a program uses only NCCL, nobody may ever have set gloo's interface. If gloo cannot connect, torch's store
carries the bytes.
"""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import itertools
import struct
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from . import _library, _tree
from ._messages import Code, Error, describe

NAME = b"torch.distributed"

_LENGTH = struct.Struct("<Q")
_FIRST = 256  # a message begins with a frame of this size, which holds its length and as much of it as fits
_ROOM = _FIRST - _LENGTH.size
_PIECE = 4 << 20  # a TCPStore refuses values of 8 MiB
_CONNECT_SECONDS = 60.0

_serial = itertools.count()


def default_group() -> Any:
    """torch's group of all ranks, or None if the program has none."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else None


def _until(deadline: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=max(deadline - time.monotonic(), 0.01))


class _Gloo:
    def __init__(self, group: Any) -> None:
        self._group = group

    def send(self, messages: dict[int, bytes], deadline: float) -> None:
        works = []
        for rank, data in messages.items():
            first = (_LENGTH.pack(len(data)) + data[:_ROOM]).ljust(_FIRST, b"\0")
            works.append(self._group.send([_tree.bytes_tensor(first)], rank, 0))
            if len(data) > _ROOM:
                works.append(self._group.send([_tree.bytes_tensor(data[_ROOM:])], rank, 1))
        for work in works:
            work.wait(_until(deadline))

    def _frames(self, sizes: dict[int, int], tag: int, deadline: float) -> dict[int, bytes]:
        import torch

        frames = {rank: torch.empty(size, dtype=torch.uint8, device="cpu") for rank, size in sizes.items()}
        for work in [self._group.recv([frame], rank, tag) for rank, frame in frames.items()]:
            work.wait(_until(deadline))
        return {rank: _library.contents(frame.data_ptr(), sizes[rank]) for rank, frame in frames.items()}

    def receive(self, ranks: Sequence[int], deadline: float) -> list[bytes]:
        firsts = self._frames(dict.fromkeys(ranks, _FIRST), 0, deadline)
        sizes = {rank: _LENGTH.unpack_from(first)[0] for rank, first in firsts.items()}
        rests = self._frames({rank: size - _ROOM for rank, size in sizes.items() if size > _ROOM}, 1, deadline)
        return [firsts[rank][_LENGTH.size :][: sizes[rank]] + rests.get(rank, b"") for rank in ranks]


class _Store:
    """Messages as keys of torch's store, which every rank has reached already. It is slower than gloo."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank = store, rank

    def _take(self, key: str, deadline: float) -> bytes:
        self._store.wait([key], _until(deadline))
        value = bytes(self._store.get(key))
        self._store.delete_key(key)
        return value

    def send(self, messages: dict[int, bytes], deadline: float) -> None:
        for rank, data in messages.items():
            starts = range(0, len(data), _PIECE)
            for index, start in enumerate(starts):
                self._store.set(f"{self._rank}>{rank}/{index}", data[start : start + _PIECE])
            self._store.set(f"{self._rank}>{rank}", str(len(starts)))
        # The keys are used again, and the store may end with rank 0.
        for rank in messages:
            self._take(f"{self._rank}>{rank}/read", deadline)

    def receive(self, ranks: Sequence[int], deadline: float) -> list[bytes]:
        messages = []
        for key in (f"{rank}>{self._rank}" for rank in ranks):
            pieces = range(int(self._take(key, deadline)))
            messages.append(b"".join(self._take(f"{key}/{index}", deadline) for index in pieces))
            self._store.set(f"{key}/read", "1")
        return messages


class Group:
    """Both calls are collective. After one has failed, all fail."""

    def __init__(self) -> None:
        import torch.distributed as dist

        from . import _torch_private

        self.rank: int = dist.get_rank()
        self.world_size: int = dist.get_world_size()
        self.timeout = 600.0
        self._store = dist.PrefixStore(f"rngckpt/{next(_serial)}", _torch_private.default_store())
        self._link: _Gloo | _Store | None = None
        self._failure: Error | None = None
        self._deadline = 0.0

    def gather(self, mine: bytes) -> list[bytes]:
        """Every rank's bytes on rank 0, and an empty list elsewhere."""
        with self._linked() as link:
            return self._gather(link, mine)

    def scatter(self, parts: Sequence[bytes]) -> bytes:
        """Rank 0's `parts[r]` on rank r."""
        with self._linked() as link:
            return self._scatter(link, parts)

    def _start_clock(self) -> float:
        self._deadline = time.monotonic() + self.timeout
        return self._deadline

    def _gather(self, link: _Gloo | _Store, mine: bytes) -> list[bytes]:
        if self.rank:
            link.send({0: mine}, self._start_clock())
            return []
        return [mine, *link.receive(range(1, self.world_size), self._start_clock())]

    def _scatter(self, link: _Gloo | _Store, parts: Sequence[bytes]) -> bytes:
        if self.rank:
            return link.receive([0], self._start_clock())[0]
        link.send({rank: parts[rank] for rank in range(1, self.world_size)}, self._start_clock())
        return parts[0]

    @contextlib.contextmanager
    def _linked(self) -> Iterator[_Gloo | _Store]:
        if self._failure:
            raise self._failure
        try:
            self._link = self._link or self._connect()
            yield self._link
        except RuntimeError as error:
            late = time.monotonic() >= self._deadline - 0.01
            what = f"a rank did not arrive in {self.timeout:g} s" if late else "a rank cannot be reached"
            detail = str(error).partition("\n")[0]
            self._failure = Error(
                f"{what} over torch.distributed; every rank must make the same rng-ckpt calls, and RNGCKPT_TIMEOUT "
                f"sets the limit ({detail})",
                Code.TIMEOUT if late else Code.EXCHANGE,
            )
            raise self._failure from None

    def _connect(self) -> _Gloo | _Store:
        from . import _torch_private

        store = _Store(self._store, self.rank)
        self._scatter(store, self._gather(store, b""))  # all are here, so gloo need not wait long
        limit = datetime.timedelta(seconds=min(self.timeout / 10, _CONNECT_SECONDS))  # old torch tries 5 times
        try:
            gloo = _Gloo(_torch_private.gloo_group(self._store, self.rank, self.world_size, limit))
        except RuntimeError:
            gloo = None
        everywhere = all(self._gather(store, b"1" if gloo else b""))
        return gloo if self._scatter(store, [b"1" if everywhere else b""] * self.world_size) and gloo else store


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
