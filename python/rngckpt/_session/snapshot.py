"""One rank at one moment, and its layout in a manifest's entry.

A part's data can be as large as the model. The entry holds its SHA-256, and each distinct value is stored once under
that digest: in the checkpoint if that is ours to add to, in the rank's own file if it is a directory, and otherwise
in the entry.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from .._base import sums, tree
from .._base.errors import Code, Error, describe
from .._base.guard import is_theirs
from .._base.risks import Inexact, Reason, Risk
from .._generators import registry
from .._generators.group import Generators
from .._native.context import Digest, Entry, States
from . import environment, logs, upgrade
from .part import Captured, Part
from .stores import Store

NAME = "rngckpt.parts"
KIND = "rngckpt.parts.2"
PLACE = "rngckpt.place"  # only in the states of a loop that was followed unasked
OPTIONAL_ROOM = 64 << 20  # for the optional data of all ranks together

Digests = dict[tuple[str, str], str]  # by part and name


class Layout(TypedDict):
    parts: dict[str, bytes] | None  # each part's state as a tree; None if any could not be captured
    digests: Digests
    values: dict[str, bytes]
    found: list[str]  # the generators that the search found, as opposed to the registered ones
    risks: list[Risk]


class Saved(NamedTuple):
    """What `unpack` has verified. Without `parts`, only the generators can be restored."""

    entry: Entry
    parts: dict[str, Captured[Any]] | None
    found: list[str]
    risks: list[Risk]


class Snapshot:
    """Later changes to the run do not reach it. It raises only if the generators cannot be read."""

    def __init__(self, generators: Generators, parts: Mapping[str, Part]) -> None:
        logs.flush()
        self.states = {**registry.read(), **generators.read(), environment.NAME: environment.read(), **logs.positions()}
        self.risks = generators.risks
        self.resume_risks: list[Risk] = []  # not shown at the save
        self.warnings: list[Risk] = []  # only shown at the save
        self.checked: list[Digest] = []
        self.is_stale = False  # the run has gone on since
        self._found = generators.found()
        self._parts: dict[str, Captured[bytes]] | None = {}
        try:
            for name, part in parts.items():
                captured = part.capture()
                self._parts[name] = dataclasses.replace(captured, state=tree.encode(captured.state))
                self.risks += captured.risks
                self.warnings += captured.warnings
                self.checked += captured.digests
        except Exception as error:
            if not (isinstance(error, Error) or is_theirs(error)):
                raise
            self._parts = None
            self.risks.append(error.risk if isinstance(error, Inexact) else Reason.NOT_CAPTURED(describe(error)))

    def digests(self) -> Digests:
        parts = self._parts or {}
        return {(part, name): sums.digest(value) for part in parts for name, value in parts[part].data.items()}

    def pack(
        self, digests: Digests, first: Digests, store: Store, rank: int, world_size: int
    ) -> tuple[States, dict[str, bytes], list[Risk]]:
        """The entry's states, the values for rank 0 to store, and the risks. `first` are rank 0's digests."""
        parts, kept, dropped, used = self._parts or {}, {}, [], 0
        values: dict[str, bytes] = {}
        own: dict[str, bytes] = {}  # for this rank's file
        for part, name in sorted(digests, key=lambda key: key[1] in parts[key[0]].optional):
            digest, value, optional = digests[part, name], parts[part].data[name], name in parts[part].optional
            room = (OPTIONAL_ROOM if optional else store.room) // world_size
            is_essential = name in parts[part].essential
            if name in parts[part].replicas and first.get((part, name)) == digest:
                continue
            if digest not in values and not (store.holds_data and rank and first.get((part, name)) == digest):
                has_room = is_essential or (store.holds_data and rank == 0) or (store.directory and not optional)
                if used + len(value) > room and not has_room:
                    dropped += [] if optional else [f"{name} of {part}"]
                    continue
                (own if store.directory and not is_essential else values)[digest], used = value, used + len(value)
            kept[part, name] = digest
        if own:
            store.keep(rank, own)
        risks = self.risks + [Reason.TOO_LARGE(name) for name in dropped[:1]]
        layout = Layout(
            parts=None if self._parts is None else {name: each.state for name, each in parts.items()},
            digests=kept,
            values={} if store.holds_data else values,
            found=self._found,
            risks=risks + self.resume_risks,
        )
        extra = {NAME: (KIND, tree.encode(layout))} if any(layout.values()) else {}
        return self.states | extra, values if store.holds_data else {}, risks + self.warnings


def unpack(entry: Entry, store: Store, rank: int) -> Saved:
    """After a resize the loaders' shares are others, so no part is restored; the library has said so."""
    stored = functools.cache(lambda: store.values(rank))

    def value(name: str, digest: str, inline: Mapping[str, bytes]) -> bytes:
        data = inline.get(digest) or stored()(digest)
        if sums.digest(data) != digest:
            raise Error(f'"{name}" is missing or damaged; resume from an earlier checkpoint', Code.DAMAGED)
        return data

    if NAME not in entry.states:
        old, found, risks = upgrade.from_version_1(entry.states, lambda name, digest: value(name, digest, {}))
        return Saved(entry, None if entry.resized else old, found, risks)
    kind, encoded = entry.states[NAME]
    if kind != KIND:
        raise Error(f'"{NAME}" is of the kind {kind}; upgrade rng-ckpt', Code.VERSION)
    layout: Layout = tree.decode(encoded)
    if entry.resized or layout["parts"] is None:
        return Saved(entry, None, layout["found"], layout["risks"])
    parts = {name: Captured(tree.decode(state)) for name, state in layout["parts"].items()}
    for (part, name), digest in layout["digests"].items():
        parts[part].data[name] = value(name, digest, layout["values"])
    return Saved(entry, parts, layout["found"], layout["risks"])
