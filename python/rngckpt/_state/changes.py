"""What training has changed in the user's objects comes back, and what the user has changed wins.

A run is noted at its start, and again when it is set up. A checkpoint has checksums from both, and the values that
have changed since. A value that this run starts with is the user's if the saved run started with another.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import math
import os
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypedDict

from .._base import sums
from .._base.errors import failing_to
from . import blocks, borders, census, graph, process, stored
from .blocks import Memory, Records
from .census import WHOLE, Census
from .graph import CLASS, CONTENT, GONE, KEYED, ROOT, SAME, VALUE, Key, Nodes, Part, exact
from .matching import Matching
from .restore import Left, Restore
from .stored import Graph
from .walk import Scope, Walk

_SET_UP_BYTES = 16 << 20  # for all that a hook has made and training has left alone, which a resume makes too
_SMALL_BYTES = 1 << 20


class Reach(enum.Enum):
    """What is put back, besides all that the roots lead to. The rest is the script's to bring back, and is watched."""

    ALL = enum.auto()
    OBJECTS = enum.auto()  # the contents of what the script's variables hold, but not the variables
    NOTHING = enum.auto()


class Notes(TypedDict):
    set_up: bytes  # packed checksums, where they differ from those of the start
    seed: int
    unseen: list[str]  # what cannot be opened, and may feed training
    watched: list[
        tuple[list[Key], list[str]]
    ]  # changes that are the script's to bring back: the path, and fresh values


class Changes(NamedTuple):
    graph: Graph
    blocks: dict[str, bytes]  # by digest

    def encode(self) -> bytes:
        return blocks.dumps(tuple(self))

    @classmethod
    def decode(cls, data: bytes) -> Changes:
        with failing_to("read the saved objects"):
            return cls(*blocks.loads(data))


class Reading(NamedTuple):
    changes: Changes
    notes: Notes
    start: bytes  # packed checksums
    too_large: list[str]


class Outcome(NamedTuple):
    lost: list[str]  # changed in training, and not restored
    left: list[str]  # flags that stay as they are, with a handle beside them


def _outline(nodes: Nodes, digests: Callable[[int], str | None], keys: list[Key]) -> str:
    """Stands for all that is at a path, alike in every process. It is empty if a loader of ours is there."""
    part: Part = [ROOT]
    for key in (each for each in keys if each != WHOLE):
        index = graph.target(part)
        part = GONE if index is None else nodes[index][2].get(key, GONE)
    start = graph.target(part)
    texts = [exact(part)] if start is None and not graph.is_empty(part) else []
    opened = ("class", "function", "globals", "kept")
    for index in graph.reachable(
        nodes, [] if start is None else [start], lambda parent, *_: nodes[parent][0] not in opened
    ):
        kind, data, parts = nodes[index]
        if kind == "handle" and borders.package(data[0]) == "rngckpt":
            return ""
        if parts or digests(index) or kind not in ("dict", "list", "set"):
            texts.append(exact([kind, data, digests(index), {k: p for k, p in parts.items() if type(p) is not list}]))
    return sums.digest_of_pieces(texts)[:16]


def _digest_in(walk: Walk) -> Callable[[int], str | None]:
    return lambda index: walk.blocks[index].digest if index in walk.blocks else None


def _is_path(where: Census, index: int, key: Key) -> bool:
    """As a string, or as the arguments from which pathlib makes one."""
    part, owner = where.nodes[index][2].get(key), where.nodes[where.origins[index][0] if index != ROOT else ROOT]
    if type(part) is str:
        return os.sep in part or os.path.lexists(part.replace("\0", ""))
    for kind, _, parts in (where.nodes[index], owner):
        maker = graph.target(parts.get(1)) if kind == "call" else None
        if maker and where.nodes[maker][0] == "name" and borders.package(where.nodes[maker][1][0]) == "pathlib":
            return True
    return False


def _is_machinery(node: graph.Node) -> bool:
    """A handle, or a hook that a framework has made for itself and makes again."""
    kind, data, _ = node
    return (kind == "handle" and not data[2]) or (kind == "function" and borders.package(data[1]) in borders.FRAMEWORKS)


class Objects:
    """`scope` says where they are now. Objects that `elder` has noted count as changed where they differ from then."""

    def __init__(self, scope: Callable[[], Scope], elder: Objects | None = None, seed: int = 0) -> None:
        self.mentioned: list[str] = []  # after `compare`: what the user has changed
        self.moved: list[str] = []  # and paths that are others, as they may be at each start
        self.is_own_run = False  # the job itself wrote the checkpoint, which may therefore name any code
        self.reach = Reach.ALL
        self.elsewhere: Callable[[], Collection[int]] = tuple  # addresses whose contents the checkpoint has anyway
        self._scope, self.seed = scope, seed
        self._theirs: set[int] = set()  # by the checksums of their paths
        self._above: set[int] = set()  # and what holds those, which must not be replaced either
        self._first_set_up: census.Notes = {}  # of a resumed run's first start
        self._loaded: Census | None = None
        self._has_saved = False
        self._start: Census = Census(Walk(scope()), elder._start if elder else None)
        self._set_up = self._start

    # ---- Noting.

    def note_loaded(self) -> None:
        """The framework has loaded the checkpoint."""
        self._loaded = Census(Walk(self._scope()), largest=_SMALL_BYTES)

    def note_set_up(self, by_hooks: bool = False) -> None:
        """What hooks have made may come out otherwise in a resumed run."""
        self._set_up = Census(Walk(self._scope()), self._set_up, late=by_hooks)
        vars(self).pop("_packed", None)

    def objects(self) -> list[object]:
        return self._set_up.objects()

    # ---- Saving.

    def changes(self, largest: float, since_start: bool = False) -> Changes:
        """Without larger blocks, and without the objects that the set-up has made."""
        before = self._set_up
        walk = Walk(self._scope(), before)
        found = before.changes(walk, loose=False, largest=largest)
        for index in before.loose.keys() & walk.nodes.keys() - before.late if since_start else ():
            atoms = {key for key in before.loose[index] if type(walk.nodes[index][2].get(key, [])) is not list}
            found |= {index: found.get(index, set()) | atoms} if atoms else {}
        return self._changes(walk, found, largest)[0]

    def _changes(self, walk: Walk, found: Mapping[int, set[Key]], largest: float) -> tuple[Changes, list[str]]:
        before, nodes = self._set_up, stored.changed_nodes(walk, self._set_up, found)
        held = {index: walk.blocks[index] for index in nodes if index in walk.blocks}
        digests = {index: block.digest if block.size <= largest else "" for index, block in held.items()}
        changes, too_large, spare = Changes(stored.graph_of(nodes, walk, before, digests), {}), [], _SET_UP_BYTES
        elsewhere = self.elsewhere() if sum(each.size for each in held.values()) > _SET_UP_BYTES else ()
        for index, block in sorted(held.items(), key=lambda item: item[1].size):
            is_given = (index in before.late or index >= before.size) and digests[index] in before.given
            if is_given and not (isinstance(block, Memory) and block.is_parameter):
                spare -= block.size
                if spare < 0 or isinstance(block, Records):
                    continue
            if isinstance(block, Memory) and block.size > _SMALL_BYTES and block.address in elsewhere:
                continue
            if block.size > largest:
                too_large.append(walk.path(index))
            elif digests[index] not in changes.blocks and not isinstance(block, Records):
                changes.blocks[digests[index]] = block.copy()
        return changes, too_large

    def _writes(self, index: int, key: Key) -> bool:
        before = self._set_up
        if index == ROOT or self.reach == Reach.ALL or before.is_near(index, key):
            return index != ROOT
        parent = before.origins[index][0]
        is_variable = before.nodes[index][:2] == ("globals", "__main__") or (
            parent == ROOT and before.nodes[index][0] == "cell"
        )
        return self.reach == Reach.OBJECTS and not is_variable

    def read(self, largest: float = math.inf) -> Reading:
        self._has_saved, before = True, self._set_up
        walk = Walk(self._scope(), before)
        found, watched, clocks = before.changes(walk), [], process.Clocks.now()
        for index, keys in list(found.items()):
            theirs = {key for key in keys if not self._writes(index, key)}
            found[index] = keys - theirs
            theirs = theirs if self.reach != Reach.ALL else set()
            for key in theirs if walk.nodes[index][0] in KEYED or not theirs else [WHOLE]:
                path, now = [*graph.keys_to(before.origins, index), key], walk.nodes[index][2].get(key, GONE)
                if (
                    (key == WHOLE and walk.nodes[index][0] in KEYED)
                    or (now is GONE and key != WHOLE)
                    or process.is_incidental(now, clocks)
                ):
                    continue
                fresh = {_outline(each.nodes, each.digests.get, path) for each in (self._start, before)}
                outline = _outline(walk.nodes, _digest_in(walk), path)
                if outline and outline != _outline(before.nodes, before.digests.get, path):
                    watched.append((path, sorted(fresh - {outline, ""})))
        changes, too_large = self._changes(walk, {index: keys for index, keys in found.items() if keys}, largest)
        far = [
            graph.step(before.checksums[index], key)
            for index, keys in found.items()
            for key in ({*keys, WHOLE, CLASS} if keys and index not in before.near else ())
        ]
        far_notes = {path: self._start.notes[path] for path in sorted(far) if path in self._start.notes}
        notes = Notes(set_up=self._packed[1], seed=self.seed, unseen=self._unseen(walk), watched=watched)
        return Reading(changes, notes, self._packed[0] + census.packed(far_notes), too_large)

    @functools.cached_property
    def _packed(self) -> tuple[bytes, bytes]:
        start = self._start.near_notes
        later = self._set_up.near_notes | self._first_set_up
        return census.packed(start), census.packed(
            {path: each for path, each in later.items() if start.get(path) != each}
        )

    def _unseen(self, walk: Walk) -> list[str]:
        """A script's other variables can feed only a loop of its own."""
        is_own_loop = self.reach != Reach.ALL
        handles = (i for i, node in walk.nodes.items() if node[0] == "handle" and node[1][2])
        found = [f"{walk.path(i)}, a {walk.nodes[i][1][1]}" for i in handles if is_own_loop or i in walk.near]
        return found + self._set_up.unseen_beside(walk)

    def first(self, changes: Changes) -> Changes:
        """The plain values that these changes have replaced."""
        nodes = {}
        for index, (kind, data, parts) in changes.graph["nodes"].items():
            before = self._set_up.nodes[index][2] if index < self._set_up.size else {}
            if kind in KEYED and index < self._set_up.size:
                old = {key: before.get(key, GONE) for key, part in parts.items() if exact(part) != exact(SAME)}
                plain = {key: part for key, part in old.items() if graph.target(part) is None}
                nodes[index] = kind, data, dict.fromkeys(parts, SAME) | plain
            elif kind in ("list", "set") and before and not any(graph.children(before)):
                nodes[index] = self._set_up.nodes[index]
        return Changes(changes.graph | {"nodes": nodes, "digests": {}}, {})

    # ---- Restoring.

    def compare(self, notes: Notes, start: bytes, saved: Graph | None) -> None:
        """Find what the user has changed. In a job's own run that is nothing which the set-up makes."""
        then, mine, is_own_run = census.unpacked(start), self._start, self.is_own_run
        later = then | census.unpacked(notes["set_up"])
        values = self._saved_values(saved) if saved else {}

        def is_trained(path: int) -> bool:
            value = values.get(path)
            return isinstance(value, bytes) and value != exact(SAME) and zlib.crc32(value) != later.get(path)

        changed = {path: mine for path, note in mine.notes.items() if then.get(path, note) != note}
        for path, note in (
            self._set_up.near_notes.items()
            if self.reach == Reach.ALL and not is_own_run and self._set_up is not mine
            else ()
        ):
            before = {each.notes.get(path) for each in (mine, self._loaded or mine)}
            if (
                self._set_up.values[path][1] != WHOLE
                and len(before) == 1
                and not is_trained(path)  # hooks that count are called otherwise at a resume
                and note not in (*before, later.get(path, note))
            ):
                changed[path] = self._set_up
        self.mentioned, self.moved, self._theirs, self._above = [], [], set(), set()
        for path, where in changed.items():
            index, key, value = where.values[path]
            was_drawn = index in where.digests and path in values and (is_own_run or notes["seed"] != self.seed)
            if not (was_drawn or values.get(path) in (value, where.digests.get(index, ""))):
                self._theirs.add(path)
                self._above.update(itertools.accumulate(graph.keys_to(where.origins, index), graph.step, initial=0))
                is_aside = _is_path(where, index, key) or not where.is_near(index, key)
                (self.moved if is_aside else self.mentioned).append(where.path(index, key))
        self._first_set_up = {path: each for path, each in later.items() if path not in self._theirs}
        vars(self).pop("_packed", None)

    @staticmethod
    def _checksums(saved: Graph) -> Callable[[int], int]:
        return functools.cache(lambda index: functools.reduce(graph.step, graph.keys_to(saved["origins"], index), 0))

    def _saved_values(self, saved: Graph) -> dict[int, bytes | str]:
        """A script that has loaded one of these itself has changed nothing."""
        checksum, found = self._checksums(saved), dict[int, "bytes | str"]()
        for index, (_, _, parts) in saved["nodes"].items():
            if index < saved["known"]:
                found |= {graph.step(checksum(index), key): exact(part) for key, part in parts.items()}
                found[graph.step(checksum(index), WHOLE)] = saved["digests"].get(index, "")
        return found

    def keep_what_was_set(self) -> None:
        """In the user's own loop, a number or a string that the program has set since its start is left so."""
        if self._has_saved:  # it is training, and now goes back to a checkpoint
            return
        start = self._start
        walk = Walk(self._scope(), start)
        for index, keys in start.changes(walk, loose=False, largest=0).items():
            parts = walk.nodes[index][2]
            plain = (
                key for key in keys if key in parts and key in start.nodes[index][2] and type(parts[key]) is not list
            )
            now = functools.reduce(graph.step, graph.keys_to(walk.origins, index), 0)  # another variable may hold it
            self._theirs.update(graph.step(path, key) for key in plain for path in (start.checksums[index], now))

    def _skipping(self, saved: Graph) -> Callable[[int, Key], bool]:
        """Also all of an object that the user has given another class."""
        checksum, theirs = self._checksums(saved), self._theirs

        @functools.cache
        def is_replaced(index: int) -> bool:
            is_own = graph.step(checksum(index), CLASS) in theirs
            return index != ROOT and (is_own or is_replaced(saved["origins"][index][0]))

        def skips(index: int, key: Key) -> bool:
            path = graph.step(checksum(index), key if saved["nodes"][index][0] in KEYED else WHOLE)
            whole = graph.step(checksum(index), WHOLE)
            return index < saved["known"] and (
                path in theirs or path in self._above or (key == VALUE and whole in theirs) or is_replaced(index)
            )

        return skips if theirs else lambda _index, _key: False

    def write(self, changes: Changes, undo: contextlib.ExitStack, resets: bool = False) -> Outcome:
        """`resets` first undoes what hooks that were run again have done to numbers and strings."""
        saved = changes.graph
        with failing_to("restore the objects that training has changed"):
            if resets:
                self.write(self.first(self.changes(largest=0)), undo)
            if not saved["nodes"]:
                return Outcome([], [])
            live = Walk(self._scope(), self._set_up, every_object=True)
            matching, skips = (
                Matching(saved, live, changes.blocks.__contains__, self.is_own_run, {}),
                self._skipping(saved),
            )
            restore = Restore(matching, changes.blocks.__getitem__, undo, skips)
            own = [
                i
                for i, node in saved["nodes"].items()
                if i < saved["known"] and node[0] not in (*graph.VALUES, "handle")
            ]
            restore.run([i for i in own if i in matching.twins or (i in matching.lost and self._has_root(matching, i))])
            unfit = (
                i for i in own if i not in restore.made and i not in matching.lost and matching.follow(i) is not None
            )
            restore.left += [Left(index, CONTENT, index) for index in unfit]
            live.objects.clear()  # these are in a cycle, and a loader's workers end slowly if the collector frees them
            restore.made.clear()
        outcome = Outcome([], [])
        for holder, key, cause in restore.left:
            held = graph.target(saved["nodes"][holder][2].get(key)) if holder in saved["nodes"] else None
            nodes = (saved["nodes"][each] for each in (cause, held) if each in saved["nodes"])
            if not (skips(holder, key) or any(map(_is_machinery, nodes))):
                path = graph.spell([*graph.keys_to(saved["origins"], holder), key])
                (outcome.left if cause == holder and key != VALUE else outcome.lost).append(path)
        return Outcome(list(dict.fromkeys(outcome.lost)), outcome.left)

    @staticmethod
    def _has_root(matching: Matching, index: int) -> bool:
        """A callback that the user has removed takes its state along."""
        return graph.keys_to(matching.saved["origins"], index)[0] in matching.live.nodes[ROOT][2]

    def forgotten(self, notes: Notes) -> list[str]:
        """What training had changed, and is as at a first start."""
        if not notes["watched"]:
            return []
        live = Walk(self._scope())
        gone = _outline(live.nodes, _digest_in(live), [VALUE])
        found = (
            keys
            for keys, fresh in notes["watched"]
            if _outline(live.nodes, _digest_in(live), keys) in set(fresh) - {gone}
        )
        return list(dict.fromkeys(graph.spell([each for each in keys if each != WHOLE]) for keys in found))

    def rewind(self, then: Changes, undo: contextlib.ExitStack) -> None:
        """Go back to an earlier moment of the saved run, from what the framework has loaded."""
        if self._loaded and self._set_up is self._start:
            loaded = {path for path, note in self._loaded.notes.items() if self._start.notes.get(path) != note}
            first, checksums = self.first(self.changes(largest=0)), self._start.checksums
            for index, (_, _, parts) in first.graph["nodes"].items():
                if first.graph["nodes"][index][0] in KEYED:
                    parts |= {key: SAME for key in parts if graph.step(checksums[index], key) not in loaded}
            self.write(first, undo)
        self.write(then, undo)
