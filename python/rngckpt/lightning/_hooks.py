"""Which hook is running, and which had yet to run when a checkpoint was written.

ModelCheckpoint writes from the middle of a round of hooks: before the module's `on_train_batch_end`, for one. A
resume makes the same round, with those that had run already muted.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from .._base.patches import Function, Patches, unpatched
from ._compat import Loops

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer

TRAIN_START = "on_train_start"
EPOCH_START = "on_train_epoch_start"
BATCH_START = "on_train_batch_start"
BATCH_END = "on_train_batch_end"
VALIDATION_EPOCH_END = "on_validation_epoch_end"
VALIDATION_END = "on_validation_end"
EPOCH_END = "on_train_epoch_end"
EXCEPTION = "on_exception"
# Places that are no hook.
BEFORE_VALIDATION = "before validation"
AFTER_BATCH = "after the batch"
BETWEEN_EPOCHS = "between epochs"

HOOKS = (TRAIN_START, EPOCH_START, BATCH_START, BATCH_END, VALIDATION_EPOCH_END, VALIDATION_END, EPOCH_END)
VALIDATING = (VALIDATION_EPOCH_END, VALIDATION_END)
MODULE = "module"


class Hook(NamedTuple):
    name: str | None = None
    owner: object = None  # a callback, or the module
    arguments: tuple[object, ...] = ()


def callbacks(trainer: Trainer) -> dict[str, Callback]:
    """The callbacks under names that a later run gives them too."""
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in trainer.callbacks:
        key = str(callback.state_key)
        named[f"{key}#{seen[key]}"] = callback
        seen[key] += 1
    return named


def is_ours(callback: Callback) -> bool:
    return any(cls.__module__ == __package__ for cls in type(callback).__mro__)


def listeners(loops: Loops, hook: str) -> dict[str, Callback]:
    """The callbacks and the module, in the order in which `hook` reaches them."""
    named = callbacks(loops.trainer)
    monitoring = (loops.package.callbacks.EarlyStopping, loops.package.callbacks.Checkpoint)
    late = {key: each for key, each in named.items() if hook == EPOCH_END and isinstance(each, monitoring)}
    early = {key: each for key, each in named.items() if key not in late}
    return {**early, MODULE: loops.trainer.lightning_module, **late}


def after(loops: Loops, hook: str, saver: object) -> list[str]:
    keys = list(named := listeners(loops, hook))
    return next((keys[index + 1 :] for index, key in enumerate(keys) if named[key] is saver), [])


def users_own(loops: Loops, hook: str, among: Collection[str] | None = None) -> list[Function]:
    """The implementations of `hook` that come neither with Lightning nor from us."""
    owners = (each for key, each in listeners(loops, hook).items() if among is None or key in among)
    methods = [unpatched(getattr(each, hook)) for each in owners]
    ours = ("lightning", "pytorch_lightning", "rngckpt")
    return [m for m in methods if callable(m) and str(getattr(m, "__module__", "")).partition(".")[0] not in ours]


def reads_argument(method: object, position: int) -> bool:
    """Whether a hook's code loads the argument at `position` of its call. If that cannot be told, it does."""
    function = inspect.unwrap(getattr(method, "__func__", method)) if callable(method) else None
    if not (isinstance(function, types.FunctionType) and (inspect.ismethod(method) or inspect.isfunction(method))):
        return True
    code, slot = function.__code__, position + inspect.ismethod(method)
    if slot >= code.co_argcount and not code.co_flags & inspect.CO_VARARGS:
        return True
    variable = code.co_varnames[slot if slot < code.co_argcount else code.co_argcount + code.co_kwonlyargcount]
    loads = (each for each in dis.get_instructions(code) if each.opcode in (*dis.haslocal, *dis.hasfree))
    used = (each.argval for each in loads if "LOAD" in each.opname)
    return any(variable in (each if isinstance(each, tuple) else (each,)) for each in used)


class HookWatcher:
    """Wraps the hooks from which a checkpoint can be resumed, wherever a callback or the module overrides one."""

    def __init__(self, loops: Loops, patches: Patches) -> None:
        self.running = Hook()  # the outermost
        self.on_return: list[Callable[[], object]] = []  # called once, when that returns
        self._loops, self._patches = loops, patches
        self._watched: set[int] = set()
        self._muted: set[tuple[int, str]] = set()
        self._silenced: set[tuple[int, str]] = set()
        self.watch()

    def watch(self) -> None:
        """Call it again when there may be new callbacks."""
        package = self._loops.package
        for key, owner in listeners(self._loops, "").items():
            base = package.LightningModule if key == MODULE else package.Callback
            for name in (*HOOKS, EXCEPTION) if id(owner) not in self._watched else ():
                method = getattr(owner, name, None)
                if callable(method) and getattr(method, "__func__", method) is not getattr(base, name, None):
                    self._patches.wrap(owner, name, functools.partial(self._call, name, owner, key != MODULE))
            self._watched.add(id(owner))

    def _call(
        self, name: str, owner: object, is_callback: bool, original: Function, /, *args: object, **kwargs: object
    ) -> object:
        if is_callback and args and args[0] is not self._loops.trainer:  # trainers may share a callback
            return original(*args, **kwargs)
        if (id(owner), name) in self._muted or (id(owner), name) in self._silenced:
            return None
        if self.running.name:
            return original(*args, **kwargs)
        self.running = Hook(name, owner, args[2:] if is_callback else args)
        try:
            result = original(*args, **kwargs)
        finally:
            self.running, on_return, self.on_return = Hook(), self.on_return, []
        for function in on_return:
            function()
        return result

    def mute(self, owner: object) -> None:
        """For the rest of the fit."""
        self._silenced |= {(id(owner), name) for name in HOOKS}

    @contextlib.contextmanager
    def only(self, hook: str, pending: Collection[str]) -> Iterator[None]:
        """Mute `hook` on all but the pending listeners."""
        for key, listener in listeners(self._loops, hook).items():
            if key not in pending:
                self._muted.add((id(listener), hook))
            if hook in VALIDATING and isinstance(listener, self._loops.package.callbacks.ProgressBar):
                self._muted |= {(id(listener), name) for name in VALIDATING}  # it has no bar to close
        try:
            yield
        finally:
            self._muted.clear()
