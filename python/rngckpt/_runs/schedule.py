"""When a periodic save is due. The library has the rules; this file keeps the clock and the count."""

from __future__ import annotations

import math
import time

from .._native import library
from .._native.run import Policy


class Schedule:
    """With `by_steps`, `is_due` is alike on all ranks that call `saved` alike. Otherwise the ranks must agree.

    Nothing is ever due in a rehearsal, which chooses its one save itself.
    """

    def __init__(self, policy: Policy) -> None:
        self.by_steps = bool(policy.every.steps)
        self.is_off = not (policy.every.steps or policy.every.seconds)
        self._every = library.Every() if policy.rehearsal else policy.every
        self._began = time.monotonic()
        self._last_stall = self._stalls = 0.0
        self.saved(0, 0)

    def is_due(self, step: int) -> bool:
        return (step if self.by_steps else time.monotonic()) >= self._next

    def saved(self, step: int, seconds: float) -> None:
        """Begin an interval. `seconds` is how long the save held up training, or 0 at a start or a resume."""
        self._last_stall = seconds or self._last_stall
        self._stalls += seconds
        if self.by_steps:
            self._next: float = step + (self._every.steps or math.inf)
        else:
            self._next = time.monotonic() + library.load().rngckpt_save_interval(self._every, self._last_stall)

    def can_afford(self) -> bool:
        """Whether there is time for one more save like the last, now. Ranks may differ in this."""
        stalls, elapsed = self._stalls + self._last_stall, time.monotonic() - self._began
        return bool(library.load().rngckpt_can_afford(stalls, elapsed))
