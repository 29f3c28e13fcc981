"""The calls of torch that show a plain training loop. Until a script makes an optimizer, they do next to nothing."""

from __future__ import annotations

import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .._base.errors import warn
from .._base.patches import Function, wrap_class
from .._native import process
from .._native.run import policy
from .._script.files import saving
from .._torch import compat
from . import tokens

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.nn.parallel import DistributedDataParallel
    from torch.optim import Optimizer
    from torch.utils.data import DataLoader

    from .loop import Loop


def is_enabled() -> bool:
    """Not in another thread, or in a loader's worker."""
    if threading.current_thread() is not threading.main_thread() or torch.utils.data.get_worker_info():
        return False
    return bool(os.environ.get("RNGCKPT_DIR")) and os.environ.get("RNGCKPT_DISABLE", "0") in ("", "0")


def is_followed() -> bool:
    """Until a framework or the program claims the process."""
    return not process.this().claimed and is_enabled()


def current(create: bool = False) -> Loop | None:
    """This process's loop, unless the call at hand comes from within rng-ckpt or a loader."""
    if not is_followed():
        return None
    this = process.this()
    if this.loop is None and create:
        this.loop = importlib.import_module(f"{__package__}.loop").Loop()
    return this.loop if this.loop and not this.loop.is_busy else None


def tell(event: Callable[[Loop], object], create: bool = False) -> Any:
    """The event's result, or None if there is no loop or it has had a fault."""
    loop = current(create)
    return loop.handle(event) if loop else None


def _optimizer_made(original: Function, optimizer: Optimizer, *args: object, **kwargs: object) -> None:
    original(optimizer, *args, **kwargs)
    tell(lambda loop: loop.adopt(optimizer), create=True)
    if threading.current_thread() is not threading.main_thread() and not process.this().loop:
        _note_other_thread()


@functools.cache
def _note_other_thread() -> None:
    """A framework makes its optimizers after it has claimed the process."""
    if not process.this().claimed and policy().resumes:
        warn("no snapshot is taken of a loop outside the main thread, so nothing of it is saved")


def _ddp_made(original: Function, ddp: DistributedDataParallel, *args: object, **kwargs: object) -> None:
    original(ddp, *args, **kwargs)
    tell(lambda loop: loop.add_ddp(ddp), create=True)


def _optimizer_loads(
    original: Function, optimizer: Optimizer, state_dict: Any, *args: object, **kwargs: object
) -> object:
    token, has_state = tokens.of_optimizer(state_dict), bool(tokens.is_optimizers(state_dict) and state_dict["state"])
    result = original(optimizer, state_dict, *args, **kwargs)
    if token or has_state:
        tell(lambda loop: loop.optimizer_loaded(optimizer, token))
    return result


def _module_loads(original: Function, *args: object, **kwargs: object) -> object:
    result = original(*args, **kwargs)
    if tokens.loaded() and is_followed():
        tokens.weights_loaded()
        tell(lambda loop: loop.weights_loaded())
    return result


def _save(original: Function, thing: object, archive: Any, *args: object, **kwargs: object) -> object:
    token = tell(lambda loop: loop.token_for(thing))
    result = original(thing, archive, *args, **kwargs)
    if token:
        archive.write_record(tokens.MEMBER, token, len(token))
        tell(lambda loop: loop.context().place_apart(token, compat.saving_into()))
    return result


def _load(original: Function, archive: Any, *args: object, **kwargs: object) -> Any:
    thing = original(archive, *args, **kwargs)
    if is_followed() and isinstance(thing, (dict, list, tuple)):
        has_token = archive.has_record(tokens.MEMBER)
        tokens.note(thing, tokens.Token(archive.get_record(tokens.MEMBER)) if has_token else None)
    return thing


def iterate(original: Function, loader: DataLoader, kind: Any = None) -> Any:
    """`kind` is the subclass of Position for a framework's loader.

    Before there is an optimizer, only workers need following: the walk can save any other iterator.
    """
    has_workers = bool(getattr(loader, "num_workers", 0))
    batches = tell(lambda loop: loop.iterate(loader, kind) if has_workers or loop.models else None, create=has_workers)
    return original(loader) if batches is None else batches


def _iterate_plain(original: Function, loader: DataLoader) -> object:
    return original(loader) if compat.has_own_iterator_class(loader) else iterate(original, loader)


def _backward(original: Function, *args: object, **kwargs: object) -> object:
    """A loop may train without an optimizer. From its second backward pass on, each counts as a step."""
    this = process.this()
    result = original(*args, **kwargs)
    if not (this.claimed or (this.loop and this.loop.checks.thread)):
        tell(lambda loop: loop.checks.watch(), create=True)
    return result


def _group_ends(original: Function, group: ProcessGroup = None, *args: object, **kwargs: object) -> object:
    if (loop := current()) and group in (None, torch.distributed.group.WORLD):
        loop.leave_group()
    return original(group, *args, **kwargs)


def install(_torch: object) -> None:
    compat.wrap_archives(_save, _load)
    saving.install(torch)
    wrap_class(torch.autograd, "backward", _backward)
    wrap_class(torch.optim.Optimizer, "__init__", _optimizer_made)
    wrap_class(torch.optim.Optimizer, "load_state_dict", _optimizer_loads)
    wrap_class(torch.nn.Module, "load_state_dict", _module_loads)
    wrap_class(torch.nn.parallel.DistributedDataParallel, "__init__", _ddp_made)
    wrap_class(torch.utils.data.DataLoader, "__iter__", _iterate_plain)
    if torch.distributed.is_available():
        wrap_class(torch.distributed, "destroy_process_group", _group_ends)
