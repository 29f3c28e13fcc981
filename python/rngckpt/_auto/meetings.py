"""How the ranks of a plain loop come to the same step for a snapshot, with no collective call in any other.

A rank that wants one names a step some way ahead, and the others learn of it when they next look at the board. One that
has not learned of it in time may be in the next step's all-reduce already. So nobody waits long unless all know.
"""

from __future__ import annotations

import math
import time

from .board import Board

SECONDS_TO_MEET = 120.0
_LOOK_SECONDS = 0.05  # between two looks at the board
_SECONDS_TO_LEARN = 0.5
_MOST_MISSES = 12  # in a row; each doubles the way ahead
_MISSES_FOR_A_WAIT = 4  # for a rank that knew of the meeting, and never came


class Meetings:
    """`planned` is the one that the loop's next turn is to go to."""

    def __init__(self) -> None:
        self.planned: str | None = None
        self._round = self._misses = 0
        self._target: int | None = None  # the step after which the ranks are to meet
        self._is_announced = False  # the planned meeting was, and is not one that each rank counts out for itself
        self._looked = time.monotonic()

    @property
    def are_hopeless(self) -> bool:
        return self._misses >= _MOST_MISSES

    def plan_counted(self, step: int) -> None:
        self.planned, self._is_announced = f"snapshot/step {step}", False

    def plan(self, board: Board, step: int, step_seconds: float, wants: bool, is_urgent: bool) -> None:
        """Call it after each step. A signal `is_urgent`, and most often all ranks have it."""
        if board.size == 1:
            self.planned, self._is_announced = "snapshot" if wants else None, False
            return
        if self._target is None and (wants or time.monotonic() - self._looked > _LOOK_SECONDS):
            safe = max(2, 1 + math.ceil(4 * _LOOK_SECONDS / step_seconds))
            ahead = 2 if is_urgent and not self._misses else safe << max(self._misses - 1, 0)
            self._looked = time.monotonic()
            self._target = board.agree(f"snapshot/round {self._round}", step + ahead if wants else None)
        if self._target is not None and step >= self._target:
            self.planned, self._is_announced = f"snapshot/round {self._round}", True
            if step > self._target:
                self.miss(board)
            self._round, self._target = self._round + 1, None

    def miss(self, board: Board) -> None:
        """This rank has gone past the planned meeting."""
        if self.planned:
            board.abstain(self.planned)
            self.planned = None

    def meet(self, board: Board, step: int) -> bool:
        meeting, self.planned, began = str(self.planned), None, time.monotonic()
        if self._is_announced and not board.all_know(meeting, _SECONDS_TO_LEARN):
            board.abstain(meeting)
        if board.meet(meeting, SECONDS_TO_MEET, str(step)):
            self._misses = 0
            return True
        self._misses += _MISSES_FOR_A_WAIT if time.monotonic() - began >= SECONDS_TO_MEET else 1
        return False
