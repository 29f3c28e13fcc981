"""Puts saved nodes back. This process's own objects are filled in place, so that aliases hold; the rest are made."""

from __future__ import annotations

import array
import collections
import contextlib
import contextvars
import functools
import importlib
import logging
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .._generators import kinds
from . import _compat, borders, describe, frames, graph, iterators, memos, process, put, sets
from .blocks import ATOMS, Bytes, Items, Memory
from .describe import BASES, FUNCTION_PARTS, GLOBALS, WRAPPED
from .graph import (
    CLASS,
    CLOSURE,
    DICT,
    GONE,
    ITEM,
    KEY,
    KEYED,
    MEMORY,
    META,
    SAME,
    VALUE,
    Key,
    Node,
    Part,
    layout,
)
from .matching import Matching
from .put import ABSENT
from .walk import no_collection, unwrapped

Maker = Callable[["Restore", Node, Any], object]  # it gets a node, and this process's object for it or None

_BASES: dict[str, Any] = {each.__name__: each for each in describe.CONTAINERS}
_MAKERS: dict[str, Callable[..., object]] = {
    "method": types.MethodType,
    "staticmethod": staticmethod,
    "classmethod": classmethod,
    "property": property,
    "mappingproxy": types.MappingProxyType,
    "proxy": weakref.proxy,
    "getattr": getattr,
    "logger": logging.getLogger,
    "member": lambda cls, value: cls(value),
    "exhausted": lambda: (each for each in range(0)),
    "nothing": lambda: None,
    "id": id,
    "iterator": iterators.make,
    "sparse": _compat.sparse,
    "moved": lambda tensor, device: tensor.to(device),
    **{name: getattr(dict, name) for name in ("keys", "values", "items")},
}
_ARGUMENTS_DEPTH = 3  # as in a tuple that holds an object whose dictionary holds a list


class Left(NamedTuple):
    """A part that has not come back, and the node that is the cause."""

    holder: int
    key: Key
    cause: int


class _Waiting(Exception):
    """A value is needed to make itself. The container that needs it is filled later."""


class Restore:
    """`content` reads a block of the save. `undo` learns how to take back each change.

    With a `relocation` the graph is whole, and what it lacks is removed. `skips` names parts that stay as they are.
    """

    def __init__(
        self,
        matching: Matching,
        content: Callable[[str], Bytes],
        undo: contextlib.ExitStack,
        skips: Callable[[int, Key], bool] = lambda _index, _key: False,
        relocation: process.Relocation | None = None,
        makers: Mapping[str, Maker] = types.MappingProxyType({}),
    ) -> None:
        self.matching, self.undo = matching, undo
        self.left: list[Left] = []
        self.made: dict[int, Any] = {
            index: matching.live.objects[index_] for index, index_ in matching.twins.items() if index in matching.as_is
        }
        self._nodes, self._live, self._digests = matching.nodes, matching.live, matching.saved["digests"]
        self._read, self._skips, self._relocation, self._makers = content, skips, relocation, makers
        self._then, self._now = process.Clocks(*matching.saved["clocks"]), process.Clocks.now()
        self._unfilled: dict[int, None] = {}
        self._making: set[int] = set()
        self._wanted_too: list[Part] = []
        # A live block may be overwritten before it is needed.
        self._copies = {digest: each.copy() for digest, each in matching.sources.items() if isinstance(each, Memory)}

    def run(self, starts: list[int]) -> None:
        self._then.carry_over()
        with _compat.plain_tensors(), no_collection():
            for index in starts:
                if index in self.matching.lost:
                    self.left.append(Left(index, VALUE, self.matching.lost[index]))
                else:
                    self.get([index])
            self.finish()
        _compat.skip_hook_ids(self.matching.saved["hooks"])

    def finish(self) -> None:
        while self._unfilled or self._wanted_too:
            while self._wanted_too:
                self.get(self._wanted_too.pop())
            for index in list(self._unfilled):
                self._fill(index)

    # ---- Values.

    def get(self, part: Part) -> Any:
        """The object for a part. It may be filled only later."""
        if type(part) is not list:
            return self._then.moved(part, self._now) if type(part) is float else part
        if type(index := part[0]) is not int:
            return (
                graph.EMPTY[index]()
                if len(part) == 1
                else importlib.import_module("numpy").frombuffer(part[1], index)[0]
            )
        if index not in self.made:
            if index in self._making:
                raise _Waiting
            self._making.add(index)
            try:
                kind = self._nodes[index][0]
                make = getattr(self, f"_make_{kind}", None)
                thing = (
                    make(index, *self._nodes[index][1:])
                    if make
                    else self._makers[kind](self, self._nodes[index], self._old(index))
                )
            finally:
                self._making.remove(index)
            self.made[index] = thing
            self._unfilled |= {index: None} if make and kind not in graph.VALUES else {}
        return self.made[index]

    def whole(self, part: Part, depth: int = _ARGUMENTS_DEPTH) -> Any:
        """The same, and filled, for code that is about to look into it."""
        thing, index = self.get(part), graph.target(part)
        if index in self._unfilled:
            with contextlib.suppress(_Waiting):
                self._fill(index)
        if depth and index in self._nodes and index not in self.matching.as_is and self._nodes[index][0] != "globals":
            for key, child in graph.children(self._nodes[index][2]):
                if child in self.made and key != CLASS:
                    self.whole([child], depth - 1)
        return thing

    def also(self, *parts: Part) -> None:
        """For a maker: these are to be made too, although not at once."""
        self._wanted_too += parts

    def keeps(self, value: object, present: object) -> bool:
        return bool(self._relocation and self._relocation.keeps(value, present))

    def _old(self, index: int) -> Any:
        twin = self.matching.twins.get(index)
        return None if twin is None else self._live.objects[twin]

    def _content(self, index: int) -> Bytes:
        digest = self._digests[index]
        return self._copies[digest] if digest in self._copies else self._read(digest)

    def _listed(self, index: int) -> list[Any]:
        source = self.matching.sources.get(self._digests[index])
        return list(source.items()) if isinstance(source, Items) else Items.read(self._content(index))

    def _class(self, parts: graph.Parts, base: type) -> Any:
        cls = self.whole(parts[CLASS], 0) if CLASS in parts else base
        if not self.matching.trusted and process.is_handle(cls):
            raise ValueError(f"it holds a {cls.__name__}")
        return cls

    def _make_name(self, _index: int, name: borders.Name, _parts: graph.Parts) -> object:
        return borders.find(name, imports=self.matching.trusted)

    def _make_handle(self, index: int, *_: object) -> object:
        return process.make_fresh(self.matching.fresh_class(index))

    def _make_text(self, index: int, cls: str, _parts: graph.Parts) -> object:
        return ("" if cls == "str" else b"").join(self._listed(index))

    def _make_tuple(self, index: int, data: tuple[str, None], parts: graph.Parts) -> object:
        get = self.whole if data[0] == "frozenset" else self.get
        items = self._listed(index) if index in self._digests else [get(parts[k]) for k in parts if type(k) is int]
        thing = _BASES[data[0]].__new__(self._class(parts, _BASES[data[0]]), items)
        self._set_own(thing, parts)
        return thing

    def _make_made(self, _index: int, maker: str, parts: graph.Parts) -> object:
        arguments = [self.get(part) for key, part in parts.items() if type(key) is int]
        if maker == "member" and not hasattr(arguments[0], "__members__"):
            raise ValueError("it holds a member of what is no enumeration")
        if maker != "weak":
            return _MAKERS[maker](*arguments)
        to = set[object]() if arguments[0] is None else arguments[0]
        thing = weakref.ref.__new__(self._class(parts, weakref.ref), to, arguments[1])
        self._set_own(thing, parts)
        return thing

    def _make_call(self, index: int, maker: str | None, parts: graph.Parts) -> object:
        """As pickle does it."""
        make = _MAKERS[maker] if maker else self.whole(parts[1], 0)
        if not self.matching.trusted and not maker and self.matching.kind_of(parts[1]) not in ("name", "class"):
            raise ValueError("it calls what is no class and no function of a library")
        thing: Any = make(*self.whole(parts[0]))
        self.made[index] = thing
        state = self.whole(parts[2]) if 2 in parts else None
        if state is not None and hasattr(thing, "__setstate__"):
            thing.__setstate__(state)
        elif state is not None:
            attributes, slots = state if isinstance(state, tuple) else (state, None)
            for name, value in {**(attributes or {}), **(slots or {})}.items():
                object.__setattr__(thing, name, value)
        for item in self.whole(parts[3]) if 3 in parts else ():
            thing.append(item)
        for key, item in self.whole(parts[4]) if 4 in parts else ():
            thing[key] = item
        return thing

    def _make_generator(self, index: int, data: tuple[str, tuple[object, ...], int], parts: graph.Parts) -> object:
        code: Any = self.matching.code(data[0])
        thing = self.made[index] = frames.blank_generator(code, self.get(parts[GLOBALS]))
        self._unfilled[index] = None
        return thing

    # ---- Objects that are filled afterwards.

    def _make_object(self, index: int, _data: None, parts: graph.Parts) -> object:
        old = self._old(index)
        if old is not None:
            return old
        cls = self._class(parts, object)
        base: Any = layout(cls)[0]
        return base.__new__(cls)

    _make_kept = _make_position = _make_object

    def _make_roots(self, *_: object) -> object:
        return {}

    def _make_globals(self, _index: int, name: str, _parts: graph.Parts) -> object:
        borders.find((name, ""), imports=True)
        return borders.globals_of(name)

    def _make_dict(self, index: int, data: tuple[str, int | None], parts: graph.Parts) -> object:
        if (old := self._old(index)) is not None:
            return old
        thing = _BASES[data[0]].__new__(self._class(parts, _BASES[data[0]]))
        if data[0] == "deque":
            collections.deque.__init__(thing, (), data[1])
        return thing

    _make_list = _make_set = _make_dict

    def _make_cell(self, index: int, *_: object) -> object:
        return types.CellType() if (old := self._old(index)) is None else old

    def _make_context(self, index: int, name: str, _parts: graph.Parts) -> object:
        return self._old(index) or contextvars.ContextVar(name)

    def _make_memo(self, index: int, most: int | None, parts: graph.Parts) -> object:
        return self._old(index) or functools.lru_cache(most)(self.get(parts[WRAPPED]))

    def _make_partial(self, index: int, _data: None, parts: graph.Parts) -> object:
        return self._old(index) or functools.partial.__new__(self._class(parts, functools.partial), int)

    def _defined(self, index: int, module: str, name: str) -> object:
        """The twin, or what a module that training has imported defines under this name."""
        old = self._old(index)
        with contextlib.suppress(LookupError):
            is_late = old is None and self.matching.trusted and module not in self._live.borders.users
            old = borders.find((module, name), imports=True) if is_late else old
        return old

    def _make_function(self, index: int, data: tuple[str, str, str, str], parts: graph.Parts) -> object:
        old = self._defined(index, *data[1:3])
        if (
            type(old) is types.FunctionType
            and borders.code_key(old.__code__) == data[0]
            and (index in self.matching.twins or not old.__closure__)
        ):
            return old
        code: Any = self.matching.code(data[0])
        cells = tuple(self.get(parts[CLOSURE + name]) for name in code.co_freevars)
        thing = types.FunctionType(code, self.get(parts[GLOBALS]), data[3], closure=cells)
        thing.__module__, thing.__qualname__ = data[1:3]
        return thing

    def _make_class(self, index: int, data: tuple[str, str, tuple[str, ...] | None], parts: graph.Parts) -> object:
        if isinstance(old := self._defined(index, *data[:2]), type):
            return old
        body: dict[str, object] = {"__module__": data[0], "__qualname__": data[1]}
        body |= {} if data[2] is None else {"__slots__": data[2]}
        return self.whole(parts[CLASS], 0)(data[1].rpartition(".")[2], self.whole(parts[BASES], 1), body)

    def _make_rng(self, index: int, state: tuple[str, bytes], parts: graph.Parts) -> object:
        if (old := self._old(index)) is not None:
            return old
        return (
            self._make_object(index, None, parts)
            if CLASS in parts and state[0] == kinds.PYTHON
            else kinds.create(state)
        )

    def _make_memory(self, index: int, data: tuple[int, str], _parts: graph.Parts) -> Memory:
        memory: Memory = self._old(index) or Memory.new(*data)
        self._write(index, memory)
        return memory

    def _write(self, index: int, memory: Memory) -> None:
        if index not in self.matching.twins:
            memory.write(self._content(index))
        elif memory.digest != self._digests[index] and not self._skips(index, VALUE):
            self.undo.callback(memory.write, memory.copy())
            memory.write(self._content(index))

    def _make_buffer(self, index: int, data: tuple[int, str | None], parts: graph.Parts) -> object:
        old = self._old(index)
        if old is not None and memoryview(old).nbytes != data[0]:
            if not self._skips(index, VALUE):
                self.undo.callback(old.__setitem__, slice(None), old[:])
                old[:] = type(old)(*filter(None, data[1:]), bytes(self._content(index)))
            return old
        if old is not None:
            self._write(index, self._live.blocks[self.matching.twins[index]])  # type: ignore[arg-type]
            return old
        cls, content = self._class(parts, bytearray), bytes(self._content(index))
        if issubclass(cls, (bytearray, array.array)):
            return cls(*filter(None, data[1:]), content)
        return cls.from_buffer_copy(content)

    def _memory(self, parts: graph.Parts) -> Memory:
        owner = self.get(parts[MEMORY])
        return owner if type(owner) is Memory else Memory.of_tensor(owner)

    def _make_array(
        self, index: int, data: tuple[str, int, tuple[int, ...], tuple[int, ...]], parts: graph.Parts
    ) -> object:
        old, memory, numpy = self._old(index), self._memory(parts), importlib.import_module("numpy")
        if old is not None and (old.dtype.str, old.ctypes.data - memory.address, old.shape, old.strides) == data:
            return old
        if numpy.dtype(data[0]).hasobject:
            raise ValueError("it holds an array of pointers")
        return numpy.ndarray.__new__(
            self._class(parts, numpy.ndarray), data[2], data[0], memory.array(), data[1], data[3]
        )

    def _make_tensor(self, index: int, data: tuple[Any, tuple[bool, bool, bool]], parts: graph.Parts) -> object:
        old, memory, (where, (is_leaf, _, is_conj)) = self._old(index), self._memory(parts), data
        if old is not None and (Memory.of_tensor(old).key, _compat.place(old)) == (memory.key, where):
            return old
        new = _compat.view(memory, where, is_conj)
        if old is None or not (is_leaf and old.is_leaf):
            return _compat.as_class(self._class(parts, object), new)
        if not self._skips(index, VALUE):
            self._assign(old, "grad", None)
            self._assign(old, "data", new)
        return old

    def _make_wrapper(self, index: int, data: tuple[Any, Any, Any], parts: graph.Parts) -> object:
        inner = {
            key.removeprefix(_compat.INNER): self.get(parts[key]) for key in parts if key.startswith(_compat.INNER)
        }
        if (old := self._old(index)) is None:
            return self._class(parts, object).__tensor_unflatten__(inner, self.whole(parts[_compat.CONTEXT]), *data[:2])
        for name, tensor in inner.items():
            self._assign(old, name, tensor)
        return old

    # ---- Filling.

    def _assign(self, owner: object, name: str, value: object) -> None:
        before = getattr(owner, name, ABSENT)
        if before is not value:
            self.undo.callback(put.attribute, owner, name, before)
            put.attribute(owner, name, value)

    def _fill(self, index: int) -> None:
        if index not in self._unfilled:
            return
        del self._unfilled[index]
        (kind, data, parts), thing = self._nodes[index], self.made[index]
        try:
            if kind not in ("memory", "buffer", "handle"):
                fill = getattr(self, f"_fill_{kind}", self._fill_object)
                fill(index, thing, data, self._wanted(index) if kind in KEYED else parts)
        except _Waiting:
            self._unfilled[index] = None
            raise

    def _wanted(self, index: int) -> graph.Parts:
        """The parts to set. A flag must not come back without the handle beside it, nor a count without its data."""
        parts, lost = self._nodes[index][2], self.matching.lost
        left = [Left(index, key, lost[child]) for key, child in graph.children(parts) if child in lost]
        left = [each for each in left if not self._skips(index, each.key)]
        lacks_data = any(each.cause in self._digests for each in left)
        if not self._relocation and (lacks_data or any(self.matching.kind_of([e.cause]) == "handle" for e in left)):
            beside = (key for key, part in parts.items() if type(part) is bool or (lacks_data and type(part) is int))
            left += [Left(index, key, index) for key in beside]
        self.left += left
        keys = {each.key for each in left}
        return {key: SAME if key in keys or self._skips(index, key) else part for key, part in parts.items()}

    def _values(self, parts: graph.Parts, present: Callable[[Key], object]) -> Iterator[tuple[Key, object]]:
        """The keys to set, with ABSENT for those to remove."""
        for key, part in parts.items():
            if type(part) is list and part in (SAME, GONE):
                yield from [(key, ABSENT)] if part else []
                continue
            value, now = self.get(part), present(key)
            is_empty = graph.is_empty(part) and type(now) is type(value)
            is_equal = type(part) is not list and type(now) in ATOMS and graph.exact(now) == graph.exact(value)
            if not (self.keeps(value, now) or is_equal or unwrapped(now) is value or (is_empty and not now)):
                yield key, value

    def _set_own(self, thing: object, parts: graph.Parts) -> None:
        """Its class, its dictionary and its slots."""
        now, slots = describe.own_parts(thing), layout(type(thing))[1]
        own = {key: part for key, part in parts.items() if key in slots or key in (CLASS, DICT)}
        own |= dict.fromkeys(slots.keys() & now.keys() - parts.keys(), GONE)
        for key, value in list(self._values(own, lambda key: now.get(key, ABSENT))):
            write = functools.partial(put.own_part, thing, key)
            self.undo.callback(write, now.get(key, ABSENT))
            write(value)

    def _fill_object(self, _index: int, thing: object, _data: object, parts: graph.Parts) -> None:
        self._set_own(thing, parts)
        for _, child in graph.children(parts):
            self.get([child])

    def _fill_kept(self, _index: int, thing: object, _data: None, parts: graph.Parts) -> None:
        self._set_own(thing, parts)
        if graph.target(parts.get(_compat.HOOKS)) is not None:
            _compat.set_hooks(thing, self.get(parts[_compat.HOOKS]))

    def _fill_context(self, _index: int, thing: contextvars.ContextVar[object], _name: str, parts: graph.Parts) -> None:
        for _, value in self._values(parts, lambda _: thing.get(ABSENT)):
            if value is not ABSENT:
                self.undo.callback(thing.reset, thing.set(value))

    def _fill_memo(self, _index: int, thing: object, _most: int | None, parts: graph.Parts) -> None:
        items = [(self.get if key % 2 else self.whole)(part) for key, part in parts.items() if type(key) is int]
        self.undo.callback(memos.write, thing, memos.read(thing))
        memos.write(thing, items)

    def _fill_roots(self, _index: int, thing: dict[Key, object], _data: None, parts: graph.Parts) -> None:
        thing.update(self._values(parts, lambda _: ABSENT))

    def _fill_position(self, _index: int, thing: Any, offset: int, _parts: graph.Parts) -> None:
        self.undo.callback(thing.seek, thing.tell())
        thing.seek(offset)

    def _fill_rng(self, _index: int, thing: object, state: tuple[str, bytes], parts: graph.Parts) -> None:
        self._set_own(thing, parts)
        if vars(thing) if CLASS in parts else True:
            self.undo.callback(kinds.write, thing, kinds.read(thing))
        kinds.write(thing, state)

    def _fill_cell(self, _index: int, thing: types.CellType, _data: None, parts: graph.Parts) -> None:
        now: object = ABSENT
        with contextlib.suppress(ValueError):
            now = thing.cell_contents
        for _, value in self._values(parts or {VALUE: GONE}, lambda _: now):
            self.undo.callback(put.attribute, thing, "cell_contents", now)
            put.attribute(thing, "cell_contents", value)

    def _fill_function(self, _index: int, thing: types.FunctionType, _data: object, parts: graph.Parts) -> None:
        for key, part in parts.items():
            if key.startswith(CLOSURE) and graph.target(part) is not None:
                self.get(part)
        own = {key: part for key, part in parts.items() if key in FUNCTION_PARTS}
        for key, value in self._values(own, lambda key: getattr(thing, FUNCTION_PARTS[key])):
            self._assign(thing, FUNCTION_PARTS[key], None if value is ABSENT else value)

    def _fill_class(self, _index: int, thing: type, _data: object, parts: graph.Parts) -> None:
        own = {key: part for key, part in parts.items() if not graph.is_meta(key)}
        for key, value in list(self._values(own, lambda key: vars(thing).get(key, ABSENT))):
            self.undo.callback(put.attribute, thing, key, vars(thing).get(key, ABSENT))
            put.attribute(thing, key, value)

    def _fill_partial(self, index: int, thing: object, _data: None, parts: graph.Parts) -> None:
        state = (
            *(self.whole(parts[f"{META}.{name}"], 0) for name in ("func", "args", "keywords")),
            self.get(parts[DICT]),
        )
        self.undo.callback(functools.partial.__setstate__, thing, (thing.func, thing.args, thing.keywords, vars(thing)))  # type: ignore[attr-defined]
        functools.partial.__setstate__(thing, state)  # type: ignore[attr-defined]

    def _fill_generator(
        self, _index: int, thing: Any, data: tuple[str, tuple[object, ...], int], parts: graph.Parts
    ) -> None:
        keys = describe.slot_keys(thing.gi_code, data[2])
        slots = [self.get(parts[key]) if key in parts else frames.NULL for key in keys]
        frames.fill_generator(thing, frames.Frozen(thing.gi_code, data[1], slots))

    def _fill_tensor(self, index: int, thing: Any, data: tuple[Any, ...], parts: graph.Parts) -> None:
        if data[-1][0] and thing.is_leaf:
            self._assign(thing, "requires_grad", data[-1][1])
            self._assign(thing, "grad", self.get(parts.get(_compat.GRADIENT)))
            _compat.set_hooks(thing, self.get(parts.get(_compat.HOOKS)))
        if self._nodes[index][0] == "tensor":
            self._set_own(thing, parts)

    _fill_wrapper = _fill_tensor

    def _is_as_saved(self, index: int) -> bool:
        block = self._live.blocks.get(self.matching.twins.get(index, -1))
        return (block is not None and block.digest == self._digests.get(index)) or (
            index in self.matching.twins and self._skips(index, VALUE)
        )

    def _refill(self, thing: object, items: list[object]) -> None:
        base: Any = layout(type(thing))[0]
        self.undo.callback(
            put.items, thing, list(base.items(thing) if base in describe.DICTS else base.__iter__(thing))
        )
        put.items(thing, items)

    def _fill_list(self, index: int, thing: Any, data: tuple[str, None], parts: graph.Parts) -> None:
        get = self.whole if data[0] == "set" else self.get
        if not self._is_as_saved(index):
            items = self._listed(index) if index in self._digests else [get(parts[k]) for k in parts if type(k) is int]
            if data[0] == "set":
                self.undo.callback(sets.fill, thing, list(sets.listed(thing)))
                sets.fill(thing, items)
            else:
                self._refill(thing, items)
        if CLASS in parts:
            self._set_own(thing, parts)

    _fill_set = _fill_list

    def _fill_dict(self, index: int, thing: object, _data: object, parts: graph.Parts) -> None:
        if index in self._digests:
            if not self._is_as_saved(index):
                self._refill(thing, self._listed(index))
        else:
            self._fill_items(index, thing, parts)
        if CLASS in parts:
            self._set_own(thing, parts)

    _fill_globals = _fill_dict

    def _fill_items(self, index: int, thing: object, parts: graph.Parts) -> None:
        base, wanted = layout(type(thing))[0], {}
        for key, part in parts.items():
            if not graph.is_meta(key):
                wanted[key] = part
            elif key.startswith(KEY) and graph.target(part) is not None:
                wanted[self.whole(part)] = parts[key.replace(KEY, ITEM, 1)]
            elif key.startswith(KEY) and part != SAME:
                wanted[self.get(part)] = parts[key.replace(KEY, ITEM, 1)]
        now = dict(base.items(thing))  # type: ignore[attr-defined]
        changes = dict(self._values(wanted, lambda key: now.get(key, ABSENT)))
        changes |= dict.fromkeys((key for key in self._removable(index, now) if key not in wanted), ABSENT)
        result = {key: value for key, value in (now | changes).items() if value is not ABSENT}
        order = [key for key in wanted if key in result]
        if self._nodes[index][0] != "globals" and order != [key for key in result if key in wanted]:
            self._refill(thing, list((dict.fromkeys(order) | result).items()))
            return
        for key, value in changes.items():
            self.undo.callback(put.item, thing, key, now.get(key, ABSENT))
            put.item(thing, key, value)

    def _removable(self, index: int, now: dict[object, object]) -> list[object]:
        """The live keys that the walk has seen, except, in a part of a graph, those that this set-up has made."""
        twin, census = self.matching.twins.get(index), self._live.census
        if twin is None:
            return []
        seen = self._live.nodes[twin][2]
        if twin in self._live.blocks or any(str(key).startswith(KEY) for key in seen):
            return list(now)
        spared = census.nodes[twin][2] if census and twin < census.size and not self._relocation else {}
        return [key for key in now if key in seen and key not in spared]
