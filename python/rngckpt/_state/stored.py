"""The nodes that a save keeps, with the paths by which another process finds its own objects for them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import TypedDict

from . import _compat, borders, graph, process
from .census import WHOLE, Census
from .graph import GONE, KEYED, ROOT, SAME, Key, Node, Origin
from .walk import Walk

_LIGHT = {*graph.VALUES, "name", "function"}
_ALWAYS = ("name", "handle")  # they are small, and another process may have them elsewhere


class Graph(TypedDict):
    nodes: dict[int, Node]
    origins: dict[int, Origin]
    known: int  # the nodes below this index are objects of the set-up
    digests: dict[int, str]  # of the nodes' blocks
    clocks: tuple[float, float, float]
    hooks: int


def graph_of(nodes: dict[int, Node], walk: Walk, census: Census, digests: dict[int, str]) -> Graph:
    origins: dict[int, Origin] = {}
    is_whole = nodes is walk.nodes
    for start, node in nodes.items():
        for index in (start,) if is_whole else (start, *(child for _, child in graph.children(node[2]))):
            while index != ROOT and index not in origins:
                origins[index] = (census if index < census.size else walk).origins[index]
                index = origins[index][0]
    clocks = process.Clocks.now()
    numbers = {part for node in nodes.values() for part in node[2].values() if type(part) is float}
    if not any(process.is_incidental(each, clocks) for each in numbers):
        clocks = process.Clocks(-1.0, -1.0, -1.0)  # no number is a reading of these, and equal states have equal bytes
    return Graph(
        nodes=nodes,
        origins=origins,
        known=census.size if nodes else 0,
        digests=digests,
        clocks=(clocks.wall, clocks.monotonic, clocks.age),
        hooks=_compat.hooks_made(),
    )


def _partly(node: Node, keys: set[Key], before: Node) -> Node:
    """Only what has changed, so that the rest may be as another start has made it."""
    kind, data, parts = node
    if kind not in KEYED or any(str(key).startswith(graph.KEY) for key in (*parts, *before[2])):
        return node
    kept = {key: part if key in keys or WHOLE in keys else SAME for key, part in parts.items()}
    return kind, data, kept | dict.fromkeys(keys - parts.keys() - {WHOLE}, GONE)


def _name_of(cls: type) -> borders.Name | None:
    name = str(cls.__module__).replace("__mp_main__", "__main__"), cls.__qualname__
    with contextlib.suppress(LookupError):
        return name if borders.find(name) is cls else None
    return None


def changed_nodes(walk: Walk, census: Census, changes: Mapping[int, set[Key]]) -> dict[int, Node]:
    """These objects of the set-up, and the new ones that they hold."""
    nodes = {index: _partly(walk.nodes[index], keys, census.nodes[index]) for index, keys in changes.items()}
    for index, (kind, data, parts) in nodes.items():
        if kind == "dict" and walk.origins[index] != census.origins[index]:  # it may be a new one with an old id
            nodes[index] = kind, data, parts | walk.nodes[index][2]
    queue = list(nodes)
    for index in queue:
        for key, child in graph.children(nodes[index][2]):
            kind = walk.nodes[child][0]
            # Another process finds an object of the set-up by its path, which it may lack if that runs through here.
            is_cut_off = census.origins.get(child) == (index, key) and child not in walk.blocks
            if child not in nodes and is_cut_off and kind == "class" and (name := _name_of(walk.objects[child])):
                nodes[child] = "name", name, {}
            if child not in nodes and (child >= census.size or kind in _ALWAYS or (is_cut_off and kind in _LIGHT)):
                nodes[child] = walk.nodes[child]
                queue.append(child)
    return nodes


def spread(nodes: graph.Nodes, causes: Iterable[int], in_place: Mapping[int, object] | set[int]) -> dict[int, int]:
    """The nodes that cannot be made because of these, each with its cause. What is set key by key still can."""
    found = {index: index for index in causes}
    holders: dict[int, list[int]] = {}
    for index, (kind, _, parts) in nodes.items() if found else ():
        if not (kind in KEYED and index in in_place) and kind not in ("frame", "roots"):
            for _, child in graph.children(parts):
                holders.setdefault(child, []).append(index)
    for index in (queue := list(found)):
        for holder in (each for each in holders.get(index, ()) if each not in found):
            found[holder] = found[index]
            queue.append(holder)
    return found
