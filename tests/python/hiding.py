"""Random graphs of objects, with a counter hidden somewhere in each."""

import array
import collections
import contextvars
import ctypes
import dataclasses
import enum
import functools
import io
import itertools
import logging
import pathlib
import random
import sqlite3
import types
import weakref

import numpy as np
import torch

SHELF = {}


class Plain:
    pass


class Slotted:
    __slots__ = ("inner",)


@dataclasses.dataclass(frozen=True)
class Frozen:
    inner: object


Pair = collections.namedtuple("Pair", "label inner")


def _holding(cls):
    def wrap(inner):
        holder = cls()
        holder.inner = inner
        return holder

    return wrap, lambda holder: holder.inner


def _in_a_class(inner):
    return type("Own", (), {"inner": staticmethod(inner) if callable(inner) else inner, "__module__": __name__})()


def _in_a_global(inner):
    key = len(SHELF)
    SHELF[key] = inner
    return lambda: SHELF[key]


def _by_a_weak_reference(inner):
    holder = Frozen(inner)
    return weakref.ref(holder), holder


def _forever(inner):
    while True:
        yield inner


def _started(inner):
    next(generator := _forever(inner))
    return generator


# How to put an object inside another, and how to get it out again.
WRAPPERS = [
    *map(_holding, (Plain, Slotted, types.SimpleNamespace, torch.nn.Identity)),
    (Frozen, lambda holder: holder.inner),
    (_in_a_class, lambda holder: holder.inner),
    (_in_a_global, lambda function: function()),
    (_by_a_weak_reference, lambda pair: pair[0]().inner),
    (_started, next),
    (lambda inner: lambda: inner, lambda function: function()),
    (lambda inner: lambda given=inner: given, lambda function: function()),
    (lambda inner: functools.partial(max, [], default=inner), lambda function: function()),
    (lambda inner: [inner].__getitem__, lambda method: method(0)),
    (lambda inner: [0, inner], lambda items: items[1]),
    (lambda inner: [*range(2000), inner], lambda items: items[-1]),
    (lambda inner: [*({"n": n} for n in range(1500)), {"n": inner}], lambda items: items[-1]["n"]),
    (lambda inner: Pair("a", inner), lambda pair: pair.inner),
    (lambda inner: collections.deque([inner], 3), lambda items: items[0]),
    (lambda inner: {"cache": inner}, lambda items: items["cache"]),
    (lambda inner: {Plain(): inner}, lambda items: next(iter(items.values()))),
    (lambda inner: collections.defaultdict(list, {(1, 2): inner}), lambda items: items[1, 2]),
    (lambda inner: types.MappingProxyType({0: inner}), lambda items: items[0]),
    (lambda inner: {Slotted: inner}.values(), lambda view: next(iter(view))),
]


def _add(items, key):
    items[key] += 1
    return float(items[key])


def _closure():
    level = 0

    def count():
        nonlocal level
        level += 1
        return level

    return count


def _counting():
    yield from range(1000)


def _through_a_view(pair):
    pair[0][3] += 1
    return float(pair[1][1])


def _through_an_alias(pair):
    pair[0].append(0)
    return len(pair[1][-1])


def _next_path(holder):
    holder[0] = holder[0].with_name(str(int(holder[0].name) + 1))
    return int(holder[0].name)


def _grow(holder):
    holder[0] = torch.cat([holder[0], torch.ones(1)])
    return len(holder[0])


def _rows():
    query = "with recursive n(i) as (select 1 union all select i + 1 from n) select i from n"
    return sqlite3.connect(":memory:").execute(query)


def _remembering(most):
    chance = random.Random(1)
    return [functools.lru_cache(most)(lambda *_, **__: chance.random()), 0]


def _recall(memory):
    memory[1] += 1
    return memory[0](memory[1] % 3) + memory[0]("a", size=memory[1] % 2)


def _id_tables():
    owners = [Plain() for _ in range(300)]
    return owners, collections.Counter(map(id, owners[:9])), []


def _by_id(tables):
    owners, counts, seen = tables
    seen.append(id(owners[len(seen) % 300]))
    return sum(_add(counts, id(each)) + (id(each) in seen) for each in owners)


def _from_a_pool(pool):
    pool.discard(first := next(iter(pool)))
    pool.difference_update(list(pool)[-40:])
    return first


class Keeper(logging.Handler):
    count = 0


def _bump(holder):
    holder.count = getattr(holder, "count", 0) + 1
    return holder.count


# How to make a counter, and how to advance and read it.
COUNTERS = {
    "list": (lambda: [0], lambda items: _add(items, 0)),
    "long list": (lambda: [0] * 5000, lambda items: _add(items, 4321)),
    "records": (lambda: [{"n": 0} for _ in range(1500)], lambda items: _add(items[777], "n")),
    "Counter": (collections.Counter, lambda items: _add(items, "t0")),
    "set": (set, lambda items: items.add(len(items)) or len(items)),
    "array": (lambda: np.zeros((900, 900)), lambda items: _add(items, (451, 3))),
    "tensor": (lambda: torch.zeros(9), lambda items: _add(items, 4)),
    "new tensors": (lambda: [torch.zeros(0)], _grow),
    "view": (lambda: (whole := torch.zeros(9), whole.numpy()[2:]), _through_a_view),
    "alias": (lambda: (items := [], [items]), _through_an_alias),
    "closure": (_closure, lambda function: function()),
    "generator": (_counting, next),
    "iterator": (lambda: enumerate(iter([0] * 1000)), lambda items: next(items)[0]),
    "count": (itertools.count, next),
    "cycle": (lambda: itertools.cycle(range(7)), next),
    "islice": (lambda: itertools.islice(itertools.chain(range(3), itertools.count(7)), 1, None, 2), next),
    "path": (lambda: [pathlib.Path("shards/0")], _next_path),
    "bytearray": (lambda: bytearray(4), lambda items: _add(items, 2)),
    "array.array": (lambda: array.array("d", [0]), lambda items: _add(items, 0)),
    "ctypes": (lambda: (ctypes.c_int * 2)(), lambda items: _add(items, 1)),
    "stream": (io.StringIO, lambda text: text.write("x") + text.tell()),
    "Random": (lambda: random.Random(1), lambda generator: generator.random()),
    "growing array": (lambda: array.array("d"), lambda items: items.append(0) or len(items)),
    "cache": (lambda: _remembering(None), _recall),
    "bounded cache": (lambda: _remembering(4), _recall),
    "ids": (_id_tables, _by_id),
    "pool": (lambda: set(range(0, 1200, 3)), _from_a_pool),
    "context": (lambda: contextvars.ContextVar("n", default=0), lambda each: each.set(each.get() + 1) and each.get()),
    "member": (lambda: enum.Enum("Task", "A B", module=__name__).A, _bump),
    "handler": (Keeper, _bump),
    "cursor": (_rows, lambda rows: next(rows)[0]),  # it cannot be opened
}


class Hidden:
    """`root` leads to the counter. The same seed gives the same graph."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.kind = list(COUNTERS)[seed % len(COUNTERS)]
        self.steps = [rng.randrange(len(WRAPPERS)) for _ in range(rng.randint(1, 5))]
        SHELF.clear()
        self.root = COUNTERS[self.kind][0]()
        for step in self.steps:
            self.root = WRAPPERS[step][0](self.root)

    def advance(self):
        thing = self.root
        for step in reversed(self.steps):
            thing = WRAPPERS[step][1](thing)
        return COUNTERS[self.kind][1](thing)
