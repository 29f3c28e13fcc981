"""The form that a walk gives to objects. It is plain data, and docs/format.md describes it.

A node is a kind, some data and parts. The key of a part is an item's own key or index, or else begins with META. A part
is an atom, a tuple of atoms, or a list: `[3]` refers to node 3, `["dict"]` is an empty container that nothing else
holds, and `["<f4", b"..."]` is a NumPy scalar.
"""

from __future__ import annotations

import collections
import marshal
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Optional

from .._base import plain

Key = Any  # an atom, or a tuple of atoms
Part = Any
Parts = dict[Key, Part]
Node = tuple[str, Any, Parts]
Nodes = Mapping[int, Node]
Origin = tuple[int, Key]  # the node and the key by which a walk first came to another node
Origins = Mapping[int, Origin]

ROOT = 0
LOWEST_ADDRESS = 1 << 32
META = "\0\1\2"
CLASS, DICT, MEMORY, VALUE = META + "class", META + "dict", META + "memory", META + "value"
CONTENT = META + "<content>"  # only in the path of what has not come back
SLOT, CLOSURE = META + ".", META + "<closure>."  # each is followed by a name
KEY, ITEM = META + "key ", META + "item "  # and these by a position, in a dict whose key there is an object

SAME: Part = []  # in a node that training has changed: this part is as the set-up made it
GONE: Part = [None]  # and this one has been removed

# These cannot be filled in place. If one changes, all that hold it get a new one.
VALUES = frozenset({"tuple", "made", "call", "generator", "text", "name"})
# The parts of these can be set one by one.
KEYED = frozenset({"dict", "globals", "object", "kept", "class", "cell", "context", "function", "frame", "roots"})

EMPTY: dict[str, Callable[[], object]] = {each.__name__: each for each in (dict, list, set, collections.OrderedDict)}
_TABLES = ("_modules", "_parameters", "_buffers")  # a layer's own entries go by the names that state_dict gives them
_HEAP_TYPE = 1 << 9


def target(part: Part) -> Optional[int]:  # noqa: UP045
    return part[0] if type(part) is list and part and type(part[0]) is int else None


def is_empty(part: Part) -> bool:
    return type(part) is list and len(part) == 1 and type(part[0]) is str


def children(parts: Parts) -> Iterator[tuple[Key, int]]:
    return ((key, part[0]) for key, part in parts.items() if type(part) is list and part and type(part[0]) is int)


def is_meta(key: Key) -> bool:
    return type(key) is str and key.startswith(META)


def may_be_address(value: object) -> bool:
    """Whether it could be the `id` of an object."""
    return type(value) is int and value >= LOWEST_ADDRESS and not value % 8


def exact(value: object) -> bytes:
    """For comparing. Unlike ==, it tells 1 from 1.0 and 0.0 from -0.0, and finds a NaN equal to itself."""
    return marshal.dumps(value, 2)  # type: ignore[arg-type]


def reachable(nodes: Nodes, starts: Iterable[int], follows: Callable[[int, Key, int], bool]) -> dict[int, None]:
    """In the order of a breadth-first search. `follows` gets a node, a key and the child there."""
    found = dict.fromkeys(starts)
    queue = list(found)
    for index in queue:
        for key, child in children(nodes[index][2]) if index in nodes else ():
            if child not in found and follows(index, key, child):
                found[child] = None
                queue.append(child)
    return found


# ---- Paths.


def keys_to(origins: Origins, index: int) -> list[Key]:
    keys = []
    while index != ROOT:
        index, key = origins[index]
        keys.append(key)
    return keys[::-1]


def step(checksum: int, key: Key) -> int:
    """The checksum of a path, from that of its parent."""
    return zlib.crc32(exact(key), checksum)


def spell(keys: list[Key], as_stored: bool = False) -> str:
    """A path as a person would write it, or as the names of generators have it."""
    item, closure = (str, "") if as_stored else (repr, ".<closure>")
    words, by_name = [str(keys[0]).removeprefix("::")] if keys else [], bool(keys) and str(keys[0]).startswith("::")
    for key, following in zip(keys[1:], [*keys[2:], None]):
        is_table = by_name and key in _TABLES and following is not None
        if is_meta(key):
            named = key.removeprefix(META).replace("<closure>", closure).removeprefix(".")
            words += [] if key in (DICT, MEMORY, VALUE) else [".__class__" if key == CLASS else f".{named}"]
        elif not is_table:
            words.append(f".{key}" if by_name else f"[{item(key)}]")
        by_name = key in (DICT, CLASS) or is_table or (len(words) == 1 and key == VALUE)
    return "".join(words).replace("..", ".").removeprefix("" if as_stored else "__main__.")


# ---- Classes.


def _is_builtin(cls: type) -> bool:
    own = (
        each for each in vars(cls).values() if type(each) in (types.WrapperDescriptorType, types.MethodDescriptorType)
    )
    has_new = getattr(vars(cls).get("__new__"), "__self__", None) is cls
    return not cls.__flags__ & _HEAP_TYPE or has_new or any(each.__objclass__ is cls for each in own)


@plain.per_class
def layout(cls: type) -> tuple[type, dict[str, Any]]:
    """The class in C under this one, and the slots that classes in Python add to it, by their keys."""
    slots: dict[str, Any] = {}
    while not _is_builtin(cls):
        slots |= {SLOT + name: each for name, each in vars(cls).items() if type(each) is types.MemberDescriptorType}
        cls = cls.__base__ or object
    if cls is collections.defaultdict:
        slots[SLOT + "default_factory"] = vars(cls)["default_factory"]
    return cls, slots
