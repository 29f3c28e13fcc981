"""What the user's code changes in a framework's own objects as it trains, such as a trainer's limit for gradients.

A walk of their own keeps them apart from the user's objects, since a setting that a new start changes is no surprise.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from .._base import tree
from .._base.risks import Reason
from .._session.part import Captured, Transaction
from .._state import borders
from .._state.changes import Changes, Objects
from .._state.walk import DRIVERS, REPORTERS, Scope
from . import objects

_KEY = "the framework's settings"


class Settings:
    """Make it when the set-up has ended. `owners` gives each object with the public attributes that are its loop's."""

    def __init__(
        self, owners: Callable[[], Mapping[str, tuple[object, Collection[str]]]], avoid: Collection[object]
    ) -> None:
        def scope() -> Scope:
            hidden = {
                id(vars(owner)): {*own, *(name for name, each in vars(owner).items() if _is_frameworks(name, each))}
                for owner, own in owners().values()
            }
            roots = {name: owner for name, (owner, _) in owners().items()}
            return Scope(roots, avoid=avoid, hidden=hidden, closed=REPORTERS | DRIVERS)

        self._objects = Objects(scope)

    def capture(self, captured: Captured[Any]) -> None:
        reading = self._objects.read()
        if reading.changes.graph["nodes"]:
            captured.data[_KEY] = tree.encode([reading.notes, reading.start, reading.changes.encode()])

    def restore(self, saved: Captured[Any], transaction: Transaction, is_own_run: bool) -> None:
        if _KEY in saved.data:
            notes, start, encoded = tree.decode(saved.data[_KEY])
            changes, self._objects.is_own_run = Changes.decode(encoded), is_own_run
            self._objects.compare(notes, start, changes.graph)
            transaction.risks += objects.named(Reason.OBJECTS, self._objects.write(changes, transaction.undo).lost)


def _is_frameworks(name: str, value: object) -> bool:
    return name.startswith("_") or borders.package(type(value).__module__) in (*DRIVERS, "rngckpt")
