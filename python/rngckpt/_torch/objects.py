"""The user's objects beside a model: where the walk goes, and their share of the model's part of a checkpoint."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from .._base import tree
from .._base.guard import theirs
from .._base.risks import Reason, Risk
from .._session.part import Captured, Transaction
from .._state import borders, describe, graph, variables
from .._state.changes import Changes, Notes, Objects, Reach
from .._state.walk import DRIVERS, REPORTERS, Scope
from . import compat, old_attributes

ROOT = "module"  # what the user's module is called in a path

_NOTES, _START, _GRAPH, _BLOCK = "objects' notes", "objects at the start", "objects", "block "
_LOADED_BY_OPTIMIZER = ("state", "param_groups")
_MENTIONED = 4


def scope(
    roots: Mapping[str, object],
    models: Iterable[torch.nn.Module],
    avoid: Collection[object],
    hidden: Mapping[int, Collection[str]] | None = None,
) -> Scope:
    """It leaves out what a checkpoint and `ModelState` have of `models`, and what an optimizer's `state_dict` has."""
    script, metric = variables.read(), getattr(sys.modules.get("torchmetrics"), "Metric", ())
    passed_over: dict[int, Collection[str]] = {**script.dead_globals, **(hidden or {})}
    kept: list[object] = []
    for layer in (each for model in models for each in model.modules()):
        own = (*compat.metric_state(layer), "_computed") if isinstance(layer, metric) else ()
        passed_over[id(vars(layer))] = (
            "training",
            *own,
            *compat.composed_keys(layer),
            *passed_over.get(id(vars(layer)), ()),
        )
        kept += compat.checkpointed(layer)

    def optimizer(thing: torch.optim.Optimizer) -> None:
        passed_over[id(vars(thing))] = (*_LOADED_BY_OPTIMIZER, *compat.call_count_keys(thing))

    def replicas(ddp: torch.nn.Module) -> graph.Node:
        return "object", None, {f"{graph.SLOT}module": ddp.module}

    special = {torch.optim.Optimizer: optimizer, torch.nn.parallel.DistributedDataParallel: replicas}
    packages = borders.packages_of(each for each in roots.values() if isinstance(each, torch.nn.Module))
    return Scope(roots, script.local, avoid, kept, passed_over, packages, REPORTERS | DRIVERS, special)


def optimizing(optimizers: Iterable[object], schedulers: Iterable[Any]) -> Scope:
    """A framework loads their `state_dict`. What they hold besides, such as a schedule's closure, is for the walk."""
    roots = {f"optimizers[{index}]": each for index, each in enumerate(optimizers)}
    hidden: dict[int, Collection[str]] = {}
    for index, each in enumerate(each for each in schedulers if each is not None):
        state, roots[f"schedulers[{index}]"] = theirs(each.state_dict), each
        hidden[id(vars(each))] = [key for key, value in vars(each).items() if key in state and state[key] is value]
    return Scope(roots, hidden=hidden)


def data_scope(roots: Mapping[str, object], avoid: Collection[object] = (), in_worker: bool = False) -> Scope:
    """For the objects of a loader. Its iterators are made anew, and the seed of torch's sampler is a generator's."""
    hidden: dict[int, Collection[str]] = {}

    def hide(keys: Collection[str], thing: object) -> None:
        hidden[id(vars(thing))] = keys

    others = {torch.utils.data.DistributedSampler: ("seed",), **compat.streams_positions()}
    special: dict[type, Any] = {cls: functools.partial(hide, keys) for cls, keys in others.items()}
    special |= dict.fromkeys(
        (torch.utils.data.DataLoader, compat.iterator_class(), torch.optim.Optimizer), describe.handle
    )
    return Scope(roots, None, avoid, (), hidden, (), REPORTERS | DRIVERS, special, in_worker)


def named(reason: Reason, names: list[str], lead: str = "") -> list[Risk]:
    more = f" and {len(names) - _MENTIONED} more" if names[_MENTIONED:] else ""
    return [reason(lead + ", ".join(names[:_MENTIONED]) + more)] if names else []


def capture(objects: Objects, captured: Captured[Any]) -> None:
    """A script with a loop of its own may save large changes itself. The resume then finds them in place."""
    reading = objects.read()
    captured.data[_START] = reading.start  # most often the same on all ranks, and so stored once
    captured.data[_NOTES] = tree.encode(reading.notes)
    captured.data[_GRAPH] = Changes(reading.changes.graph, {}).encode()
    captured.essential |= {_START, _NOTES} | (set() if reading.changes.graph["nodes"] else {_GRAPH})
    blocks = {_BLOCK + digest: data for digest, data in reading.changes.blocks.items()}
    captured.data |= blocks
    captured.optional |= blocks.keys() if objects.reach == Reach.OBJECTS else set()
    if threading.current_thread() is threading.main_thread():  # or each of several trainers would warn of the others
        captured.warnings += named(Reason.UNSEEN, reading.notes["unseen"])


def notes_of(saved: Captured[Any]) -> Notes | None:
    return tree.decode(saved.data[_NOTES]) if _NOTES in saved.data else None


def seed_of(saved: Captured[Any]) -> int | None:
    """torch's, as the saved run began."""
    notes = notes_of(saved) or old_attributes.notes_of(saved)
    return notes["seed"] if notes else None


def _changes(saved: Captured[Any]) -> Changes:
    blocks = {key.removeprefix(_BLOCK): data for key, data in saved.data.items() if key.startswith(_BLOCK)}
    return Changes(Changes.decode(saved.data[_GRAPH]).graph, blocks)


def compare(objects: Objects, saved: Captured[Any]) -> None:
    if (notes := notes_of(saved)) and _GRAPH in saved.data:
        objects.compare(notes, saved.data[_START], _changes(saved).graph)


def changes(objects: Objects, lead: str = "") -> list[Risk]:
    """What `compare` has found."""
    return named(Reason.CHANGED, objects.mentioned, lead) + named(Reason.CHANGED_ASIDE, objects.moved, lead)


def restore(objects: Objects, saved: Captured[Any], transaction: Transaction) -> None:
    notes, is_driven = notes_of(saved), objects.reach == Reach.ALL
    if notes is None or _GRAPH not in saved.data:
        return
    compare(objects, saved)
    if not is_driven:
        objects.keep_what_was_set()
        objects.note_set_up()  # what is restored must count as changed at the next save
    outcome = objects.write(_changes(saved), transaction.undo, resets=is_driven)
    transaction.risks += named(Reason.OBJECTS, outcome.lost) + named(Reason.FORGOTTEN, outcome.left)
    transaction.risks += changes(objects) + named(Reason.UNSEEN, notes["unseen"])

    def write_again() -> None:
        """A loader may have changed them in going back to its position."""
        objects.write(_changes(saved), transaction.undo)

    transaction.on_commit.append(write_again)


def forgotten(objects: Objects, saved: Captured[Any]) -> list[Risk]:
    """For a loop of the script's own, once the script has had its chance to load."""
    notes = notes_of(saved)
    return named(Reason.FORGOTTEN, objects.forgotten(notes)) if notes else []
