"""Who the ranks are: those of torch.distributed if it has been started, and otherwise the tasks of the Slurm step.

The ranks meet through torch's store, which all have reached already, and the library then connects them in a tree. So a
rank that saves alone cannot be paired with another rank's all-reduce, and the tree outlives `destroy_process_group`.
Where the tree cannot be built, the store carries every message.
"""

from __future__ import annotations

import contextlib
import datetime
import itertools
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from .._base.errors import Code, Error
from .._native import process
from .._native.context import Context

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_PIECE = 4 << 20  # a TCPStore refuses values of 8 MiB

_serial = itertools.count()


def default_group() -> Any:
    """torch's group of all ranks, or None if the program has none."""
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist and dist.is_available() and dist.is_initialized() else None


class StoreGroup:
    name = b"torch.distributed"

    def __init__(self, group: ProcessGroup) -> None:
        from . import compat

        self.rank: int = group.rank()
        self.world_size: int = group.size()
        self.timeout = compat.group_timeout(group)
        self._store = sys.modules["torch.distributed"].PrefixStore(f"rngckpt/{next(_serial)}", compat.default_store())
        self._round = 0

    def _put(self, key: str, data: bytes) -> None:
        rest = range(_PIECE, len(data), _PIECE)
        for index, start in enumerate(rest):
            self._store.set(f"{key}/{index}", data[start : start + _PIECE])
        self._store.set(key, len(rest).to_bytes(4, "little") + data[:_PIECE])

    def _take(self, key: str) -> bytes:
        value = bytes(self._store.get(key))
        self._store.delete_key(key)
        return value

    def _receive(self, keys: list[str]) -> list[bytes]:
        self._store.wait(keys, datetime.timedelta(seconds=self.timeout))
        messages = []
        for key in keys:
            first = self._take(key)
            rest = [self._take(f"{key}/{index}") for index in range(int.from_bytes(first[:4], "little"))]
            messages.append(b"".join([first[4:], *rest]))
        return messages

    @contextlib.contextmanager
    def _new_round(self) -> Iterator[list[str]]:
        """A key for each rank."""
        self._round, start = self._round + 1, time.monotonic()
        try:
            yield [f"{self._round}/{rank}" for rank in range(self.world_size)]
        except RuntimeError as error:
            late = time.monotonic() - start >= self.timeout - 0.01
            what = f"a rank did not arrive in {self.timeout:g} s" if late else "a rank cannot be reached"
            detail = str(error).partition("\n")[0]
            text = f"{what}; every rank must make the same calls, and RNGCKPT_TIMEOUT sets the limit ({detail})"
            raise Error(text, Code.TIMEOUT if late else Code.EXCHANGE) from None

    def gather(self, mine: bytes) -> list[bytes]:
        with self._new_round() as keys:
            if self.rank == 0:
                return [mine, *self._receive(keys[1:])]
            self._put(keys[self.rank], mine)
            return []

    def scatter(self, parts: Sequence[bytes]) -> bytes:
        """The store may end with rank 0, so that waits until the last of the others has read its part."""
        with self._new_round() as keys:
            if self.rank == 0:
                for key, part in zip(keys[1:], parts[1:]):
                    self._put(key, part)
                self._receive(keys[:1])
                return parts[0]
            (mine,) = self._receive([keys[self.rank]])
            if self._store.add("read", 1) % (self.world_size - 1) == 0:
                self._put(keys[0], b"")
            return mine


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 1


class Ranks:
    """With `size`, a framework says how many there are. One of them means this process, whatever launched it.

    Without `tasks`, a process that has no group is alone.
    """

    def __init__(self, size: int | None = None, tasks: bool = True) -> None:
        self._size, self._tasks = size, tasks

    def _members(self) -> Any:
        this, group = process.this(), default_group()
        if self._size == 1 or (group is not None and group.size() == 1):
            return process.ALONE
        if group is not None:
            return group
        if not self._tasks:
            return process.ALONE
        if self._size:
            raise Error("the process group has ended, so the other ranks may be gone")
        if this.context and this.context.group:  # the program has ended torch's group; ours lives on
            return this.members
        if "TORCHELASTIC_RUN_ID" in os.environ and _number("WORLD_SIZE") > 1:
            raise Error("under torchrun, call torch.distributed.init_process_group before rng-ckpt")
        return process.ALONE if process.is_child() else process.TASKS

    def _serves(self, context: Context, members: Any) -> bool:
        """Whether a context has these ranks already. It is then kept, since it knows what was restored."""
        if members is process.ALONE:
            return context.world_size == 1
        if members is process.TASKS:
            return context.world_size == 1 == _number("SLURM_STEP_NUM_TASKS")
        same = (context.rank, context.world_size) == (members.rank(), members.size())
        return same and context.connected and context.group is None and not self._size

    def context(self) -> Context:
        this, members = process.this(), self._members()
        with this.lock:
            context = this.context
            if context is None or not (members is this.members or self._serves(context, members)):
                context = process.reopen(members, None if isinstance(members, str) else StoreGroup(members))
        if self._size not in (None, context.world_size):
            raise Error(f"the trainer has {self._size} ranks, but rng-ckpt finds {context.world_size}")
        return context

    def is_first(self) -> bool:
        group, context = default_group(), process.this().context
        if self._size == 1:
            return True
        return bool(group.rank() == 0) if group is not None else context is None or context.rank == 0
