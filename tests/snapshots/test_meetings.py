"""How the ranks come to one step for a snapshot. Each rank is a fork, and a barrier stands for a step's all-reduce."""

import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from rngckpt._auto import meetings
from rngckpt._auto.board import Board

sys.path.append(str(Path(__file__).parents[1] / "python"))
import ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def steps_of_meetings(rank, wishes, looks_every, step_seconds):
    """Time passes only as `looks_every` says, so the ranks that have no wish look at the board that seldom."""
    meetings.SECONDS_TO_MEET = 10**6  # a rank that waits for one which is in the barrier waits for ever
    board, planner, met, wants = Board(), meetings.Meetings(), [], False
    for step in range(1, 60):
        dist.barrier()
        wants |= rank == 0 and step in wishes
        planner._looked = 0.0 if step % looks_every == 0 else float("inf")
        planner.plan(board, step, step_seconds, wants, is_urgent=False)
        if planner.planned and planner.meet(board, step):
            met, wants = [*met, step], False
    dist.barrier()
    return met


def test_all_ranks_meet_after_the_same_step():
    assert ranks.run(3, steps_of_meetings, (5, 20), 1, 1.0) == [[7, 22]] * 3


def test_steps_that_have_become_faster_leave_no_rank_waiting():
    """Rank 0 names a step two ahead, and the others are past it when they next look."""
    first, *others = ranks.run(3, steps_of_meetings, (1,), 6, 1.0)
    assert len(first) == 1 and others == [first, first]
