"""A part is one piece of a rank's state besides its generators: a model, a loader, or a loop's position."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from .._base.risks import Risk
from .._native.context import Digest

Stored = TypeVar("Stored")


@dataclasses.dataclass
class Captured(Generic[Stored]):
    """`state` is small, and goes into the manifest. `data` is encoded already, and may be as large as the model."""

    state: Stored
    data: dict[str, bytes] = dataclasses.field(default_factory=dict)
    risks: list[Risk] = dataclasses.field(default_factory=list)
    replicas: set[str] = dataclasses.field(default_factory=set)  # data of which the checkpoint has rank 0's copy
    optional: set[str] = dataclasses.field(default_factory=set)  # data that is dropped in silence if room is short
    essential: set[str] = dataclasses.field(default_factory=set)  # and small data that never is
    warnings: list[Risk] = dataclasses.field(default_factory=list)  # shown at the save; a resume compares digests
    digests: list[Digest] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Transaction:
    """One restore on one rank. If any rank fails, all run their `undo`; otherwise all run their `on_commit`."""

    undo: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    on_commit: list[Callable[[], None]] = dataclasses.field(default_factory=list)  # these may wait for other ranks
    risks: list[Risk] = dataclasses.field(default_factory=list)
    digests: list[Callable[[], list[Digest]]] = dataclasses.field(default_factory=list)  # called after the commit


class Part(Protocol):
    """Neither method waits for another rank. An `Error` means that the user's state cannot be kept or does not fit."""

    def capture(self) -> Captured[Any]:
        """It draws no number and changes nothing."""

    def restore(self, saved: Captured[Any], transaction: Transaction) -> None:
        """It may leave the global generators in any state."""
