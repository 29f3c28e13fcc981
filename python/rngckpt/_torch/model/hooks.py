"""The state of DDP's communication hooks, such as the errors that PowerSGD feeds back. Each rank has its own."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..._base import plain, tree
from ..._base.errors import Error, failing_to
from ..._base.risks import Reason
from ..._generators import kinds
from ..._session.part import Captured, Transaction
from .. import compat

_KEY = "hook:"


def _fields(state: object) -> dict[object, object]:
    if isinstance(state, (dict, list)):
        return dict(state if isinstance(state, dict) else enumerate(state))
    return dict(plain.attributes(state).items())


def _encoded(name: object, value: object) -> bytes | None:
    """None for what cannot be saved."""
    is_generator = bool(kinds.kind_of(value))
    try:
        return tree.encode((name, is_generator, kinds.read(value) if is_generator else value))
    except Error:
        return None


def _put(state: object, name: Any, is_generator: bool, value: Any) -> None:
    if is_generator:
        kinds.write(_fields(state)[name], value)
    elif isinstance(state, dict):
        state[name] = value
    elif isinstance(state, list):
        state[name : name + 1] = [value]
    else:
        object.__setattr__(state, name, value)


class CommHooks:
    """Only what training has changed is saved, so a setting that the user changes stays changed."""

    def __init__(self, ddp: torch.nn.parallel.DistributedDataParallel | None) -> None:
        self._ddp = ddp
        self._at_start: dict[int, set[bytes | None]] = {}
        self.begin()

    def states(self) -> list[object]:
        every = compat.comm_hook_states(self._ddp) if self._ddp is not None else []
        return [each for each in every if each is not None and not isinstance(each, torch.distributed.ProcessGroup)]

    def begin(self) -> None:
        """Call it before the hooks first run. A script may register one at any time until then."""
        for index, state in enumerate(self.states()):
            if index not in self._at_start:
                self._at_start[index] = {_encoded(*field) for field in _fields(state).items()}

    def capture(self, captured: Captured[Any]) -> None:
        for index, state in enumerate(self.states()):
            captured.risks += [Reason.COMM_HOOK("tensor")] * torch.is_tensor(state)
            for name, value in _fields(state).items():
                if isinstance(value, torch.distributed.ProcessGroup) or callable(value):
                    continue
                if (data := _encoded(name, value)) is None:
                    captured.risks.append(Reason.COMM_HOOK(f"{type(state).__name__}.{name}"))
                elif data not in self._at_start.get(index, ()):
                    captured.data[f"{_KEY}{index}:{name!r}"] = data

    def restore(self, saved: Captured[Any], transaction: Transaction) -> None:
        """Call it after the buckets' restore, whose backward pass runs the hooks."""
        self.begin()
        states = self.states()
        for key in (each for each in saved.data if each.startswith(_KEY)):
            index = int(key.split(":")[1])
            if index < len(states):
                with failing_to("restore the state of DDP's communication hook"):
                    transaction.on_commit.append(functools.partial(_put, states[index], *tree.decode(saved.data[key])))
            elif (risk := Reason.UNMATCHED("a communication hook of DDP")) not in transaction.risks:
                transaction.risks.append(risk)
