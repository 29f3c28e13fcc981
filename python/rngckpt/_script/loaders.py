"""Our stand-ins for a loader's iterators, within a snapshot.

The walk takes the real sampler's iterator like any other object. Workers cannot be saved, so each epoch that is under
way is begun anew from its tracker's state, once all objects are back.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import torch

from .._base import tree
from .._base.errors import Error
from .._base.risks import Risk
from .._session.session import Session
from .._state import describe
from .._state.graph import META, Node
from .._state.restore import Maker, Restore
from .._torch import compat
from .._torch.data.tracked import Position, StandIn
from .._torch.data.tracker import Batches, Wrapper

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_LOADER, _KIND, _FIELDS, _OWNER, _INNER = (f"{META}.{each}" for each in ("loader", "kind", "fields", "of", "iterator"))


class Followed(Protocol):
    def positions(self) -> list[Position]: ...

    def position_of(self, loader: object) -> Position | None: ...

    def take_up(self, positions: list[tuple[Position, object, str]]) -> None:
        """Follow these positions and no others, each of its loader and under its label."""


class Loaders:
    """It serves one walk, or one restore."""

    def __init__(self, session: Session, followed: Followed, hidden: dict[int, Collection[str]]) -> None:
        self._session, self._followed, self._hidden = session, followed, hidden
        self._epochs: list[Batches] = []
        self._positions: list[tuple[Position, object, str]] = []
        self._later: list[Callable[[], list[Risk]]] = []

    # ---- Saving.

    def special(self) -> dict[type, Callable[[Any], Node | None]]:
        return {
            Session: lambda _: ("session", None, {}),
            Position: self._position,
            Batches: self._batches,
            Wrapper: lambda thing: ("object", None, describe.own_parts(thing)),
            StandIn: self._stand_in,
            torch.utils.data.DataLoader: self._loader,
        }

    def _position(self, position: Position) -> Node:
        return "tracked", position.label, {_LOADER: position.loader, _KIND: type(position), _FIELDS: position.fields()}

    def _batches(self, batches: Batches) -> Node:
        owner = next((each for each in self._followed.positions() if each.tracker.owns(batches)), None)
        if owner is None:
            return describe.handle(batches, feeds=True)
        self._epochs.append(batches)
        return "epoch", len(self._epochs) - 1, {_OWNER: owner, _INNER: batches.inner()}

    def _stand_in(self, thing: StandIn) -> Node:
        self._hidden[id(vars(thing))] = ("rng_batches",)
        return "object", None, describe.own_parts(thing)

    def _loader(self, loader: DataLoader) -> None:
        """The iterator that it keeps is its tracker's to make."""
        if "dataset" in vars(loader) and (
            loader.num_workers or not isinstance(loader.dataset, torch.utils.data.IterableDataset)
        ):
            self._hidden[id(vars(loader))] = compat.ITERATOR_KEYS

    def states(self) -> tuple[bytes, list[Risk]]:
        """After the walk. It raises Error."""
        trackers = {each.label: each.tracker for each in self._followed.positions()}
        epochs = [
            next(each for each in trackers.values() if each.owns(batches)).freeze_epoch(batches)
            for batches in self._epochs
        ]
        rest = {label: each.freeze(self._epochs) for label, each in trackers.items()}
        return tree.encode([epochs, rest]), [risk for each in trackers.values() for risk in each.risks_of_snapshot()]

    # ---- Restoring.

    def makers(self, states: bytes) -> Mapping[str, Maker]:
        epochs, rest = tree.decode(states)

        def position(restore: Restore, node: Node, _old: object) -> Position:
            loader, kind = restore.get(node[2][_LOADER]), restore.get(node[2][_KIND])
            found = self._followed.position_of(loader) or kind.__new__(kind)
            self._positions.append((found, loader, node[1]))
            self._later.insert(0, lambda: found.thaw(restore.get(node[2][_FIELDS]), rest[node[1]]))
            restore.also(node[2][_FIELDS])
            return found

        def epoch(restore: Restore, node: Node, _old: object) -> Batches:
            batches = Batches.__new__(Batches)
            owner, inner = node[2][_OWNER], node[2][_INNER]
            self._later.append(
                lambda: restore.get(owner).tracker.thaw_epoch(batches, epochs[node[1]], restore.get(inner))
            )
            restore.also(owner, inner)
            return batches

        return {"session": lambda *_: self._session, "tracked": position, "epoch": epoch}

    def finish(self) -> list[Risk]:
        """All objects are back."""
        if any(loader is None for _, loader, _ in self._positions):
            raise Error("a loader is gone")
        self._followed.take_up(self._positions)
        return [risk for each in self._later for risk in each()]
