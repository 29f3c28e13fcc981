"""The set-up: what a walk met before training, and so what a later walk finds changed. It keeps no object alive."""

from __future__ import annotations

import contextlib
import datetime
import functools
import itertools
import os
import struct
import uuid
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from .._base import sums
from . import borders, graph, process
from .blocks import Block, Memory, Records, side_by_side
from .graph import CLASS, GONE, KEYED, ROOT, VALUES, Key, Nodes, Part, exact
from .walk import DRIVERS, REPORTERS, Scope, Walk

WHOLE = graph.META + "whole"  # as a key: a node's own data and block
Notes = dict[int, int]  # a checksum of each value, by that of its path

_NOTE = struct.Struct("<II")
_BY_THE_PROCESS = (datetime.date, uuid.UUID)


def token(walk: Walk, start: int, census: Census | None) -> str:
    """Stands for all that a reduced object holds, as far as that is not known by its identity."""
    numbers, texts = {start: 0}, []
    for index in (queue := [start]):
        kind, data, parts = walk.nodes[index]
        spelled = dict(parts)
        for key, child in graph.children(parts):
            if child not in (census.solid if census else walk.solid):
                queue += [child] * (child not in numbers)
                spelled[key] = [None, numbers.setdefault(child, len(numbers))]
        texts.append(exact([kind, data, spelled, index in walk.blocks and walk.blocks[index].digest]))
    return sums.digest_of_pieces(texts)


class Census:
    """A part is `loose` if it was otherwise for the `elder`: it may then be otherwise at the next start too.

    With `late`, all of an object that the elder has not seen is loose. With `largest`, larger blocks are not read.
    """

    def __init__(self, walk: Walk, elder: Census | None = None, late: bool = False, largest: float = 1e99) -> None:
        self.nodes, self.origins, self.solid = walk.nodes, walk.origins, walk.solid
        self.near, self.near_globals = walk.near, walk.near_globals
        self.size = max(walk.nodes) + 1
        side_by_side(Block.read_digest, (each for each in walk.blocks.values() if each.size <= largest))
        self.digests = {index: block.digest for index, block in walk.blocks.items() if block.size <= largest}
        self.given = {digest: walk.blocks[index].size for index, digest in self.digests.items()}
        self.record_counts = {block.size // 16 for block in walk.blocks.values() if isinstance(block, Records)}
        self.tokens = {i: token(walk, i, None) for i in walk.solid if walk.nodes[i][0] == "call"}
        self.avoided = {index for each in walk.scope.avoid if (index := walk.index_of(each)) is not None}
        self.loose: dict[int, set[Key]] = {}
        self.late: set[int] = set()
        self._exact = {index: exact(walk.nodes[index]) for index in walk.solid}
        self._identities: dict[object, tuple[int, type, weakref.ref[object] | None]] = {}
        self._unnoted = {
            i
            for i, each in walk.objects.items()
            if isinstance(type(each), type) and issubclass(type(each), _BY_THE_PROCESS)
        }
        self._clocks, self._environment = process.Clocks.now(), dict(os.environb)
        for index in walk.solid - {ROOT}:
            thing = walk.objects[index]
            is_memory = type(thing) is Memory
            reference = weakref.ref(thing) if type(thing).__weakrefoffset__ and not is_memory else None
            self._identities[thing.key if is_memory else id(thing)] = index, type(thing), reference
        if elder:
            self._compare_with(elder, walk, late)

    def index_of(self, identity: object, thing: object) -> int | None:
        """A new object may have the id of one that is gone. Being taken for that one does it no harm."""
        index, cls, reference = self._identities.get(identity, (None, None, None))
        return index if (reference() is thing if reference else cls is type(thing)) else None

    def objects(self) -> list[Any]:
        """Those of its objects that still live."""
        alive = (reference() for _, _, reference in self._identities.values() if reference)
        return [each for each in alive if each is not None]

    def unseen_beside(self, walk: Walk) -> list[str]:
        """What may feed training, and is no object. A variable's value is not stored, since it may be a secret."""
        then, now = self._environment, os.environb
        changed = (
            name for name in borders.users_variables("set") if then.get(key := os.fsencode(name)) != now.get(key)
        )
        threads = (f'the thread "{name}"' for name in borders.users_threads(walk.borders))
        return [*threads, *(f"the environment variable {name}, which training has set," for name in changed)]

    def _compare_with(self, elder: Census, walk: Walk, late: bool) -> None:
        older = {ROOT: ROOT}
        for identity, (index, _, _) in self._identities.items():
            if (found := elder.index_of(identity, walk.objects[index])) is not None and found not in elder.avoided:
                older[index] = found
        for index in (each for each in self.origins if each in self.solid):  # parents first
            kind, data, parts = self.nodes[index]
            if kind in ("handle", "name", "function", "class") and index not in older:
                continue
            if index not in older:
                parent = self.origins[index][0]  # what the model has come to hold may be the work of its first step
                is_held = self.nodes[parent][0] not in ("roots", "globals") if parent in older else parent in self.loose
                keys = {WHOLE, *parts} if (late or is_held) and index in self.near else set()
                self.late.add(index)
            else:
                then = elder.nodes[older[index]]
                now = parts | {key: [older.get(child, -1)] for key, child in graph.children(parts)}
                keys = {key for key in now if key not in then[2] or exact(now[key]) != exact(then[2][key])}
                keys = set() if kind in ("call", "handle") or (kind == "globals" and not late) else keys
                digests = self.digests.get(index), elder.digests.get(older[index])
                keys |= (
                    {WHOLE} if kind != "handle" and exact([data, digests[0]]) != exact([then[1], digests[1]]) else set()
                )
                keys |= elder.loose.get(older[index], set()) if older[index] not in elder.late else set()
            if keys:
                self.loose[index] = keys

    # ---- What has changed.

    def changes(self, walk: Walk, loose: bool = True, largest: float = 1e99) -> dict[int, set[Key]]:
        """The keys that differ, for each object of the set-up. `walk` was made with this census."""
        found: dict[int, set[Key]] = {}
        for index, node in walk.nodes.items():
            if index not in self._exact or node[0] == "handle":
                continue
            keys = set(self.loose.get(index, ())) if loose else set()
            block = walk.blocks.get(index)
            if node[0] == "call":
                keys |= {WHOLE} if token(walk, index, self) != self.tokens.get(index) else set()
            elif exact(node) != self._exact[index]:
                keys |= self._differing(self.nodes[index], node)
            if (block or index in self.digests) and not (block and block.size > largest):
                keys |= {WHOLE} if (block and block.digest) != self.digests.get(index) else set()
            if keys:
                found[index] = keys
        self._spread(walk.nodes, found)
        return found

    @staticmethod
    def _differing(then: graph.Node, now: graph.Node) -> set[Key]:
        old, new = then[2], now[2]
        keys = {key for key in old.keys() | new.keys() if exact(old.get(key, GONE)) != exact(new.get(key, GONE))}
        has_moved = now[0] == "dict" and [key for key in old if key in new] != list(new)[: len(old.keys() & new.keys())]
        return keys | ({WHOLE} if has_moved or exact(then[:2]) != exact(now[:2]) else set())

    def _spread(self, nodes: Nodes, found: dict[int, set[Key]]) -> None:
        """What holds a value that has changed will hold a new one."""
        values = {index for index in found if nodes[index][0] in VALUES}
        while values:
            edges = [
                (i, key)
                for i in nodes
                if i in self._exact
                for key, child in graph.children(nodes[i][2])
                if child in values
            ]
            values = {index for index, _ in edges if index not in found and nodes[index][0] in VALUES}
            for index, key in edges:
                found.setdefault(index, set()).add(key)

    # ---- Notes, by which another process tells whether it has the same set-up.

    @functools.cached_property
    def checksums(self) -> dict[int, int]:
        """Of each node's path."""
        found = {ROOT: 0}
        for index, (parent, key) in self.origins.items():
            found[index] = graph.step(found[parent], key)
        return found

    def _value(self, part: Part) -> bytes | None:
        if (child := graph.target(part)) is not None:
            kind, data, _ = self.nodes[child]
            names = {"name": data, "class": kind == "class" and data[1], "function": kind == "function" and data[2]}
            return exact(names[kind]) if kind in names else None
        if process.is_incidental(part, self._clocks):
            return None
        return exact(process.mask(part) if type(part) is str else part)

    def _values_of(self, index: int) -> Iterator[tuple[Key, bytes | None]]:
        kind, data, parts = self.nodes[index]
        if kind in ("handle", "name", "rng", "position", "generator", "memo"):
            return
        if kind in KEYED and index not in self.digests:
            yield from ((key, self._value(part)) for key, part in parts.items())
            return
        items = [self._value(part) for part in parts.values()]
        ordered = sorted(items, key=repr) if kind == "set" or data == ("frozenset", None) else items
        yield WHOLE, exact([data, ordered, self.digests.get(index)])
        yield CLASS, self._value(parts[CLASS]) if CLASS in parts else None

    @functools.cached_property
    def values(self) -> dict[int, tuple[int, Key, bytes]]:
        """The node, the key and the content of each value, by the checksum of its path."""
        skipped, found = set(self._unnoted), {}
        for index in (ROOT, *self.origins):
            if index in skipped or (index != ROOT and self.origins[index][0] in skipped):
                skipped.add(index)
                continue
            for key, value in self._values_of(index):
                if value is not None:
                    found[graph.step(self.checksums[index], key)] = index, key, value
        return found

    def is_near(self, index: int, key: Key) -> bool:
        return index in self.near or (index, key) in self.near_globals

    @functools.cached_property
    def notes(self) -> Notes:
        return {path: zlib.crc32(value) for path, (_, _, value) in self.values.items()}

    @functools.cached_property
    def near_notes(self) -> Notes:
        return {path: self.notes[path] for path, (index, key, _) in self.values.items() if self.is_near(index, key)}

    def path(self, index: int, key: Key) -> str:
        return graph.spell([*graph.keys_to(self.origins, index), *([key] if key != WHOLE else [])])


def packed(notes: Notes) -> bytes:
    return b"".join(itertools.starmap(_NOTE.pack, notes.items()))


def unpacked(data: bytes) -> Notes:
    return dict(_NOTE.iter_unpack(data))


def settings(roots: Mapping[str, object], avoid: tuple[object, ...] = ()) -> dict[str, str]:
    """A digest of each value that these objects reach, by its path, without those that belong to the process."""
    census = Census(Walk(Scope(roots, avoid=avoid, closed=REPORTERS | DRIVERS)))
    found: dict[str, bytes] = {}
    for index, key, value in census.values.values():
        with contextlib.suppress(KeyError):
            path = census.path(index, key)
            found[path] = found.get(path, b"") + value
    return {path: sums.digest(value) for path, value in found.items()}
