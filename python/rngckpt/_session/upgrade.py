"""Turns the states that release 0.1.0 stored into today's parts. tests/golden/python holds one of each layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._base import tree
from .._base.risks import Reason, Risk
from .._native.context import States
from .part import Captured

_TRACKED = "rngckpt.training"
_LOOP, _DATA, _RISKS = "rngckpt.lightning.loop", "rngckpt.lightning.data", "rngckpt.doubts"
_LOADER_KEYS = {"held": "generators", "memory": "mutated", "dormant": "pending", "pass": "epoch", "birth": "at_spawn"}
_LOADER_KEYS |= {"way of resuming": "strategy", "passes": "epochs"}

Parts = dict[str, Captured[Any]]


def _renamed(state: object) -> Any:
    """Of a loader's state. The user's own names and values are in strings and bytes, which this does not enter."""
    if isinstance(state, list):
        return [_renamed(item) for item in state]
    return {_LOADER_KEYS.get(key, key): _renamed(item) for key, item in state.items()} if type(state) is dict else state


def _tracked(old: dict[str, Any]) -> Parts:
    parts = {label: Captured(_renamed(state)) for label, state in old["loaders"].items()}
    for index, model in enumerate(old["models"]):
        data = {f"{kind}:{n}": tree.encode(v) for kind in ("gradient", "buffer") for n, v in model[f"{kind}s"].items()}
        state: dict[str, Any] = {key: model[key] for key in ("steps", "syncs_buffers")} | {"modes": {}, "trainable": {}}
        parts[f"model {index}"] = Captured(state | {"buckets": model["buckets"]["order"]}, data)
    return parts | ({"loop": Captured(old["extra"])} if old["extra"] else {})


def _lightning(loop: dict[str, Any], data: dict[str, bytes]) -> Parts:
    parts = {f"{stage} loaders": Captured(_renamed(loop.pop(stage))) for stage in ("validation", "train")}
    arguments = {name: data.pop(name) for name in ("batch", "outputs") if name in data}
    model = loop.pop("flags") | {"buckets": loop.pop("buckets")["order"], "steps": 0}
    loop |= {"unstepped": loop.pop("unspent"), "finished": False}
    return parts | {"model": Captured(model, data), "loop": Captured(loop, arguments)}


def from_version_1(states: States, value: Callable[[str, str], bytes]) -> tuple[Parts | None, list[str], list[Risk]]:
    """The parts, the generators that the search found, and the risks. `value` reads data by name and digest."""
    if _TRACKED in states:
        old = tree.decode(states[_TRACKED][1])
        return _tracked(old), old["found"], old["doubts"]
    if _RISKS not in states:
        return {}, [], []
    risks = tree.decode(states[_RISKS][1])
    if _LOOP not in states:
        return None, list(states), risks or [Reason.NOT_SAVED("the loop's position")]
    data = {name: value(name, digest) for name, digest in tree.decode(states[_DATA][1]).items()}
    return _lightning(tree.decode(states[_LOOP][1]), data), list(states), risks
