"""Hooks that a resume runs again must not apply twice. They may set things up, but the checkpoint has the last word."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Protocol

import torch

from .._base import tensors
from .._base.guard import theirs


class Stateful(Protocol):
    def state_dict(self) -> object: ...

    def load_state_dict(self, state: object, /, **options: object) -> object: ...


def _copied(value: object, to_cpu: bool) -> object:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True) if to_cpu and type(value) is torch.Tensor else value.detach().clone()
    if type(value) is list or type(value) is tuple:
        return type(value)(_copied(each, to_cpu) for each in value)
    if isinstance(value, dict):
        duplicate = copy.copy(value)
        duplicate.update((key, _copied(item, to_cpu)) for key, item in value.items())
        return duplicate
    return value


def _is_same(kept: object, now: object) -> bool:
    """If in doubt, it is not."""
    if isinstance(kept, torch.Tensor) and isinstance(now, torch.Tensor):
        one, other = tensors.own_part(kept), tensors.own_part(now)
        return tensors.is_dense(one) and one.dtype == other.dtype and torch.equal(one, other.to(one.device))
    if isinstance(kept, dict) and isinstance(now, dict):
        return list(kept) == list(now) and all(map(_is_same, kept.values(), now.values()))
    if isinstance(kept, (list, tuple)) and isinstance(now, (list, tuple)):
        return len(kept) == len(now) and all(map(_is_same, kept, now))
    return kept is now or (isinstance(kept, (int, float, str)) and type(kept) is type(now) and kept == now)


def unsharded(optimizer: torch.optim.Optimizer) -> Stateful:
    """A sharded optimizer has a state_dict only after it has been consolidated."""
    inner: Stateful = optimizer.optim if hasattr(optimizer, "consolidate_state_dict") else optimizer
    return inner


@contextlib.contextmanager
def states_kept(owners: Iterable[Stateful]) -> Iterator[None]:
    """Modules and optimizers put what they load on their own devices, so their copies need no room on a GPU."""
    on_cpu = (torch.nn.Module, torch.optim.Optimizer)
    kept = [(owner, _copied(theirs(owner.state_dict), isinstance(owner, on_cpu))) for owner in owners]
    yield
    for owner, state in kept:
        if state and not _is_same(state, theirs(owner.state_dict)):
            theirs(owner.load_state_dict, state, **({"strict": False} if isinstance(owner, torch.nn.Module) else {}))
