"""Notices a loop that has fetched batches on which it has yet to train. A resume gives it those again.

It counts the fetches between backward passes. Only a loop that takes one batch for each pass is judged.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

_MOST = 2


class Lookahead:
    """`passes` tells whether a backward pass has run, by changing."""

    def __init__(self, passes: Callable[[], int]) -> None:
        self.first = 0  # fetches before the first pass
        self.usual = 0  # the most between two later ones
        self._passes, self._seen = passes, passes()
        self._since = self._in_epoch = 0
        self._is_first = True
        self._latest: collections.deque[Any] = collections.deque(maxlen=_MOST)

    def _count(self) -> None:
        seen, self._seen = self._seen, self._passes()
        if seen != self._seen and self._since:
            if self._is_first:
                self.first, self._is_first = self._since, False
            elif self._in_epoch > self._since:  # a loop may fill its queue anew in each epoch
                self.usual = max(self.usual, self._since)
            self._since = 0

    def fetched(self, batch: object) -> None:
        self._count()
        self._since += 1
        self._in_epoch += 1
        self._latest.append(batch)

    def end_epoch(self) -> None:
        self._count()
        self._since = self._in_epoch = 0
        self._latest.clear()

    def habit(self) -> tuple[int, int]:
        self._count()
        return self.first, self.usual

    def restore(self, first: int, usual: int) -> None:
        self.end_epoch()
        self.first, self.usual, self._is_first = first, usual, not first

    def fields(self) -> tuple[Any, ...]:
        self._count()
        return self.first, self.usual, self._since, self._in_epoch, self._is_first, list(self._latest)

    def thaw(self, fields: tuple[Any, ...]) -> None:
        self.first, self.usual, self._since, self._in_epoch, self._is_first, latest = fields
        self._seen, self._latest = self._passes(), collections.deque(latest, _MOST)

    def current(self) -> Any:
        """Before a backward pass: the last batch, if it is new and the loader is one to train on."""
        self._count()
        return self._latest[-1] if self._since and self._latest and self.first else None

    def held(self) -> list[Any]:
        self._count()
        steady = self.usual == 1 or (self.usual == 0 and self.first == 1)
        count = self.first - 1 + self._since
        return list(self._latest)[-count:] if steady and self._since <= 1 and 0 < count <= len(self._latest) else []
