"""Follows references by type, and turns what it meets into nodes.

It reads dictionaries and slots, and calls only the `__reduce_ex__` of what has neither. What that returns may be new
each time, so it is followed last, and nothing that is found only there is known by its identity.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base import plain
from . import _compat, borders, graph
from .blocks import ATOMS, Block, Memory
from .describe import Address, Describer
from .graph import ITEM, KEY, LOWEST_ADDRESS, ROOT, Key, Node, Origin, Parts

if TYPE_CHECKING:
    from .census import Census

_SHORT = frozenset(ATOMS - {str, bytes})
_LONGEST_ATOM, _LONGEST_INLINE_TUPLE = 1 << 16, 16
_EMPTY = {cls: [name] for name, cls in graph.EMPTY.items()}

# For `Scope.closed`: what only shows progress, and the frameworks whose own objects an integration brings back.
REPORTERS = frozenset({"tqdm", "rich", "matplotlib", "wandb", "mlflow", "tensorboard", "tensorboardX", "logging"})
DRIVERS = frozenset({"lightning", "pytorch_lightning", "lightning_fabric", "transformers", "accelerate"})


class Scope(NamedTuple):
    """Where a walk goes: from `roots` to the globals that their code names; with `far` to those and all modules."""

    roots: Mapping[str, object]
    far: Mapping[str, object] | None = None
    avoid: Collection[object] = ()  # another part of the checkpoint has their state
    kept: Collection[object] = ()  # tensors whose contents the checkpoint has
    hidden: Mapping[int, Collection[str]] = {}  # keys to pass over, by the id of their dictionary
    packages: Collection[str] = ()  # the user's own, although they are installed
    closed: Collection[str] = ()  # packages whose objects, other than layers and roots, are not entered
    special: Mapping[type, Callable[[Any], Node | None]] = {}  # the caller describes these
    in_worker: bool = False  # where shared memory is the training process's to keep


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """A walk makes enough objects to start a full collection, which takes several times as long as the walk."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _holders_of_one() -> int:
    """The reference count that `Walk._link` sees of a container which only its owner holds."""
    owner: Parts = {0: []}
    for _key, value in dict(owner).items():
        return sys.getrefcount(value)
    raise AssertionError


_ALONE = _holders_of_one()


class Walk:
    """An object that `census` knows has its index from there. It keeps all that it has met alive.

    `near` are the nodes that the roots lead to, and `solid` those that can be known by their identity.
    With `shallow`, data is passed over. With `every_object`, each empty container is a node too.
    """

    def __init__(
        self, scope: Scope, census: Census | None = None, shallow: bool = False, every_object: bool = False
    ) -> None:
        self.scope, self.census = scope, census
        self.nodes: dict[int, Node] = {}
        self.objects: dict[int, Any] = {}
        self.origins: dict[int, Origin] = {}
        self.blocks: dict[int, Block] = {}
        self.near: set[int] = set()
        self.near_globals: set[Origin] = set()
        self.borders = borders.Borders(scope.packages)
        self.describer = Describer(self, shallow)
        self._indexes: dict[object, int] = {}
        self._simple: set[type] = set()  # classes of which each object is a node
        self._shallow = shallow
        self._numbers: list[tuple[int, Parts, Key]] = []  # that may be ids, each with its node and that node's parts
        self._next = census.size if census else ROOT + 1
        self._queue: collections.deque[int] = collections.deque()
        self._reduced: list[int] = []
        self._alone = 0 if every_object else _ALONE
        self._functions: list[types.FunctionType] = []
        with _compat.plain_tensors(), no_collection():
            self._run()
        self.describer.close()

    def _run(self) -> None:
        scope, users = self.scope, self.borders.users
        modules = {id(space): self._add(space, ROOT, f"::{name}") for name, space in users.items()}
        self._queue.clear()
        roots = self._link(ROOT, dict(scope.roots))
        self._drain()
        while self._functions:
            for space, name in list(self._named_by(self._functions.pop())):
                self.near_globals.add((modules[id(space)], name))
                self._link(modules[id(space)], {name: space[name]})
            self._drain()
        self.near = set(self.nodes) | set(self._reduced)
        roots |= self._link(ROOT, dict(scope.far or {}))
        for name, space in users.items():
            index, hidden = modules[id(space)], scope.hidden.get(id(space), ())
            keys = (key for key in list(space) if key[:2] != "__" and key not in hidden)
            parts = {key: space[key] for key in keys if scope.far is not None or (index, key) in self.near_globals}
            self.nodes[index], roots[f"::{name}"] = ("globals", name, self._link(index, parts)), [index]
        self.nodes[ROOT] = "roots", None, roots
        self._drain()
        self.solid = set(self.nodes) | set(self._reduced)
        for index in self._reduced:  # it grows
            kind, data, parts = self.describer.reduce(self.objects[index])
            self.nodes[index] = kind, data, self._link(index, parts)
            self._drain()
        if not self._shallow:
            self._link_addresses()
        self.near |= {i for i in self.objects if i not in self.solid and self._nearest_solid(i) in self.near}

    def _link_addresses(self) -> None:
        """An `id` of an object that the walk has met stands for that object, which has another in the next process."""

        numbers: dict[int, int] = {}

        def address(index: int, key: Key, number: int) -> graph.Part:
            node = self._add(Address(self.objects[self._indexes[number]]), index, key)
            numbers[node] = number
            return [node]

        for index, parts, key in list(self._numbers):
            if parts[key] in self._indexes:
                parts[key] = address(index, key, parts[key])
        for index in map(self._indexes.__getitem__, self.describer.with_addresses):
            parts = self.nodes[index][2]
            items = list(parts.items())
            parts.clear()
            for position, (key, part) in enumerate(items):
                if type(key) is not int or key not in self._indexes:
                    parts[key] = part
                    continue
                parts[f"{KEY}{position}"], parts[f"{ITEM}{position}"] = address(index, f"{KEY}{position}", key), part
                if (child := graph.target(part)) is not None and self.origins[child] == (index, key):
                    self.origins[child] = index, f"{ITEM}{position}"
        self._drain()
        self.objects |= numbers

    def _nearest_solid(self, index: int) -> int:
        while index not in self.solid:
            index = self.origins[index][0]
        return index

    def _named_by(self, function: types.FunctionType) -> Iterator[tuple[borders.Namespace, str]]:
        """The user's globals that a function reads or sets, also as attributes of a module."""
        space = function.__globals__
        names = [name for name in borders.globals_named(function.__code__) if name in space and name[:2] != "__"]
        yield from ((space, name) for name in names)
        others = [borders.namespace_of(space[name]) for name in names]
        for other in others:  # it grows, for the modules in a package
            if self.borders.is_users(other):
                used = (name for code in borders.nested(function.__code__) for name in code.co_names)
                for name in dict.fromkeys(each for each in used if each in other and each[:2] != "__"):
                    yield other, name
                    inner = borders.namespace_of(other[name])
                    others += [inner] if inner and not any(inner is each for each in others) else []

    def _add(self, thing: object, parent: int, key: Key) -> int:
        identity = thing.key if type(thing) is Memory else id(thing)
        index = self._indexes.get(identity)
        if index is None:
            index = self.census.index_of(identity, thing) if self.census else None
            if index is None:
                index, self._next = self._next, self._next + 1
            self._indexes[identity], self.objects[index], self.origins[index] = index, thing, (parent, key)
            self._queue.append(index)
        return index

    def _link(self, index: int, parts: Parts) -> Parts:
        """Put references in the place of objects."""
        ours, alone, count, known, simple = [], self._alone, sys.getrefcount, self._indexes, self._simple
        for key, value in parts.items():
            cls = type(value)
            if cls in _SHORT:
                if cls is int and value >= LOWEST_ADDRESS:
                    self._numbers.append((index, parts, key))
                continue
            if cls in _EMPTY and not value and count(value) <= alone:
                parts[key] = _EMPTY[cls]
            elif cls in simple:
                parts[key] = [known.get(id(value)) or self._add(value, index, key)]
            elif cls is str or cls is bytes:
                parts[key] = value if len(value) < _LONGEST_ATOM else [self._add(value, index, key)]
            elif cls is tuple and len(value) <= _LONGEST_INLINE_TUPLE and _SHORT.issuperset(map(type, value)):
                continue
            elif _is_scalar(cls):
                parts[key] = [value.dtype.str, value.tobytes()]
            elif self._shallow and _compat.is_tensor_class(cls):
                parts[key] = None
            elif (value := unwrapped(value)) is None:
                ours.append(key)
            else:
                parts[key] = [self._add(value, index, key)]
                simple.update(() if cls in (tuple, types.FunctionType, Memory) else (cls,))
        if ours:
            keeps_length = any(type(each) is int for each in ours)
            for key in ours:
                if keeps_length:
                    parts[key] = [self._add(parts[key], index, key)]
                else:
                    del parts[key]
        return parts

    def _drain(self) -> None:
        queue, describe = self._queue, self.describer.describe
        while queue:
            index = queue.popleft()
            thing = self.objects[index]
            node = describe(index, thing)
            if node is None:
                self._reduced.append(index)
                continue
            self.nodes[index] = node[0], node[1], self._link(index, node[2])
            if node[0] == "function" and self.borders.is_users(thing.__globals__):
                self._functions.append(thing)

    def index_of(self, thing: object) -> int | None:
        return self._indexes.get(id(thing))

    def path(self, index: int, *keys: Key) -> str:
        return graph.spell([*graph.keys_to(self.origins, index), *keys])


@plain.per_class
def _is_scalar(cls: type) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and issubclass(cls, (numpy.number, numpy.bool_)))


def unwrapped(value: object) -> object:
    """What one of our patches covers. None for a function of ours that covers nothing."""
    while type(value) is types.FunctionType and borders.is_ours(value):
        value = getattr(value, "__wrapped__", None)
    return value
