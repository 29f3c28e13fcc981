"""What training has changed in the user's objects comes back, and what the user has changed wins.

A run is noted at its start, and again when it is set up. A checkpoint has both notes, and the values that differ from
the first. A value that this run starts with is the user's if the saved run started with another.
"""

from __future__ import annotations

import contextlib
import struct
import weakref
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypedDict

import torch

from ..._base import plain, sums, tree
from ..._base.errors import Error, failing_to
from ..._base.guard import theirs
from ..._generators.registry import has_own_state
from ..._native.context import States
from . import incidental, placing
from .walk import CLASS, Place, Scope, Walk, is_frameworks, storage

REBOUND = "rebound"  # the kind of a tree that takes the old value's place; any other is written into it

_UNSET = "unset"  # of a state that only removes an attribute, so that the class's value shows
_SET_UP_BYTES = 16 << 20  # for all that has not changed since the set-up, which a resume goes through too
_TWICE_BYTES = 1 << 20  # a value this small is stored although a state_dict has rank 0's
_CACHE_BYTES = 1 << 20
_NOTE = struct.Struct("<I4s")
_ABSENT = object()


class Note(NamedTuple):
    checksum: bytes
    identity: int
    scalar: Any  # the value, or _ABSENT
    items: list[Any] | None  # of a long list, whose checksum covers only some


class Stored(TypedDict):
    start: bytes  # packed notes
    set_up: bytes
    seed: int
    checksums: dict[str, bytes]  # of all that had changed, whether it is stored or not
    left: dict[str, bool]  # changed and not stored; True for data, and False for a handle


class Changes(NamedTuple):
    values: States
    checksums: dict[str, bytes]
    left: dict[str, bool]
    too_large: dict[str, bool]  # whether it was changed in place
    opaque: dict[str, bool]  # whether it is a container


def _key(name: str) -> int:
    return zlib.crc32(name.encode(errors="backslashreplace"))


def _packed(checksums: Mapping[int, bytes]) -> bytes:
    return b"".join(_NOTE.pack(*each) for each in checksums.items())


def _short(notes: Mapping[str, Note]) -> dict[int, bytes]:
    return {_key(name): note.checksum[:4] for name, note in notes.items()}


def _is_same_list(value: Any, items: list[Any] | None) -> bool:
    with contextlib.suppress(Exception):  # arrays have no plain ==, but are asked only if they are not the same object
        return items is None or bool(value == items)
    return False


def _summarize(walk: Walk) -> tuple[dict[str, bytes], dict[str, plain.Summary]]:
    """The checksum of each leaf that is not incidental, and the summary of each that is no scalar."""
    pieces, summaries = {}, {}
    for name in walk.leaves:
        value = walk.places[name].value
        if type(value) not in plain.SCALARS:
            summaries[name] = walk.summary(name)
            pieces[name] = summaries[name].pieces()
        elif not incidental.is_incidental(name, value):
            pieces[name] = [ascii(value).encode()]
    return dict(zip(pieces, sums.read(list(pieces.values())))), summaries


def shown(name: str) -> str:
    return name.removeprefix("::").replace(CLASS, "'s class")


class Attributes:
    """`room` is the most bytes of one value. Objects that `elder` has noted keep those notes."""

    def __init__(self, scope: Callable[[], Scope], room: int, elder: Attributes | None = None) -> None:
        self.theirs: set[str] = set()  # after `compare`: the names that the user has changed
        self.mentioned: list[str] = []  # and those of them that are worth a word
        self._scope, self._room = scope, room
        self._seed = torch.initial_seed()
        self._loaded: dict[str, Note] | None = None
        self._first_set_up: dict[int, bytes] = {}  # the notes of a resumed run's first start
        self._has_saved = False
        self._shapes: dict[str, Any] = {}
        self._drawn: set[str] = set()
        self._samplers: set[str] = set()  # the seeds of torch's own follow the checkpoint, as generators do
        self._owners: dict[int, tuple[Any, str]] = {}
        self._start = self._set_up = self._note(elder)

    # ---- Noting.

    def _note(self, elder: Attributes | None = None, lasting: bool = True) -> dict[str, Note]:
        walk = Walk(self._scope())
        checksums, summaries = _summarize(walk)
        self._shapes = walk.shapes if lasting else self._shapes
        self._drawn |= {name for name, summary in summaries.items() if summary.has_floats}
        for name, owner in walk.owners.items():
            self._samplers.update([name] * (isinstance(owner, torch.utils.data.Sampler) and is_frameworks(owner)))
            with contextlib.suppress(TypeError):
                self._owners[id(owner)] = weakref.ref(owner), name
        notes = {}
        for name, checksum in checksums.items():
            place = walk.places[name]
            is_long = type(place.value) is list and len(place.value) > 1024
            older = elder and elder.note_of(walk.owners.get(place.owner), name[len(place.owner) :])
            scalar = _ABSENT if name in summaries else place.value
            notes[name] = older or Note(checksum, id(place.value), scalar, list(place.value) if is_long else None)
        return notes

    def objects(self) -> list[Any]:
        """Those that have been noted, and still live."""
        return [each for reference, _ in self._owners.values() if (each := reference()) is not None]

    def note_of(self, owner: Any, suffix: str) -> Note | None:
        reference, name = self._owners.get(id(owner), (None, ""))
        return self._start.get(name + suffix) if reference and reference() is owner else None

    def note_loaded(self) -> None:
        """The framework has loaded the checkpoint."""
        self._loaded = self._note()

    def note_set_up(self) -> None:
        """The hooks that precede training have run."""
        self._set_up = self._note()

    # ---- Saving.

    def _is_as(self, notes: Mapping[str, Note], name: str, checksum: bytes, value: Any) -> bool:
        note = notes.get(name)
        return note is not None and note.checksum == checksum and _is_same_list(value, note.items)

    def _is_cache(self, walk: Walk, name: str, size: int) -> bool:
        """A map-style dataset has to work in workers too, so a dict that it fills holds nothing that is needed.

        A model's lists and tensors are often state although they are named as caches, so small ones are kept.
        """
        place, data = walk.places[name], torch.utils.data
        owner = walk.owners.get(place.owner)
        is_mapped = isinstance(owner, data.Dataset) and not isinstance(owner, data.IterableDataset)
        was_empty = name in self._start and self._start[name].identity == id(place.value) and name not in self._shapes
        fills = is_mapped and isinstance(place.value, dict) and was_empty and self._start[name].checksum == _EMPTY
        refills = size > _CACHE_BYTES or isinstance(place.value, dict) or isinstance(owner, data.Dataset)
        return fills or (refills and incidental.is_cache(name))

    def read(self, room: int | None = None) -> Changes:
        walk = Walk(scope := self._scope(), self._shapes)
        checksums, summaries = _summarize(walk)
        changes, spare, own = Changes({}, {}, {}, {}, {}), _SET_UP_BYTES, _OwnStates(walk, scope.stateful)
        for name, checksum in checksums.items():
            value, summary, note = walk.places[name].value, summaries.get(name), self._set_up.get(name)
            in_place = note is not None and note.identity == id(value)
            as_set_up = self._is_as(self._set_up, name, checksum, value)
            lost = bool(summary and not (as_set_up and in_place) and any(map(walk.is_lost, summary.foreign)))
            as_started = self._is_as(self._start, name, checksum, value)
            if as_started and as_set_up and not lost:
                continue
            if self._loaded and self._is_as(self._loaded, name, checksum, value) and not (lost or as_started):
                continue  # the program's own loading has set it
            size = summary.size if summary else 0
            if self._is_cache(walk, name, size) or (summary and summary.foreign):
                changes.left[name] = not (summary and summary.foreign)
                if lost and not (self._is_cache(walk, name, size) or incidental.is_cache(name)):
                    changes.opaque[name] = isinstance(value, plain.CONTAINERS)
                continue
            changes.checksums[name] = checksum
            spare -= size * as_set_up
            if name.endswith(CLASS) or (as_set_up and size and spare < 0) or (size and own.holds(name, size)):
                continue
            with contextlib.suppress(Error):  # an item that the summary has not read
                if size <= (room or self._room):
                    changes.values[name] = tree.KIND if in_place else REBOUND, tree.encode(value, objects=True)
                    continue
            changes.left[name] = True
            changes.too_large[name] = in_place
        return changes

    def stored(self, changes: Changes) -> Stored:
        self._has_saved = True
        start = _short(self._start)
        set_up = {
            key: each for key, each in (_short(self._set_up) | self._first_set_up).items() if start.get(key) != each
        }
        return Stored(
            start=_packed(start),
            set_up=_packed(set_up),
            seed=self._seed,
            checksums=changes.checksums,
            left=changes.left,
        )

    # ---- Restoring.

    def has_seed_of(self, saved: Stored) -> bool:
        return bool(saved["seed"] == self._seed)

    def compare(self, saved: Stored, is_own_run: bool = False) -> None:
        """Find what the user has changed. In a job's own run that is nothing which the set-up makes."""
        start = dict(_NOTE.iter_unpack(saved["start"]))
        set_up = start | dict(_NOTE.iter_unpack(saved["set_up"]))

        def differs(name: str, note: Note, then: Mapping[int, bytes]) -> bool:
            same = then.get(_key(name), note.checksum[:4]) == note.checksum[:4]
            return not (same or saved["checksums"].get(name) == note.checksum)

        def is_set_anew(name: str, note: Note) -> bool:
            first, loaded = self._start.get(name), (self._loaded or self._start).get(name)
            before = [each and each.checksum for each in (first, loaded)]
            return note.scalar is not _ABSENT and before[0] == before[1] != note.checksum

        changed = [name for name, note in self._start.items() if differs(name, note, start)]
        if not is_own_run:
            changed += [n for n, note in self._set_up.items() if is_set_anew(n, note) and differs(n, note, set_up)]
        by_chance = self._drawn & saved["checksums"].keys() if not self.has_seed_of(saved) else ()
        changed = [name for name in changed if name not in by_chance and not incidental.is_cache(name)]
        changed = [name for name in changed if name.rpartition(".")[0] not in self._samplers]
        self.mentioned = [name for name in changed if not incidental.is_circumstance(name)]
        self.theirs = set(changed)
        kept = set(map(_key, self.theirs))
        self._first_set_up = {key: each for key, each in set_up.items() if key not in kept}

    def _is_theirs(self, name: str) -> bool:
        """Also an attribute of an object of another class, and a container of which they have changed an item."""
        if name in self.theirs or name.rpartition(".")[0] + CLASS in self.theirs:
            return True
        return any(each.startswith(f"{name}[") for each in self.theirs)

    def _depends_on_left(self, walk: Walk, name: str, value: Any, left: Mapping[str, bool]) -> bool:
        """A flag such as `opened`, or the number of a loaded shard, must not come back without what it describes."""
        owner = walk.places[name].owner if name in walk.places else name.rpartition(".")[0]
        for other, is_data in left.items():
            now = walk.places.get(other)
            unfilled = now is None or (other in self._start and self._start[other].identity == id(now.value))
            if unfilled and other.rpartition(".")[0] == owner:
                related = set(incidental.words(name).split()) & set(incidental.words(other).split())
                in_dataset = isinstance(walk.owners.get(owner), torch.utils.data.Dataset)
                if type(value) is bool or related or (is_data and in_dataset and not incidental.is_cache(other)):
                    return True
        return False

    def write(self, values: States, undo: contextlib.ExitStack, left: Mapping[str, bool] | None = None) -> set[str]:
        """Return the names that were passed over on purpose."""
        if not values:
            return set()
        walk, passed = Walk(self._scope(), whole=values), set()
        for name, (kind, data) in values.items():
            with failing_to(f"restore {shown(name)}"):
                value = tree.decode(data)
                path, _, key = name.rpartition(".")
                is_shared = name in walk.places and walk.is_shared(walk.places[name].value)
                if is_shared or self._is_theirs(name) or self._depends_on_left(walk, name, value, left or {}):
                    passed.add(name)
                elif kind == _UNSET:
                    if key in (found := getattr(walk.owners.get(path), "__dict__", {})):
                        undo.callback(found.__setitem__, key, found.pop(key))
                elif name in walk.places:
                    placing.put(walk.places[name], value, kind != REBOUND, undo)
                elif path in walk.owners and key.isidentifier():
                    owner = walk.owners[path]
                    holder = owner if plain.slots(type(owner)) else vars(owner)
                    placing.put(Place(holder, key, None, path), value, False, undo)
        return passed

    def first_values(self, names: Collection[str]) -> States:
        """For `write`: the scalars among `names` as they were at the start."""
        values = {name: self._start[name].scalar for name in names if name in self._start and not name.endswith(CLASS)}
        states = {name: (REBOUND, tree.encode(value)) for name, value in values.items() if value is not _ABSENT}
        classes = {name: type(each) for reference, name in self._owners.values() if (each := reference()) is not None}
        for name in names:
            path, _, key = name.rpartition(".")
            if name not in self._start and type(getattr(classes.get(path), key, _ABSENT)) in plain.SCALARS:
                states[name] = _UNSET, tree.encode(None)
        return states

    def rewind(self, later: Collection[str], then: States, undo: contextlib.ExitStack) -> None:
        """Go back to an earlier moment of the saved run, except in what this run's set-up has made since the load."""
        before, now = self._loaded or self._start, self._note(lasting=False)
        made = {name for name, note in now.items() if name not in before or before[name].checksum != note.checksum}
        self.write({name: each for name, each in (self.first_values(later) | then).items() if name not in made}, undo)

    def set_up_values(self, but: Collection[str]) -> States:
        """For `write`: undoes what hooks that were run again have done to scalars that the saved run left alone."""
        now = self.read(room=1).values if self._set_up is not self._start else {}
        notes = {name: self._set_up.get(name) for name in now if name not in but}
        return {
            n: (REBOUND, tree.encode(note.scalar)) for n, note in notes.items() if note and note.scalar is not _ABSENT
        }

    def keep_what_was_set(self, saved: Stored) -> None:
        """In the user's own loop, a scalar that the program has set since its start is left so."""
        if self._has_saved:  # it is training, and now goes back to a checkpoint
            return
        for name, note in self._note(lasting=False).items() if saved["checksums"] else ():
            first = self._start.get(name)
            if note.scalar is not _ABSENT and first and first.checksum != note.checksum:
                self.theirs.add(name)

    def checksums(self, saved: Mapping[str, bytes], excused: Collection[str]) -> dict[str, bytes]:
        """Those of the present values at the saved names."""
        if not saved:
            return {}
        walk = Walk(scope := self._scope(), whole=saved)
        walk.leaves = [name for name in walk.leaves if name in saved]
        present, roots = _summarize(walk)[0], tuple(f"{name}." for name in scope.roots)
        removed = {name for name in saved if name not in walk.places and not name.startswith(roots)}
        return present | {n: saved[n] for n in saved if n in removed or n in excused or self._is_theirs(n)}


_EMPTY = sums.read([plain.Summary({}, True).pieces()])[0]


class _OwnStates:
    """Which tensors a root has in its own `state_dict`, and so has in the checkpoint already."""

    def __init__(self, walk: Walk, stateful: Collection[str]) -> None:
        self._walk, self._stateful = walk, stateful
        self._storages: dict[str, set[int]] = {}
        self._total = 0

    def holds(self, name: str, size: int) -> bool:
        self._total += size
        root = next((each for each in self._stateful if name.startswith(f"{each}.")), None)
        if root is None or (size <= _TWICE_BYTES and self._total <= _SET_UP_BYTES):
            return False
        if root not in self._storages:
            state = theirs(self._walk.owners[root].state_dict) if has_own_state(self._walk.owners[root]) else {}
            self._storages[root] = {storage(each) for each in plain.leaves(state) if isinstance(each, torch.Tensor)}
        held = {storage(each) for each in plain.leaves(self._walk.places[name].value) if isinstance(each, torch.Tensor)}
        return bool(held) and held <= self._storages[root]
