"""Hooks that a resume runs again must not apply twice. They may set things up, but the checkpoint has the last word."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._base import plain, sums
from .._base.guard import theirs
from . import _hooks
from ._compat import Loops

SET_UP_HOOKS = ("on_fit_start", _hooks.TRAIN_START)


def _copied(value: Any, to_cpu: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True) if to_cpu and type(value) is torch.Tensor else value.detach().clone()
    if type(value) in (list, tuple):
        return type(value)(_copied(each, to_cpu) for each in value)
    if isinstance(value, dict):
        duplicate = copy.copy(value)
        duplicate.update((key, _copied(item, to_cpu)) for key, item in value.items())
        return duplicate
    return value


def _checksum(state: Any) -> bytes:
    return sums.read([plain.pieces(state)])[0]


def optimizing(trainer: Any) -> list[Any]:
    """A sharded optimizer has a state_dict only after it has been consolidated."""
    optimizers = [each.optim if hasattr(each, "consolidate_state_dict") else each for each in trainer.optimizers]
    return [*optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]


@contextlib.contextmanager
def states_kept(owners: Iterable[Any]) -> Iterator[None]:
    """Modules and optimizers put what they load on their own devices, so their copies need no room on a GPU."""
    kept = []
    for owner in owners:
        state = theirs(owner.state_dict)
        kept.append(
            (owner, _copied(state, isinstance(owner, (torch.nn.Module, torch.optim.Optimizer))), _checksum(state))
        )
    yield
    for owner, state, checksum in kept:
        if state and _checksum(theirs(owner.state_dict)) != checksum:
            theirs(owner.load_state_dict, state, **({"strict": False} if isinstance(owner, torch.nn.Module) else {}))


def set_up_code(loops: Loops) -> list[str]:
    """Tells the hooks that the saved run had from those that the user has written for this one."""
    methods = (inspect.unwrap(each) for hook in SET_UP_HOOKS for each in _hooks.users_own(loops, hook))
    codes = (code for each in methods if (code := getattr(each, "__code__", None)))
    texts = (repr((c.co_code, c.co_names, [k for k in c.co_consts if type(k) in plain.SCALARS])) for c in codes)
    return sorted(hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts)
