"""Where in a plain loop a rank's states were taken, which tells a resume when to put them back."""

from __future__ import annotations

from typing import Optional, TypedDict

from .._native.context import States
from .._session.snapshot import PLACE

NAME = PLACE

SAVE = "the save"
STEP = "the step"
FETCH = "the next batch"

Habits = dict[str, list[str]]  # for each event, the generators that the loop moves from there until its next epoch


def begin(label: str) -> str:
    return f"the beginning of {label}"


def end(label: str) -> str:
    return f"the end of {label}"


class Later(TypedDict):
    """The parts are those of the epoch's beginning. This is the moment within it."""

    calls: int  # of `next` so far
    generators: States
    ahead: States  # as they were before the last of those calls, if the loader fetches ahead
    loaders: dict[str, States]  # the generators that each holds


class Place(TypedDict):
    event: str  # one of the above
    entry: Optional[str]  # noqa: UP045  # the training loader, if the event is the beginning of its epoch
    later: Optional[Later]  # noqa: UP045
    training: list[str]  # the labels of the loaders that steps are made on
    before: States  # of an entry: the generators from which the script draws on its way there
    habits: Habits
    epoch: Optional[int]  # noqa: UP045  # the script's own number of the training loader's epoch, if one is open
    buckets: list[list[int]]  # of each DDP
    seed: int  # torch's, at this moment
    first_seed: int  # and as the optimizer was made
    command: str
    task: str
