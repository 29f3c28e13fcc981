"""What the ranks of a plain loop tell each other through torch's store, where a collective call might hang."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import time

import torch

from .._torch import compat
from .._torch.ranks import default_group

_SAVES_POSTED = 16
_LARGEST_OFFER = 1 << 20
_ALL, _NOT_ALL = b"all", b"not all"

_serial = itertools.count()


class Board:
    """One for each process group, and one for a process without any. A store that has gone tells nothing."""

    def __init__(self) -> None:
        self.group = group = default_group()
        self.size: int = 1 if group is None else group.size()
        self.nonce = os.urandom(8).hex()  # the same on all ranks
        self._posted: collections.deque[str] = collections.deque(maxlen=_SAVES_POSTED)
        if self.size > 1:  # torchrun's store outlives its workers
            prefix = f"rngckpt/loop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}/{next(_serial)}"
            self._store = torch.distributed.PrefixStore(prefix, compat.default_store())
            self.nonce = self._first("nonce", self.nonce.encode()).decode() or self.nonce

    def _first(self, key: str, value: bytes) -> bytes:
        """Set it unless it is set, and return what it is then. Unlike `get`, this never waits."""
        with contextlib.suppress(RuntimeError):
            return bytes(self._store.compare_set(key, "", value)) if self.size > 1 else value
        return b""

    def _set(self, key: str, value: bytes) -> None:
        with contextlib.suppress(RuntimeError):
            if self.size > 1:
                self._store.set(key, value)

    def post(self, key: str, value: bytes) -> None:
        self._set(f"posted/{key}", value)

    def posted(self, key: str) -> bytes | None:
        with contextlib.suppress(RuntimeError):
            return bytes(self._store.get(f"posted/{key}")) if self._store.check([f"posted/{key}"]) else None
        return None

    def agree(self, key: str, number: int | None) -> int | None:
        """The first number that any rank has given for the key. A rank that gets it must not ask again."""
        found = self.posted(key) if number is None else self._first(f"posted/{key}", b"%d" % number)
        with contextlib.suppress(RuntimeError):
            if found and self._store.add(f"learned/{key}", 1) == self.size:
                self.post(f"all know {key}", _ALL)
        return int(found) if found else None

    def all_know(self, key: str, seconds: float) -> bool:
        """Whether every rank has its answer from `agree` by then."""
        return self._appears(f"posted/all know {key}", seconds)

    def _appears(self, key: str, seconds: float) -> bool:
        """The store's own `wait` would log its timeout."""
        deadline, pause = time.monotonic() + seconds, 0.0005
        with contextlib.suppress(RuntimeError):
            while not (is_there := bool(self._store.check([key]))) and time.monotonic() < deadline:
                time.sleep(pause := min(pause * 1.5, 0.05))
            return is_there
        return False

    def post_save(self, name: str) -> None:
        if name not in self._posted:
            self._posted.append(name)
            self._set("saves", " ".join(self._posted).encode())

    def saves(self) -> list[str]:
        """The latest that any rank has posted."""
        return self._first("saves", b" ").decode().split()

    def offer(self, resume: int, token: bytes) -> None:
        """For ranks that get the checkpoint from this one, and not from its file."""
        self._set(f"token/{resume}", b" " + (token if len(token) <= _LARGEST_OFFER else b""))

    def offered(self, resume: int) -> bytes | None:
        found = self._first(f"token/{resume}", b"-")
        return found[1:] if found.startswith(b" ") else None

    def abstain(self, meeting: str) -> None:
        self._first(f"met/{meeting}", _NOT_ALL)

    def meet(self, meeting: str, seconds: float, plan: str = "") -> bool:
        """Whether all ranks have come in time, and with the same plan. Every rank gets the same answer."""
        key = f"met/{meeting}"
        if self.size == 1:
            return True
        if plan and self._first(f"plan/{meeting}", plan.encode()) != plan.encode():
            self.abstain(meeting)
        with contextlib.suppress(RuntimeError):
            if self._store.add(f"count/{meeting}", 1) == self.size:
                return self._first(key, _ALL) == _ALL
            self._appears(key, seconds)
        return self._first(key, _NOT_ALL) == _ALL
