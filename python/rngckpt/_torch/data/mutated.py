"""What a loader's dataset, sampler and transforms carry from one epoch to the next, apart from generators.

`random.shuffle(self.indices)` makes each epoch's order depend on all earlier ones, and so does a curriculum. A resume
needs such values as they were at three moments: when the workers were started, when the epoch began, and at the save.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from ..._base import tree
from ..._base.risks import Reason, Risk
from ..._native.context import States
from ..._state.changes import Changes, Objects
from ..._state.walk import Scope
from .. import objects, old_attributes

PREFIX = "memory:"
ROOM = 256 << 20
ROOM_IN_WORKER = 32 << 10

_GRAPH, _LOST = "rngckpt.graph.1", "lost"  # kinds of a state
_NOW, _FIRST = PREFIX + "<changed>", PREFIX + "<first>"


class Mutated(Objects):
    """`room` is the most bytes of one block."""

    def __init__(self, scope: Callable[[], Scope], room: int, elder: Objects | None = None) -> None:
        super().__init__(scope, elder)
        self.notes: object = None  # those of the last `states`
        self._where, self._room = scope, room

    def states(self) -> States:
        reading = self.read(self._room)
        self.notes = {"of the set-up": reading.notes, "at the start": reading.start}
        states = {PREFIX + name: (_LOST, b"") for name in reading.too_large}
        return states | ({_NOW: (_GRAPH, reading.changes.encode())} if reading.changes.graph["nodes"] else {})

    def small_changes(self) -> States:
        """Enough for `before`, and without a pass over the data."""
        changes = self.changes(largest=0)
        return {_NOW: (_GRAPH, changes.encode())} if changes.graph["nodes"] else {}

    def before(self, earlier: States, later: States) -> States:
        """The `earlier` states, which now also take back what has changed only since."""
        first = {_FIRST: (_GRAPH, self.first(Changes.decode(later[_NOW][1])).encode())} if _NOW in later else {}
        return first | earlier

    def compare_with(self, notes: object, states: States) -> list[str]:
        """Find what the user has changed. Return what the saved run could not see."""
        if not (isinstance(notes, dict) and "of the set-up" in notes):
            return []
        saved = Changes.decode(states[_NOW][1]).graph if _NOW in states else None
        self.compare(notes["of the set-up"], notes["at the start"], saved)
        return list(notes["of the set-up"]["unseen"])

    def assign(self, states: States, undo: contextlib.ExitStack | None = None) -> list[str]:
        """Return what did not come back."""
        undo, lost = undo or contextlib.ExitStack(), []
        ours = {name.removeprefix(PREFIX): state for name, state in states.items() if name.startswith(PREFIX)}
        for kind, data in ours.values():
            lost += self.write(Changes.decode(data), undo).lost if kind == _GRAPH else []
        if old := {name: state for name, state in ours.items() if state[0] in (tree.KIND, "rebound", "unset")}:
            old_attributes.write(self._where().roots, old, undo)
        return lost


def risks(label: str, states: States | None) -> list[Risk]:
    lost = [key.removeprefix(PREFIX) for key, (kind, _) in (states or {}).items() if kind == _LOST]
    return objects.named(Reason.OBJECTS, lost, f"in {label}, ")
