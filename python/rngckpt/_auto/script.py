"""What the script holds in the variables of its running functions."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from .._base import plain
from .._generators import kinds

PREFIX = "script: "

_EPOCH_NAMES = ("epoch", "ep", "epoch_idx", "epoch_index", "cur_epoch", "current_epoch")


def _variables() -> Iterator[tuple[str, str, Any]]:
    """Each one's function, name and value, outermost first."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        module = str(frame.f_globals.get("__name__"))
        if not (module.startswith("rngckpt") or (plain.is_installed(module) and "main__" not in module)):
            frames.append(frame)
    for frame in reversed(frames):
        yield from (("", name, value) for name, value in list(frame.f_globals.items()))
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            scope = frame.f_locals
            yield from ((f"{frame.f_code.co_name}.", name, value) for name, value in list(scope.items()))
            if type(scope) is dict and sys.getrefcount(scope) <= 3:  # before 3.13 a copy, which keeps tensors alive
                scope.clear()


def generators() -> dict[str, Any]:
    classes = kinds.types()
    return {PREFIX + where + name: value for where, name, value in _variables() if issubclass(type(value), classes)}


def epoch() -> int | None:
    with contextlib.suppress(IndexError):
        return [value for _, name, value in _variables() if name in _EPOCH_NAMES and type(value) is int][-1]
    return None
