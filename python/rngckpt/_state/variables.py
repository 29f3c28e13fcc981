"""The variables of the user's running functions that may still be read."""

from __future__ import annotations

import dis
import functools
import inspect
import multiprocessing.process
import sys
import traceback
import types
from collections.abc import Iterator
from typing import NamedTuple

from . import borders, frames, frames_code


class Variables(NamedTuple):
    local: dict[str, object]  # by function and name
    globals: list[borders.Namespace]
    dead_globals: dict[int, frozenset[str]]  # for each module whose own code is running, by the id of its globals


def _running() -> list[types.FrameType]:
    """A forked child has its parent's frames too, and never returns to them."""
    caller = sys._getframe(1)  # with its own frame, the list would be in a cycle
    stack = frames.running(caller) if not frames.problem() else [f for f, _ in traceback.walk_stack(caller)][::-1]
    first = max((n for n, each in enumerate(stack) if each.f_globals is vars(multiprocessing.process)), default=0)
    return [each for each in stack[first:] if borders.is_users(each.f_globals)]


def _values(frame: types.FrameType) -> Iterator[tuple[str, object]]:
    if frames.problem():
        yield from frame.f_locals.items()
        return
    for name, value in zip(frames.names(frame.f_code), frames.variables(frame)):
        yield from [(name, value)] * (value is not frames.NULL)


def read() -> Variables:
    found = Variables({}, [], {})
    for frame in _running():
        found.globals.append(frame.f_globals)
        dead = frames_code.dead(frame.f_code, frame.f_lasti)
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            found.local.update({f"{frame.f_code.co_name}().{n}": v for n, v in _values(frame) if n not in dead})
        else:
            found.dead_globals[id(frame.f_globals)] = dead
    return found


@functools.lru_cache(256)
def _loop_names(code: types.CodeType, offset: int) -> list[str]:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    around = (
        pair[1]
        for pair in zip(instructions, instructions[1:])
        if pair[0].opname == "FOR_ITER" and pair[0].offset < offset < pair[0].argval
    )
    return [
        each.argval if type(each.argval) is str else each.argval[0]
        for each in around
        if each.opname.startswith("STORE_")
    ]


def loop_count() -> int | None:
    """The variable of the innermost `for` loop that is running, if it is an integer."""
    for frame in reversed(_running()):
        for name in _loop_names(frame.f_code, frame.f_lasti)[-1:]:
            value = dict(_values(frame)).get(name, frame.f_globals.get(name))
            value = value.cell_contents if type(value) is types.CellType else value
            return value if type(value) is int else None
    return None
