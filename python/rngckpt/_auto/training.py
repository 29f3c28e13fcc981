"""What a plain loop trains, and how far it has come: its models, its replicas and its counts."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from .._generators import registry
from .._generators.group import Generators
from .._native.context import Context
from .._native.run import Policy
from .._session.part import Captured, Part, Transaction
from .._session.snapshot import Snapshot
from .._state.changes import Reach
from .._torch import compat
from .._torch.checks import Checks
from .._torch.data.tracked import Position
from .._torch.ranks import Ranks
from .._torch.tracking import Tracking
from . import models, script
from .board import Board
from .models import FoundModel, Replica

_SEARCHES = 64  # for the models of new optimizers; a script may make one in each step
_COUNTS = ("step", "steps_done", "passes", "training", "epochs", "has_trained", "has_optimizer")


class _Carried:
    """The saved position of a loader that this process has yet to iterate."""

    def __init__(self, saved: Captured[Any]) -> None:
        self._saved = saved

    def capture(self) -> Captured[Any]:
        return self._saved

    def restore(self, saved: Captured[Any], transaction: Transaction) -> None:
        self._saved = saved


class Modules:
    """The loop's modules at the time of asking."""

    def __init__(self, loop: Training) -> None:
        self._loop = loop

    def __iter__(self) -> Iterator[torch.nn.Module]:
        return (each.module for each in self._loop.models)


class Training(Tracking):
    checks: Checks
    models: list[FoundModel]  # type: ignore[assignment]
    board: Board
    policy: Policy

    def __init__(self) -> None:
        super().__init__("rngckpt.pytorch.track", ranks=Ranks(tasks=False))
        self.reach = Reach.OBJECTS
        self.step = 0  # as the script would count, through resumes too
        self.steps_done = 0  # by any optimizer, in this process
        self.passes = 0  # backward, since the last of those
        self.has_trained = self.has_optimizer = False
        self.first_seed = torch.initial_seed()
        self.replicas: list[Replica] = []
        self.training: set[str] = set()  # the labels of the loaders that steps are made on
        self.due: dict[str, Captured[Any]] = {}  # restored positions, by label, until their loaders are iterated
        self.epochs: dict[str, int | None] = {}  # the script's own number, as it last began each loader
        self._searches = 0
        self._known: Generators | None = None

    def context(self) -> Context:
        return self.ranks.context()

    def open_training_loaders(self) -> list[Position]:
        return [
            each
            for label, each in self.loaders.items()
            if each.is_open and (label in self.training or not self.has_trained)
        ]

    def may_search(self) -> bool:
        return self._searches < _SEARCHES

    def adopt(self, optimizer: Optimizer) -> None:
        parameters, self.has_optimizer = models.parameters_of(optimizer), True
        if not self.models:
            self.first_seed = self.first_seed if self.has_trained else torch.initial_seed()
        held = {id(each) for model in self.models for each in model.parameters().values()}
        new = [each for each in parameters if id(each) not in held]
        is_model = any(isinstance(each, torch.nn.Parameter) for each in new)
        if new and (is_model or not self.has_trained) and self.may_search():
            self._searches += 1
            roots = models.outermost(new) if is_model else []
            held = {id(each) for root in roots for each in root.parameters()}
            if (loose := [each for each in new if id(each) not in held]) and (roots or not self.has_trained):
                roots.append(models.holder_of(loose))
            self.models = [*self.models, *(FoundModel(root, self.replicas) for root in roots)]
            if roots:
                self.note_start()
        own = set(map(id, parameters))
        for model in (each for each in self.models if not own.isdisjoint(map(id, each.parameters().values()))):
            model.users.add(optimizer)
            self._follow_optimizer(optimizer)

    def _follow_optimizer(self, optimizer: Optimizer) -> None:
        self.checks.known.add(optimizer)
        self.checks.watch()
        self._known = None
        weakref.finalize(optimizer, self._drop_unused).atexit = False  # type: ignore[misc]

    def _drop_unused(self) -> None:
        for model in (each for each in self.models if not list(each.users)):
            model.close()
        self.models = [each for each in self.models if list(each.users)]
        self._known = None
        self.hand_out_objects()
        self.checks.forget_generators()

    def named_models(self) -> dict[str, FoundModel]:
        return {f"model {index}": each for index, each in enumerate(self.models)}

    def _generators(self) -> Generators:
        roots = {f"model{index or ''}": each.module for index, each in enumerate(self.models)}
        self._known = Generators(roots | script.generators(), list(registry.registered.values()))
        return self._known

    def known_generators(self) -> Generators:
        """Without a new search."""
        return self._known or self.generators()

    def snapshot(self, with_modes: bool) -> Snapshot:
        for model in self.models:
            model.with_modes = with_modes
        if self.objects:  # a loop without a loader is met again only at its load, before it has made all its objects
            self.objects.reach = Reach.OBJECTS if self.training or self.loaders else Reach.NOTHING
        held = {label: (each, each.loader) for label, each in self.loaders.items()}  # the collector may run meanwhile
        loaders = {label: each for label, (each, loader) in held.items() if loader is not None}
        parts: dict[str, Part] = {**self.named_models(), **loaders}
        snapshot = Snapshot(self.generators(), parts | {label: _Carried(each) for label, each in self.due.items()})
        snapshot.risks += [risk for each in self.replicas for risk in each.buckets.risks]
        return snapshot

    def belongings(self) -> dict[str, Any]:
        """What a snapshot has to bring back for us."""
        return {
            "models": [(each.module, list(each.users), each.keeps_gradients) for each in self.models],
            "replicas": [(each.ddp(), each.buckets.order()) for each in self.replicas],
            "counts": {name: copy.copy(vars(self)[name]) for name in _COUNTS},
        }

    def take_back(self, belongings: dict[str, Any]) -> None:
        """A later training has other models than the first, up to which this process has run."""
        vars(self).update(belongings["counts"])
        known = {id(each.module): each for each in self.models}
        self.models = [
            known.pop(id(each[0])) if id(each[0]) in known else FoundModel(each[0], self.replicas)
            for each in belongings["models"]
        ]
        for model in known.values():
            model.close()
        for model, (_, optimizers, keeps_gradients) in zip(self.models, belongings["models"]):
            model.users, model.keeps_gradients = weakref.WeakSet(optimizers), keeps_gradients
            for optimizer in optimizers:
                compat.hook_steps(optimizer)
                self._follow_optimizer(optimizer)
        for ddp, order in belongings["replicas"]:
            if not any(each.ddp() is ddp for each in self.replicas):
                self.replicas.append(Replica(ddp, self.replicas.remove))
                self.replicas[-1].buckets.restore(order, transaction := Transaction())
                for finish in transaction.on_commit:
                    finish()
        self.due = {}
        if known and self.objects:
            self.objects.note_set_up(by_hooks=True)
        self.hand_out_objects()
