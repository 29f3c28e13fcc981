"""A Python object that reaches the other ranks, as an `rngckpt_exchange_t`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from .._base.errors import Code, Error, describe
from . import library

if TYPE_CHECKING:
    from ctypes import _Pointer as Pointer

    Buffers = Pointer[library.Buffer]


class Group(Protocol):
    name: bytes
    rank: int
    world_size: int
    timeout: float  # seconds: at first how long the program itself waits for a rank, then how long we do

    def gather(self, mine: bytes) -> list[bytes]:
        """Every rank's bytes on rank 0, and an empty list elsewhere."""

    def scatter(self, parts: Sequence[bytes]) -> bytes:
        """Rank 0's `parts[r]` on rank r."""


class Table:
    """It must live as long as the context that uses it."""

    def __init__(self, group: Group) -> None:
        self._lent: list[bytes] = []
        self.interruption: BaseException | None = None  # such as KeyboardInterrupt, which cannot pass through C
        count = 0 if group.rank else group.world_size
        self.struct = library.Exchange(
            size=ctypes.sizeof(library.Exchange),
            name=group.name,
            rank=group.rank,
            world_size=group.world_size,
            gather=self._callback(lambda mine: group.gather(mine[0].read())),
            scatter=self._callback(lambda parts: [group.scatter([parts[rank].read() for rank in range(count)])]),
        )

    def _callback(self, transfer: Callable[[Buffers], list[bytes]]) -> object:
        def call(_arg: object, source: Buffers, target: Buffers, failure: Pointer[library.Failure]) -> int:
            try:
                self._lent = transfer(source)
                for index, data in enumerate(self._lent):
                    target[index].data, target[index].size = library.address(data), len(data)
            except BaseException as error:
                if not isinstance(error, Exception):
                    self.interruption = error
                code = error.code if isinstance(error, Error) else int(Code.EXCHANGE)
                failure[0].code, failure[0].rank = code, -1
                failure[0].text = describe(error).encode(errors="replace")[:1023]
                return code
            return 0

        return library.TRANSFER(call)
