"""The layout of a loader's saved position."""

from __future__ import annotations

from typing import Any, Optional, TypedDict

from ..._native.context import State, States

WorkerList = list[Optional[States]]  # each worker's states; None stands for a worker as it was spawned


class Recorded(TypedDict):
    count: int  # of the items taken
    notes: dict[str, dict[int, State]]  # by generator and call
    recent: list[int]  # fingerprints of the latest items


class Epoch(TypedDict, total=False):
    used: int
    over: bool  # no more batches will be taken
    at_spawn: States  # the training process's generators as the workers were started
    redo: list[States]  # the generators before each batch that was fetched ahead
    workers: WorkerList | None
    sampler: Recorded  # Indexed
    sampler_ended: bool
    batches: Recorded  # Replayed
    own: bytes  # Stateful
    checked: dict[str, Any]  # fingerprints of the batches fetched ahead, and how to replay if `own` gives others


class Pending(TypedDict):
    """Persistent workers between two epochs."""

    at_spawn: States
    workers: WorkerList


class Position(TypedDict, total=False):
    shape: dict[str, Any]
    generators: States
    mutated: States  # as the epoch began, or between epochs as they are
    latest: States  # the same at the save
    spawned: States  # and in persistent workers
    notes: Any
    inner: list[Any]  # the positions of the loaders in a wrapper, as its epoch began
    dataset: bytes  # the trees of their own `state_dict`
    loader: bytes
    epoch: Epoch  # or else
    pending: Pending | None
