"""Reads and sets the generators that objects hold, together with the global ones."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping

from .._base.errors import describe, failing_to
from .._base.risks import Reason, Risk
from .._native.context import State, States
from . import kinds
from .search import Search

COUNTER = "python.int"


class Generators:
    """The global generators, and those that `roots` hold. Each search iterates `avoid`, and passes over what is in it.

    With `counters`, the integers from which a sampler or a dataset may derive its order count as generators too.
    """

    def __init__(self, roots: Mapping[str, object], avoid: Iterable[object] = (), counters: bool = False) -> None:
        self._arguments = (dict(roots), avoid, counters)
        self._unreadable: dict[str, Risk] = {}
        self.refresh()

    def refresh(self) -> None:
        """Search again, for generators that were made since."""
        self._search = Search(*self._arguments)
        self._places, self._risks, self.epochs = self._search.places, self._search.risks, self._search.epochs

    @property
    def risks(self) -> list[Risk]:
        return [*self._risks, *self._unreadable.values()]

    def found(self) -> list[str]:
        """The names of all but the global generators."""
        return list(self._places)

    def _held(self, names: Iterable[str]) -> dict[str, object]:
        found = {}
        for name in names:
            holder, key = self._places[name]
            with contextlib.suppress(LookupError):
                found[name] = holder[key]
        return found

    def _current(self, wanted: Iterable[str] = ()) -> dict[str, object]:
        return kinds.process_wide(wanted) | self._held(self._places)

    def read(self, names: Collection[str] | None = None) -> States:
        current = self._held(names) if names is not None and self._places.keys() >= set(names) else self._current()
        states = {}
        for name in current if names is None else names:
            value = current.get(name)
            if type(value) is int:
                states[name] = (COUNTER, str(value).encode())
            elif kinds.kind_of(value):
                try:
                    states[name] = kinds.read(value)
                except Exception as error:
                    if name in kinds.GLOBAL_NAMES:
                        raise
                    self._unreadable[name] = Reason.STATELESS(f"{name} ({describe(error)})")
        return states

    def write(self, states: States) -> list[str]:
        """Set the generators, creating those that an object makes at first use. Return the names with no place."""
        current = self._current(states)
        unmatched = []
        for name, state in states.items():
            with failing_to(f'restore "{name}"'):
                if state[0] != COUNTER and kinds.kind_of(current.get(name)):
                    kinds.write(current[name], state)
                elif not self._assign(name, state):
                    unmatched.append(name)
        return unmatched

    def _assign(self, name: str, state: State) -> bool:
        owner, _, key = name.rpartition(".")
        attributes = self._search.owners.get(owner)
        if attributes is None or not key.isidentifier() or name in kinds.GLOBAL_NAMES:
            return False
        present = attributes.get(key)
        if state[0] == COUNTER and (present is None or type(present) is int):
            attributes[key] = int(state[1])
        elif present is None:
            attributes[key] = kinds.create(state)
        elif state[0] != COUNTER and kinds.kind_of(present):  # the search knows it by another path
            kinds.write(present, state)
        else:
            return False
        self._places[name] = (attributes, key)
        return True

    def seed(self, rank_seed: bytes) -> None:
        for name, generator in self._current().items():
            kinds.seed(generator, name, rank_seed)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo whatever the block draws or sets."""
        before = self.read()
        try:
            yield
        finally:
            self.write(before)
