"""What a loader's dataset, sampler and transforms carry from one epoch to the next, apart from generators.

`random.shuffle(self.indices)` makes each epoch's order depend on all earlier ones, and so does a curriculum. A resume
needs such values as they were at three moments: when the workers were started, when the epoch began, and at the save.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from ..._base.risks import Reason, Risk
from ..._native.context import States
from ..objects.attributes import Attributes, Changes

PREFIX = "memory:"
ROOM = 16 << 20
ROOM_IN_WORKER = 32 << 10

# The kinds of a value that is not stored.
_LOST, _DATA, _HANDLE = "lost", "left", "handle"


def as_states(changes: Changes) -> States:
    """A large value that was replaced has most likely been made from nothing, and a replay makes iterators anew."""
    left = {name: (_DATA if is_data else _HANDLE, b"") for name, is_data in changes.left.items()}
    lost = {name: (_LOST, b"") for name, counts in (changes.too_large | changes.opaque).items() if counts}
    return {PREFIX + name: state for name, state in (changes.values | left | lost).items()}


def values_of(states: States) -> States:
    ours = ((name.removeprefix(PREFIX), state) for name, state in states.items() if name.startswith(PREFIX))
    return {name: state for name, state in ours if state[0] not in (_LOST, _DATA, _HANDLE)}


class Mutated(Attributes):
    def states(self) -> States:
        return as_states(self.read())

    def assign(self, states: States, later: Iterable[str] = ()) -> None:
        """What changed only `later` goes back to its start."""
        kinds = {name.removeprefix(PREFIX): kind for name, (kind, _) in states.items()}
        left = {name: kind != _HANDLE for name, kind in kinds.items() if kind in (_LOST, _DATA, _HANDLE)}
        values = values_of(states)
        self.write(self.first_values(set(later) - values.keys()) | values, contextlib.ExitStack(), left)


def risks(label: str, states: States | None) -> list[Risk]:
    lost = (key.removeprefix(PREFIX) for key, (kind, _) in (states or {}).items() if kind == _LOST)
    return [Reason.OBJECTS(f"{name} of {label}") for name in lost]
