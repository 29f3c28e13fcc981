"""A running script as a graph: its frames, and all that they and the user's modules hold."""

from __future__ import annotations

import contextlib
import inspect
import io
import marshal
import time
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from .._base.errors import Error
from .._base.risks import Reason, Risk
from .._session.session import Session
from .._state import borders, describe, frames, frames_code, graph, process, stored
from .._state.blocks import Block, Records, side_by_side
from .._state.census import Census
from .._state.describe import GLOBALS
from .._state.frames import NULL, Frozen
from .._state.graph import ROOT, SAME, Key, Node
from .._state.matching import Matching
from .._state.restore import Maker, Restore
from .._state.walk import Scope, Walk
from .._torch import compat, objects
from . import files
from .loaders import Followed, Loaders
from .shelf import Stored

_SET_UP_BYTES = 16 << 20  # so much of its unchanged data is stored all the same, in case it comes out otherwise
_OURS = "<rng-ckpt>"

Stack = list[types.FrameType]


class _Frame(NamedTuple):
    frozen: Frozen
    scope: borders.Namespace
    dead: frozenset[str]


class Image(NamedTuple):
    """A snapshot before it is written."""

    record: dict[str, Any]
    blocks: dict[int, Block]
    risks: list[Risk]


def _key(depth: int, code: types.CodeType) -> str:
    return f"{code.co_name}()" + f" #{depth}"


def _dead(frozen: Frozen) -> frozenset[str]:
    return frames_code.dead(frozen.code, frozen.offset)


def awaits_backward(stack: Stack) -> bool:
    """Whether a variable that is still to be read holds a tensor whose graph is unused. That cannot be saved."""
    for frame, frozen in zip(stack, frames.freeze(stack)):
        dead, is_module = _dead(frozen), not frame.f_code.co_flags & inspect.CO_OPTIMIZED
        values = list(frame.f_globals.items()) if is_module else zip(frames.names(frame.f_code), frozen.slots)
        if any(name not in dead and compat.awaits_backward(value) for name, value in values):
            return True
    return False


class _Walking:
    """One walk of the script, at a loop's turn. The frames under the user's first one are a launcher's."""

    def __init__(
        self, program: Program, stack: Stack, census: Census | None, ours: object, every_object: bool = False
    ) -> None:
        self.frozen = frames.freeze(stack)
        known = borders.Borders(program.packages)
        self.first = next((depth for depth, each in enumerate(stack) if known.is_users(each.f_globals)), 0)
        self.hidden: dict[int, Collection[str]] = {}
        self.loaders = Loaders(program.session, program.followed, self.hidden)
        self._stack, self._census, roots = stack, census, dict[str, object]()
        for depth, (frame, frozen) in list(enumerate(zip(stack, self.frozen)))[self.first :]:
            dead = _dead(frozen) if census else frozenset()
            roots[_key(depth, frozen.code)] = _Frame(frozen, frame.f_globals, dead)
            if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                self.hidden[id(frame.f_globals)] = dead
        special: dict[type, Callable[[Any], Node | None]] = {
            _Frame: self._frame,
            types.GeneratorType: self._running,
            io.IOBase: self._file,
            torch.nn.Module: self._module,
            **self.loaders.special(),
        }
        scope = Scope({}, {**roots, _OURS: ours}, hidden=self.hidden, packages=program.packages, special=special)
        self.walk = Walk(scope, census, every_object=every_object)
        special.clear()  # or the walk would be in a cycle, and keep the script's objects alive

    def _frame(self, frame: _Frame) -> Node:
        code, parts = frame.frozen.code, describe.slot_parts(frame.frozen.code, frame.frozen.slots)
        parts |= {key: None for name in frame.dead if (key := graph.SLOT + name) in parts}
        data = (
            borders.code_key(code),
            frame.frozen.place,
            len(frame.frozen.slots),
            tuple(frame.dead & set(frames.names(code))),
        )
        return "frame", data, parts | {GLOBALS: frame.scope}

    def _running(self, generator: types.GeneratorType[object, object, object]) -> Node | None:
        return ("running", self._stack.index(generator.gi_frame), {}) if generator.gi_frame in self._stack else None

    @staticmethod
    def _file(file: io.IOBase) -> Node | None:
        description = files.describe(file) if graph.layout(type(file))[0] is type(file) else None
        return ("file", description, {}) if description else None

    def _module(self, layer: torch.nn.Module) -> Node | None:
        """DDP and torch.compile keep machinery in C++, which their `__setstate__` builds."""
        keys = compat.machinery_keys(layer)
        if keys and self._census and self._census.index_of(id(layer), layer) is None:
            return "rebuilt", None, {graph.CLASS: type(layer), graph.DICT: layer.__getstate__()}
        self.hidden[id(vars(layer))] = (*keys, *compat.composed_keys(layer), *compat.sharding_hook_keys(layer))
        return None


class Program:
    """It is made at the first turn of the training loop, and notes the set-up then.

    `ours` gives the objects that the session has to know of after a restore.
    """

    def __init__(
        self, session: Session, followed: Followed, packages: Collection[str], ours: Callable[[], object]
    ) -> None:
        self.session, self.followed, self.packages, self._ours = session, followed, packages, ours
        self._census: Census | None = None
        self._set_up_at = time.monotonic()

    def note_set_up(self, stack: Stack, given: dict[str, int] | None = None) -> str | None:
        """`given` is the data that a later start can be trusted to make again. Return why it cannot be saved."""
        walking = _Walking(self, stack, None, self._ours())
        self._census = Census(walking.walk)
        self._census.given = self._census.given if given is None else given
        return frames.cannot_rebuild(walking.frozen[walking.first :])

    # ---- Saving.

    def _is_lasting(self, walk: Walk, index: int) -> bool:
        """Whether a new process has something in the place of this handle, or can make one."""
        assert self._census is not None
        module, name, feeds = walk.nodes[index][1]
        keys, start = list[Key](), index
        while start >= self._census.size:
            start, key = walk.origins[start]
            keys.insert(0, key)
        part: graph.Part = [start]
        for key in keys:
            holder = graph.target(part)
            part = graph.GONE if holder is None else self._census.nodes[holder][2].get(key, graph.GONE)
        return not keys or process.fresh_class(module, name) is not None or (not feeds and part is not graph.GONE)

    def _given(self, walk: Walk) -> dict[int, str]:
        """The digests of the blocks that need not be stored."""
        assert self._census is not None
        given, sizes, first = self._census.given, set(self._census.given.values()), self._census.digests
        # What training has changed once is not read here again.
        same = {i: each for i, each in walk.blocks.items() if (first[i] in given if i in first else each.size in sizes)}
        side_by_side(Block.read_digest, same.values())
        found = {i: each for i, each in same.items() if each.digest in given}
        self._census.given = {each.digest: each.size for each in found.values()}
        spare, omitted = _SET_UP_BYTES, dict[int, str]()
        for index, block in sorted(found.items(), key=lambda item: item[1].size):
            spare -= block.size
            omitted |= {index: block.digest} if spare < 0 or isinstance(block, Records) else {}
        left_out = set(omitted.values())
        return {index: block.digest for index, block in found.items() if block.digest in left_out}

    def capture(self, stack: Stack) -> Image:
        """It raises Error if the state cannot be saved."""
        assert self._census is not None
        walking = _Walking(self, stack, self._census, self._ours())
        walk, frozen = walking.walk, walking.frozen
        if reason := frames.cannot_rebuild(frozen[walking.first :]):
            raise Error(reason)
        handles = [index for index, node in walk.nodes.items() if node[0] == "handle"]
        for index in (each for each in handles if not self._is_lasting(walk, each)):
            raise Error(
                f"{walk.path(index)} is a {walk.nodes[index][1][1]} that training has made, and cannot be saved"
            )
        for index, (kind, _, parts) in walk.nodes.items():
            parts |= (
                dict.fromkeys(walking.hidden.get(id(walk.objects.get(index)), ()), SAME) if kind == "globals" else {}
            )
        unseen = [f"{walk.path(i)}, a {walk.nodes[i][1][1]}" for i in handles if walk.nodes[i][1][2]]
        unseen += self._census.unseen_beside(walk)
        omitted, (states, risks) = self._given(walk), walking.loaders.states()
        code = {borders.code_key(each.code): each.code for each in frozen}
        late = (
            node[1][0]
            for i, node in walk.nodes.items()
            if node[0] == "generator" or (node[0] == "function" and i >= self._census.size)
        )
        code |= {key: walk.describer.code[key] for key in late}
        record = {
            "graph": stored.graph_of(walk.nodes, walk, self._census, omitted),
            "given": {digest: walk.blocks[index].size for index, digest in omitted.items()},
            "set-up": self._census.given,
            "frames": [(borders.code_key(each.code), each.place) for each in frozen],
            "first": walking.first,
            "code": {key: marshal.dumps(each) for key, each in code.items()},
            "loaders": states,
            "facts": process.facts(),
            "training seconds": time.monotonic() - self._set_up_at,
        }
        blocks = {index: block for index, block in walk.blocks.items() if index not in omitted}
        return Image(record, blocks, risks + objects.named(Reason.UNSEEN, unseen))

    def revival(self, stack: Stack, saved: Stored) -> Revival:
        return Revival(_Walking(self, stack, None, self._ours(), every_object=True), stack, saved)


class Revival:
    """Making it raises Error if the snapshot does not fit this process, and changes nothing."""

    def __init__(self, live: _Walking, stack: Stack, saved: Stored) -> None:
        self._live, self._stack, self._saved, record = live, stack, saved, saved.record
        running = {borders.code_key(each.code): each.code for each in live.frozen}
        self._code = {key: marshal.loads(data) for key, data in record["code"].items()} | running
        self._frozen = [Frozen(self._code[key], place, []) for key, place in record["frames"]]
        self._scopes = [each.f_globals for each in stack[: record["first"]]]
        is_held_in_c = any(each.code.co_name == "__init__" or frames.is_advancing(each) for each in self._frozen)
        self._in_place = frames.fits(stack, self._frozen) and not is_held_in_c
        launchers = [
            [(each.code, each.place) for each in frozen[: record["first"]]] for frozen in (self._frozen, live.frozen)
        ]
        if launchers[0] != launchers[1]:
            raise Error("the script has been started in another way")
        if not self._in_place and (reason := frames.cannot_rebuild(self._frozen)):
            raise Error(reason)
        self._matching = Matching(record["graph"], live.walk, saved.has, True, self._code)
        for holder, key, cause in self._losses():
            raise Error(f"{graph.spell([*graph.keys_to(record['graph']['origins'], holder), key])} {self._why(cause)}")

    def _losses(self) -> Iterator[tuple[int, Key, int]]:
        """What is the process's own stays as this set-up has made it."""
        matching = self._matching
        for holder, (_, _, parts) in matching.nodes.items() if matching.lost else ():
            for key, child in graph.children(parts) if holder not in matching.lost else ():
                if child in matching.lost:
                    cause, twin = matching.lost[child], matching.twins.get(holder)
                    is_there = twin is not None and key in matching.live.nodes[twin][2]
                    if not (is_there and matching.nodes[cause][0] == "handle" and not matching.nodes[cause][1][2]):
                        yield holder, key, cause

    def _why(self, cause: int) -> str:
        if cause in self._matching.saved["digests"]:
            return "holds data that the set-up made then, and has made otherwise this time"
        return f"holds {graph.spell(graph.keys_to(self._matching.saved['origins'], cause))}, which cannot be made again"

    def _frame(self, restore: Restore, node: Node, _old: object) -> tuple[list[object], object]:
        """A variable that is never read again may still keep something alive, so it stays as it is here."""
        (key, _, count, dead), parts = node[1], node[2]
        code = self._code[key]
        live = next((each.slots for each in self._live.frozen if each.code is code), [])
        slots = []
        for index, name in enumerate(describe.slot_keys(code, count)):
            now = live[index] if index < min(len(live), len(frames.names(code))) else NULL
            value = restore.get(parts[name]) if name in parts else NULL
            stays = name.removeprefix(graph.SLOT) in dead and value is not NULL and now is not NULL
            slots.append(now if stays or restore.keeps(value, now) else value)
        return slots, restore.get(parts[GLOBALS])

    def _running(self, restore: Restore, node: Node, _old: object) -> object:
        root = self._matching.nodes[ROOT][2][_key(node[1], self._frozen[node[1]].code)]
        return frames.blank_generator(
            self._frozen[node[1]].code, restore.get(self._matching.nodes[root[0]][2][GLOBALS])
        )

    def restore(self, undo: contextlib.ExitStack) -> tuple[Any, list[Risk]]:
        """All but the frames. Return the session's own objects."""
        record, later = self._saved.record, list[Callable[[], object]]()

        def rebuilt(restore: Restore, node: Node, _old: object) -> object:
            layer = object.__new__(restore.get(node[2][graph.CLASS]))
            later.insert(0, lambda: layer.__setstate__(restore.get(node[2][graph.DICT])))
            restore.also(node[2][graph.DICT])
            return layer

        makers: dict[str, Maker] = {"frame": self._frame, "running": self._running, "rebuilt": rebuilt}
        makers["file"] = lambda _, node, old: files.reopen(old, node[1])
        makers |= self._live.loaders.makers(record["loaders"])
        restore = Restore(
            self._matching,
            self._saved.read,
            undo,
            relocation=process.Relocation(record["facts"], record["training seconds"]),
            makers=makers,
        )
        restore.run([ROOT, *self._matching.twins])
        for finish in later:
            finish()
        roots = restore.made[ROOT]
        for depth, frozen in enumerate(self._frozen):
            slots, scope = (
                roots[_key(depth, frozen.code)] if depth >= record["first"] else (self._live.frozen[depth].slots, None)
            )
            frozen.slots.extend(slots)
            self._scopes += [] if scope is None else [scope]
        return roots[_OURS], self._live.loaders.finish()

    def go_on(self, ready: Callable[[], None]) -> None:
        """It returns only if the running frames can serve. The generators that were replaced must not clean up."""
        walk, stack, frozen = self._live.walk, self._stack, self._frozen
        replaced = [walk.objects[index] for index, node in walk.nodes.items() if node[0] == "generator"]
        del walk, self._live, self._matching, self._saved, self._stack
        for generator in replaced:
            frames.disarm(generator)
        if not self._in_place:
            self._rebuild(stack, ready)
        frames.overwrite(stack, frozen)
        frozen.clear()
        ready()

    def _rebuild(self, stack: Stack, ready: Callable[[], None]) -> NoReturn:
        frames.rebuild(stack, self._frozen, self._scopes, ready)
