"""Copies frozen frames with all that they hold, as a snapshot would."""

from __future__ import annotations

import contextlib
import copy
import types

import programs
from rngckpt._state import frames

Memo = dict[int, object]


def _generator(generator: types.GeneratorType, memo: Memo) -> object:
    new = memo[id(generator)] = frames.blank_generator(generator.gi_code, vars(programs))
    if not generator.gi_running:
        if frozen := frames.freeze_generator(generator):
            frames.fill_generator(new, frozen._replace(slots=copy.deepcopy(frozen.slots, memo)))
            memo[id(frozen)] = frozen
        else:
            frames.disarm(new)
    return new


def _cell(cell: types.CellType, memo: Memo) -> object:
    new = memo[id(cell)] = types.CellType()
    with contextlib.suppress(ValueError):
        new.cell_contents = copy.deepcopy(cell.cell_contents, memo)
    return new


def _function(function: types.FunctionType, memo: Memo) -> object:
    if not function.__closure__:
        return function
    closure = copy.deepcopy(function.__closure__, memo)
    return types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)


def _builtin(function: types.BuiltinFunctionType, memo: Memo) -> object:
    if isinstance(function.__self__, types.ModuleType):
        return function
    return getattr(copy.deepcopy(function.__self__, memo), function.__name__)


_COPIERS = {
    types.GeneratorType: _generator,
    types.CellType: _cell,
    types.FunctionType: _function,
    types.BuiltinFunctionType: _builtin,
    types.TracebackType: lambda same, _: same,
}
copy._deepcopy_dispatch.update(_COPIERS)
if hasattr(copy, "_atomic_types"):
    copy._atomic_types = set(copy._atomic_types) - set(_COPIERS)


def copied(frozen: list[frames.Frozen]) -> list[frames.Frozen]:
    return [each._replace(slots=slots) for each, slots in zip(frozen, copy.deepcopy([each.slots for each in frozen]))]
