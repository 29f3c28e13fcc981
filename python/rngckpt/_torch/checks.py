"""Digests of a run's state, and fingerprints of the few steps that follow a save or a resume.

A step ends when an optimizer has stepped a model that we follow. The hooks are there only while C wants fingerprints,
and none is on a module, where it would change what torch.compile makes.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._base import plain, sums, tensors
from .._base.guard import theirs
from .._base.patches import assign_item
from .._generators import kinds, registry
from .._generators.group import Generators
from .._native.context import Digest, Subject
from .._session.session import Session
from . import compiling
from .model.state import ModelState

if TYPE_CHECKING:
    from torch.optim import Optimizer

_GROUPS = 16  # of the tensors of one kind, so that a large model does not make a large manifest
_ALWAYS_THERE = ("python.random", "torch.cpu")  # generators that two starts cannot differ in having

Unread = tuple[Subject, str, sums.Pieces]


def _read(unread: Sequence[Unread]) -> list[Digest]:
    return [Digest(each[0], each[1], value) for each, value in zip(unread, sums.read([each[2] for each in unread]))]


def _of(value: object) -> sums.Pieces:
    return plain.pieces(value)


def _grouped(subject: Subject, lead: str, named: Mapping[str, Any]) -> Iterator[Unread]:
    names = sorted(named)
    size = -(-len(names) // _GROUPS)
    for group in (names[start : start + size] for start in range(0, len(names), size or 1)):
        label = group[0] if len(group) == 1 else f"one of {group[0]} to {group[-1]}"
        values = [named[name] for name in group]
        yield subject, lead + label, sums.of_tensors(values) if subject != Subject.OPTIMIZER else _of_states(values)


def _holds_anything(state: Mapping[str, object]) -> bool:
    """An older SGD keeps None for each parameter."""
    return any(each is not None for each in state.values())


def _of_states(states: list[Mapping[str, Any]]) -> sums.Pieces:
    values = [state[key] for state in states for key in sorted(state, key=str)]
    rest = [each for each in values if not torch.is_tensor(each)]
    return _of(rest) + sums.of_tensors(filter(torch.is_tensor, values))


def _label(optimizer: Optimizer, names: Mapping[int, str]) -> str:
    own = (names[id(each)] for group in optimizer.param_groups for each in group["params"] if id(each) in names)
    return f"{type(optimizer).__name__} of {min(own, default='')}"


def _rates(optimizer: Optimizer, names: Mapping[int, str]) -> Unread:
    rates = [group.get("lr") for group in optimizer.param_groups]
    return (
        Subject.RATES,
        _label(optimizer, names),
        _of([r if r is None or torch.is_tensor(r) else float(r) for r in rates]),
    )


class _Hooks:
    """The process's hooks, while anyone watches. Tensor.backward looks torch.autograd.backward up at each call."""

    references: tuple[
        weakref.ref[Checks], ...
    ] = ()  # iterating a WeakSet in each step would cost several times as much
    installed = contextlib.ExitStack()
    stand_in: Any = None
    in_threads = False  # then no moment is safe for removing them
    depth = threading.local()
    lock = threading.RLock()

    @classmethod
    def watching(cls) -> list[Checks]:
        """The capture of a CUDA graph computes nothing, and its replays run no hooks, so the fingerprints end there."""
        watchers = cls.watchers()
        if not tensors.is_capturing():
            return watchers
        for watcher in watchers:
            watcher.following = False
        return []

    @classmethod
    def watchers(cls) -> list[Checks]:
        return [watcher for each in cls.references if (watcher := each())]

    @classmethod
    def discard(cls, watcher: Checks) -> None:
        with cls.lock:
            cls.references = tuple(weakref.ref(each) for each in cls.watchers() if each is not watcher)

    @classmethod
    def backward(cls, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        """It is here that the hooks come off, since an optimizer may be going through them at any other time."""
        outermost = not getattr(cls.depth, "inside", False)  # activation checkpointing calls it within itself
        watchers = cls.watching() if outermost else []
        for watcher in watchers:
            watcher.before_backward(args[0] if args else kwargs.get("tensors"))
        if not watchers:
            cls.remove_if_idle()
        cls.depth.inside = True
        try:
            return theirs(original, *args, **kwargs)
        finally:
            cls.depth.inside = not outermost

    @classmethod
    def before_step(cls, optimizer: Optimizer, *_: object) -> None:
        for watcher in cls.watching():
            watcher.before_step(optimizer)

    @classmethod
    def after_step(cls, optimizer: Optimizer, *_: object) -> None:
        for watcher in cls.watching():
            watcher.after_step(optimizer)

    @classmethod
    def add(cls, watcher: Checks) -> None:
        with cls.lock:
            cls.discard(watcher)
            cls.references += (weakref.ref(watcher),)
            cls.in_threads |= threading.current_thread() is not threading.main_thread()
            if cls.stand_in is None:
                cls.stand_in = _uncompiled(functools.partial(cls.backward, torch.autograd.backward))
                assign_item(vars(torch.autograd), "backward", cls.stand_in, cls.installed)
                cls.installed.enter_context(register_optimizer_step_pre_hook(_uncompiled(cls.before_step)))
                cls.installed.enter_context(register_optimizer_step_post_hook(_uncompiled(cls.after_step)))

    @classmethod
    def remove_if_idle(cls) -> None:
        with cls.lock:
            if not cls.watchers() and torch.autograd.backward is cls.stand_in and not cls.in_threads:
                cls.installed.close()
                cls.stand_in = None


def _uncompiled(function: Callable[..., object]) -> object:
    def call(*args: object, **kwargs: object) -> Any:
        return function(*args, **kwargs)

    return torch.compiler.disable(call) if "torch._dynamo" in sys.modules else call


class Checks:
    """`optimizers` are the framework's. Without them they are found, and the program may load them after a restore."""

    lasting = False  # it watches for good

    def __init__(
        self,
        session: Session,
        models: Callable[[], Sequence[ModelState]],
        batch: Callable[[], object],
        optimizers: Callable[[], Iterable[Optimizer]] | None = None,
    ) -> None:
        self.may_wait = optimizers is None
        self.known: weakref.WeakSet[Any] = weakref.WeakSet()
        self.following = False
        self._session, self._models, self._batch, self._given = session, models, batch, optimizers
        self._unread: list[Unread] = []
        self.thread: int | None = None  # the one that trains, while the hooks are there
        self._first = self._had_backward = self._awaits_forward = False
        compiling.watch()
        for earlier in [each for each in _Hooks.watchers() if each.thread == threading.get_ident()]:
            earlier.close()

    # ---- The state.

    def _names(self) -> dict[int, str]:
        return {
            id(each): f"model {index}: " * bool(index) + name
            for index, model in enumerate(self._models())
            for name, each in model.parameters().items()
        }

    def _optimizers(self, names: Mapping[int, str]) -> list[Any]:
        """A wrapper such as Accelerate's or ZeRO's has the real one inside."""
        every = [*self.known, *(self._given() if self._given else ())]
        every += [each for model in self._models() for each in model.optimizers()]
        inner = (getattr(each, "optim", None) or getattr(each, "optimizer", each) for each in every)
        ours = {id(each): each for each in inner if self._is_ours(each, names)}
        return sorted(ours.values(), key=lambda each: _label(each, names))

    @staticmethod
    def _is_ours(optimizer: Optimizer, names: Mapping[int, str]) -> bool:
        groups = getattr(optimizer, "param_groups", ())
        return any(id(each) in names for group in groups for each in group["params"])

    def find_optimizers(self) -> None:
        """After a restore, none has stepped yet."""
        if not self._given and self._models():
            self.known.update(each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))

    def optimizers(self) -> list[Any]:
        return self._optimizers(self._names())

    def _buffers(self) -> Iterator[Unread]:
        for index, model in enumerate(self._models()):
            yield from _grouped(Subject.BUFFERS, f"model {index}: " * bool(index), model.checked_buffers())

    def buffers(self) -> list[Digest]:
        with torch.no_grad():
            return _read(list(self._buffers()))

    def _state(self, buffers: bool) -> Iterator[Unread]:
        names = self._names()
        for index, model in enumerate(self._models()):
            yield from _grouped(Subject.WEIGHTS, f"model {index}: " * bool(index), model.parameters())
        yield from self._buffers() if buffers else ()
        for optimizer in self._optimizers(names):
            order = [[names.get(id(each), "") for each in group["params"]] for group in optimizer.param_groups]
            used = ((key, state) for key, state in optimizer.state.items() if _holds_anything(state))
            states = {names[id(each)]: state for each, state in used if id(each) in names}
            yield Subject.PARAMETER_ORDER, _label(optimizer, names), [repr(order).encode(errors="replace")]
            yield from _grouped(Subject.OPTIMIZER, f"{type(optimizer).__name__}: ", states)
            yield _rates(optimizer, names)

    def state(self, buffers: bool = True) -> list[Digest]:
        with torch.no_grad():
            return _read(list(self._state(buffers)))

    # ---- The steps.

    def follow(self, generators: Callable[[], Generators]) -> None:
        """After a save or a resume."""
        self._first, self.following = True, (self.lasting or bool(self._models())) and self._session.is_checking()
        self._awaits_forward = self.following
        if not (self.following or any(model.awaits_first_step for model in self._models())):
            return
        self._generators = generators()
        self._generator_names = list(self._generators.read())  # one that appears later may not be seeded
        self.watch()

    def join_step(self) -> None:
        """Fingerprints have come to be wanted after this step's backward pass."""
        self._had_backward = self.following

    def forget_generators(self) -> None:
        """The search that found them keeps a model alive."""
        self._generators = Generators({})

    def watch(self) -> None:
        _Hooks.add(self)
        self.thread = threading.get_ident()

    def close(self) -> None:
        _Hooks.discard(self)
        _Hooks.remove_if_idle()
        self.thread, self._unread, self.following, self._had_backward = None, [], False, False

    def add(self, subject: Subject, name: str, value: object) -> None:
        if self.following:
            self._unread.append((subject, name, _of(value)))

    def flush(self) -> None:
        unread, self._unread = self._unread, []
        self._session.note(_read(unread))

    def before_forward(self) -> None:
        """Before a framework computes the loss. A kill in the first step after a save leaves only this to compare."""
        if self._awaits_forward and self.following and not tensors.is_capturing():
            self._awaits_forward = False
            with torch.no_grad():
                states = [state[1] for state in self._generators.read(_ALWAYS_THERE).values()]
                self._session.note(_read([(Subject.BEGINNING, "", [*_of(self._batch()), *states])]))

    def before_backward(self, loss: object) -> None:
        if threading.get_ident() != self.thread:
            return
        if not self.following or self._session.guard.off:
            if not (self.lasting or any(model.awaits_first_step for model in self._models())):
                self.close()
            return
        self._had_backward, self._awaits_forward = True, False
        with self._session.guard, torch.no_grad():
            if (batch := self._batch()) is not None:
                self.add(Subject.BATCH, "", batch)
            registered = {name: kinds.read(each) for name, each in registry.registered.items() if kinds.kind_of(each)}
            states = self._generators.read(self._generator_names) | registered
            self._unread += [(Subject.GENERATORS, name, [state[1]]) for name, state in states.items()]
            self.add(Subject.LOSS, "", loss)

    def _counts(self, optimizer: Optimizer) -> bool:
        with self._session.guard:
            return self.following and threading.get_ident() == self.thread and self._is_ours(optimizer, self._names())
        return True

    def before_step(self, optimizer: Optimizer) -> None:
        with self._session.guard, torch.no_grad():
            if threading.get_ident() != self.thread or not self._is_ours(optimizer, names := self._names()):
                return
            self.known.update([] if self._given else [optimizer])
            for model in (each for each in self._models() if each.awaits_first_step):
                model.before_first_step(self._optimizers(names))
            if self.following:
                first, self._first = self._first, False
                self._unread += self._state(buffers=False) if first else [_rates(optimizer, names)]

    def after_step(self, optimizer: Optimizer) -> None:
        """A rank with a fault still ends the step, since the others may wait for it there."""
        if not (self._had_backward and self._counts(optimizer)):
            return
        with self._session.guard, torch.no_grad():
            stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
            named = (sorted(model.parameters().items(), key=lambda pair: pair[0]) for model in self._models())
            weights = [each for pairs in named for _, each in pairs if id(each) in stepped]
            gradients = [each.grad for each in weights if each.grad is not None]
            self._unread.append((Subject.GRADIENTS, "", sums.of_tensors(gradients)))
            self._unread.append((Subject.NEW_WEIGHTS, "", sums.of_tensors(weights)))
            self.flush()
        self._had_backward = self.following = False
        self.following = self._session.end_step()
