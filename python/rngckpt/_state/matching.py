"""Finds this process's object for each saved node, and the nodes for which it can neither find nor make one."""

from __future__ import annotations

import array
import contextlib
import functools
import gc
import inspect
import types
from collections.abc import Callable, Mapping

from . import borders, graph, process, stored
from .blocks import Block, Memory
from .graph import GONE, ROOT, SAME, VALUES, Node, exact
from .stored import Graph
from .walk import Walk

# What a checkpoint from elsewhere may call, besides what this process's own objects are pickled by.
_HARMLESS = {"builtins": "iter reversed enumerate zip range slice complex bytearray set frozenset list dict int float"}
_HARMLESS |= {"numpy": "dtype ndarray", "torch": "device Size", "re": "_compile"}
_HARMLESS_MODULES = (
    *("itertools.", "datetime.", "decimal.", "fractions.", "pathlib.", "uuid.", "torch.nn.", "torch.optim."),
    *("pandas._libs.internals.", "pandas.core.indexes.", "pandas.core.internals."),
    *("numpy._core.multiarray._reconstruct", "numpy.core.multiarray._reconstruct"),
)


class Matching:
    """`live` is a walk with every object. `has` tells whether the save holds the block with a digest.

    A graph that is not `trusted` can refer only to code which the program holds already.
    """

    def __init__(
        self, saved: Graph, live: Walk, has: Callable[[str], bool], trusted: bool, code: Mapping[str, types.CodeType]
    ) -> None:
        self.saved, self.nodes, self.live, self.trusted = saved, saved["nodes"], live, trusted
        self.twins: dict[int, int] = {}  # the live node of each saved one that has one
        self.as_is: set[int] = set()  # those of them that need no change
        self.sources: dict[str, Block] = {}  # live blocks, for those that the save lacks
        self._found: dict[int, int | None] = {ROOT: ROOT}
        self._taken: set[int] = set()  # the live nodes that are some saved node's twin
        self._has, self._code = has, dict(code) | live.describer.code
        self._match()
        causes = [i for i in saved["origins"] if i in self._referred and not (i in self.as_is or self._can_make(i))]
        self.lost = stored.spread(self.nodes, causes, self.twins)
        self.lost = {index: cause for index, cause in self.lost.items() if index not in self.as_is}

    @functools.cached_property
    def _referred(self) -> set[int]:
        return set(self.nodes) | {child for node in self.nodes.values() for _, child in graph.children(node[2])}

    def kind_of(self, part: graph.Part) -> str:
        """Of a node that is saved, or else of its twin."""
        index = part[0]
        return (
            self.nodes[index][0]
            if index in self.nodes
            else self.live.nodes[self.twins[index]][0]
            if index in self.twins
            else ""
        )

    def follow(self, index: int) -> int | None:
        """The live node at a saved one's path."""
        path = []
        while index not in self._found:
            path.append(index)
            index = self.saved["origins"][index][0]
        for each in reversed(path):
            parent, key = self.saved["origins"][each]
            holder = self._found[parent]
            self._found[each] = None if holder is None else self._child(holder, key, each < self.saved["known"])
        return self._found[path[0] if path else index]

    def _child(self, holder: int, key: graph.Key, of_set_up: bool) -> int | None:
        """An object of the set-up may have been moved since, by a hook that was run again."""
        census = self.live.census
        then = (
            graph.target(census.nodes[holder][2].get(key)) if of_set_up and census and holder in census.solid else None
        )
        is_there = census and then in census.solid and then in self.live.nodes
        return then if is_there else graph.target(self.live.nodes[holder][2].get(key))

    def _fits(self, index: int, twin: int) -> bool:
        (kind, data, _), (live_kind, live_data, _) = self.nodes[index], self.live.nodes[twin]
        if kind in ("tensor", "kept"):
            return live_kind in ("tensor", "kept")
        if kind == "handle":
            return not data[1] or live_kind != "handle" or data[:2] == live_data[:2]
        if kind == "memory" and live_kind == kind:
            memory = self.live.objects[twin]
            return bool(data == live_data and (memory.writable or memory.digest == self.saved["digests"][index]))
        if kind == "buffer" and live_kind == kind and isinstance(self.live.objects[twin], (bytearray, array.array)):
            return bool(data[1] == live_data[1])
        is_exact = kind in ("dict", "list", "set", "function", "class", "buffer", "wrapper")
        return kind == live_kind and (
            data[:2] == live_data[:2] if is_exact else kind != "rng" or data[0] == live_data[0]
        )

    def _match(self) -> None:
        taken = self._taken
        for index in sorted(each for each in self._referred if each < self.saved["known"]):
            twin, node = self.follow(index), self.nodes.get(index)
            if twin is None or (node and (node[0] in VALUES or not self._fits(index, twin))):
                continue
            if not node or node[0] == "handle":
                self.twins[index] = twin
                self.as_is.add(index)
            elif twin not in taken:
                self.twins[index] = twin
                taken.add(twin)
        for index in (each for each in self.nodes if self._is_a_root_made_again(each)):
            if (twin := self.follow(index)) not in taken and twin is not None and self._fits(index, twin):
                self.twins[index] = twin
                taken.add(twin)
        for index, (kind, _, _) in self.nodes.items():
            is_open = index not in self.twins and (kind in VALUES or kind == "handle" or self._is_new_here(index))
            pairs: dict[int, int] = {}
            if is_open and kind != "name" and self._is_same(index, self.follow(index), pairs):
                self.twins |= pairs
                self.as_is |= pairs.keys()
                taken.update(twin for each, twin in pairs.items() if self.nodes[each][0] not in (*VALUES, "handle"))

    def _is_a_root_made_again(self, index: int) -> bool:
        """Such as a scheduler that a hook makes. The framework holds it, where the walk cannot put another."""
        keys = graph.keys_to(self.saved["origins"], index)
        return (
            index not in self.twins
            and keys[1:] in ([], [graph.DICT])
            and bool(keys)
            and keys[0] in self.live.scope.roots
            and self._is_new_here(index)
        )

    def _is_new_here(self, index: int) -> bool:
        """A loader that is replayed makes the same objects again, and goes on using those."""
        census, twin = self.live.census, self.follow(index)
        return bool(census and twin is not None and twin >= census.size)

    def _is_same(self, start: int, twin: int | None, pairs: dict[int, int]) -> bool:
        """Whether a live node equals a saved one in all that has no twin yet."""
        todo = [(start, twin)]
        while todo:
            index, twin = todo.pop()
            if index in pairs or index in self.twins or twin is None or index not in self.nodes:
                if twin is None or pairs.get(index, self.twins.get(index)) != twin:
                    return False
                continue
            (kind, data, parts), (live_kind, live_data, live_parts) = self.nodes[index], self.live.nodes[twin]
            block = self.live.blocks.get(twin)
            if (kind, list(parts)) != (live_kind, list(live_parts)) or exact(data) != exact(live_data):
                return False
            if (
                kind == "generator"
                or twin in self._taken
                or self.saved["digests"].get(index) != (block and block.digest)
            ):
                return False
            pairs[index] = twin
            for key, part in parts.items():
                child, live_child = graph.target(part), graph.target(live_parts[key])
                if child is not None:
                    todo.append((child, live_child))
                elif not (exact(part) == exact(live_parts[key]) or self.is_empty(part, live_child)):
                    return False
        return True

    def is_empty(self, part: graph.Part, twin: int | None) -> bool:
        """Whether a live node is the empty container that a part stands for."""
        is_marker = graph.is_empty(part) and twin is not None
        return is_marker and type(self.live.objects[twin]) is graph.EMPTY[part[0]] and not self.live.objects[twin]  # type: ignore[index]

    # ---- What can be made.

    def _has_block(self, index: int, node: Node) -> bool:
        digest, twin = self.saved["digests"][index], self.twins.get(index)
        if twin in self.live.blocks and self.live.blocks[twin].digest == digest:
            return True
        if not self._has(digest) and digest not in self.sources:
            is_memory = node[0] in ("memory", "buffer")
            blocks = (each for each in self.live.blocks.values() if isinstance(each, Memory) == is_memory)
            found = (each for each in blocks if (not is_memory or each.size == node[1][0]) and each.digest == digest)
            if source := next(found, None):
                self.sources[digest] = source
        return self._has(digest) or digest in self.sources

    def _can_make(self, index: int) -> bool:
        if index not in self.nodes:
            return False
        kind, data, parts = node = self.nodes[index]
        if index in self.saved["digests"] and not self._has_block(index, node):
            return False
        if index in self.twins or kind == "roots":
            return True
        if kind == "handle":
            return self.fresh_class(index) is not None
        if kind == "name":
            return self._may_name(data)
        if kind in ("function", "generator", "frame") and not self.code(data[0]):
            return False
        needs_trust = (kind == "made" and data == "getattr") or kind in ("class", "globals")
        gaps = (SAME,) if kind == "dict" else () if kind == "globals" else (SAME, GONE)
        is_partial = any(type(part) is list and part in gaps for part in parts.values())
        return not (is_partial or kind in ("kept", "position") or (needs_trust and not self.trusted))

    def fresh_class(self, index: int) -> type | None:
        return process.fresh_class(*self.nodes[index][1][:2])

    @functools.cached_property
    def _held(self) -> set[int]:
        return {id(self.live.objects[i]) for i, node in self.live.nodes.items() if node[0] == "name"}

    def _may_name(self, name: borders.Name) -> bool:
        try:
            thing = borders.find(name, imports=self.trusted)
        except LookupError:
            return False
        if self.trusted or id(thing) in self._held or not (callable(thing) or isinstance(thing, types.ModuleType)):
            return True
        is_own = (getattr(thing, "__module__", None), getattr(thing, "__qualname__", None)) == name
        if name[1] in _HARMLESS.get(name[0], "").split() or (is_own and ".".join(name).startswith(_HARMLESS_MODULES)):
            return True
        if isinstance(thing, type):  # an object of it is made without running its code
            return not hasattr(thing, "__del__") and self._uses(name) <= {(None, graph.CLASS)}
        classes = (each for each in map(self.live.objects.get, self.live.nodes) if isinstance(each, type))
        is_method = any(vars(base).get(name[1].rpartition(".")[2]) is thing for cls in classes for base in cls.__mro__)
        return is_method and self._uses(name) <= {("method", 0)}

    def _uses(self, name: borders.Name) -> set[tuple[object, graph.Key]]:
        """The keys under which nodes have it, each with the maker of a node that has one."""
        edges = ((node, key, child) for node in self.nodes.values() for key, child in graph.children(node[2]))
        found = ((node, key) for node, key, child in edges if self.nodes.get(child, ("", ""))[:2] == ("name", name))
        return {(node[1] if node[0] == "made" and key != graph.CLASS else None, key) for node, key in found}

    def code(self, key: str) -> types.CodeType | None:
        if key not in self._code:
            self._search_code()
        return self._code.get(key)

    @functools.cached_property
    def _search_code(self) -> Callable[[], None]:
        """Once, through the code that is defined in what the walk has met, and for a trusted graph in any function."""
        roots = list(self._code.values())
        with contextlib.suppress(ValueError):
            roots += [
                each.frame.f_code for each in inspect.stack(0) if self.live.borders.is_users(each.frame.f_globals)
            ]
        wanted = {
            data[0].partition(" ")[0] for kind, data, _ in self.nodes.values() if kind in ("function", "generator")
        }
        functions = (each for each in gc.get_objects() if type(each) is types.FunctionType)
        others = (each.__code__ for each in functions if self.trusted or each.__code__.co_flags & inspect.CO_GENERATOR)
        for code in (inner for each in (*roots, *others) for inner in borders.nested(each)):
            if code.co_name in wanted:
                self._code.setdefault(borders.code_key(code), code)
        return lambda: None
