"""An optimizer's state is loaded by position. If its parameters come in another order, as from a set, this mends it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ..._base import tensors

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

Order = list[list[int]]  # for each group, the positions of its parameters among the sorted names


def _positions(parameters: Mapping[str, Tensor]) -> dict[int, int]:
    return {id(parameters[name]): index for index, name in enumerate(sorted(parameters))}


def _order(optimizer: Optimizer, positions: Mapping[int, int]) -> Order:
    return [[positions.get(id(each), -1) for each in group["params"]] for group in optimizer.param_groups]


def read(optimizers: Iterable[Optimizer], parameters: Mapping[str, Tensor]) -> list[Order]:
    positions = _positions(parameters)
    orders = (_order(each, positions) for each in optimizers)
    return [order for order in orders if all(-1 not in group for group in order)]


def _set(optimizer: Optimizer, groups: list[list[object]]) -> None:
    old = [each for group in optimizer.param_groups for each in group["params"]]
    states = [optimizer.state.pop(each, None) for each in old]
    for group, parameters in zip(optimizer.param_groups, groups):
        group["params"][:] = parameters
    for parameter, state in zip((each for group in groups for each in group), states):
        if state is not None:
            optimizer.state[parameter] = state


def restore(
    saved: list[Order], optimizers: Iterable[Optimizer], parameters: Mapping[str, Tensor], undo: contextlib.ExitStack
) -> None:
    """A sharded optimizer is loaded by name."""
    positions, by_position = _positions(parameters), [parameters[name] for name in sorted(parameters)]
    if any(map(tensors.is_sharded, by_position)):
        return

    def outline(order: Order) -> object:
        return sorted(index for group in order for index in group), list(map(len, order))

    for optimizer in optimizers:
        now = _order(optimizer, positions)
        then = next((each for each in saved if outline(each) == outline(now)), now)
        if now not in saved and then != now:
            undo.callback(_set, optimizer, [list(group["params"]) for group in optimizer.param_groups])
            _set(optimizer, [[by_position[index] for index in group] for group in then])
