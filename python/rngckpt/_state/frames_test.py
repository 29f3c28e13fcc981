"""Proves that this interpreter's frames are as frames_memory describes them.

The first part only reads, and follows no pointer before it has seen that the pointer is right. Only then does the
second part write: it takes a small loop back to an earlier turn, in its live frames and in rebuilt ones.
"""

from __future__ import annotations

import ctypes
import platform
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, cast

from . import frames
from . import frames_memory as memory
from .frames_memory import LAYOUT, VERSION

if TYPE_CHECKING:
    from .frames_memory import Generator


def problem() -> str | None:
    name = f"{platform.python_implementation()} {platform.python_version()}"
    if sys.implementation.name != "cpython" or VERSION not in memory.LAYOUTS:
        return "{} is not one of CPython {}.{} to {}.{}".format(name, *min(memory.LAYOUTS), *max(memory.LAYOUTS))
    if "t" in sys.abiflags:
        return f"this {name} is a free-threaded build"
    if "d" in sys.abiflags or ctypes.sizeof(ctypes.c_void_p) != memory.WORD:
        return f"this {name} is a debug build or a 32-bit build"
    try:
        if not (_suspended_frame_reads_right() and _running_frames_read_right()):
            return f"the frames of this {name} have a layout that is not known"
        if not sys.call_tracing(_loop_goes_back, ()):
            return f"a loop could not be resumed in a test on this {name}"
    except Exception as error:
        return f"a test of the frames of this {name} failed: {error}"
    return None


def _probe(first: object, second: object) -> Iterator[object]:
    for _ in first, second:
        try:
            yield second
        finally:
            yield first


def _suspended_frame_reads_right() -> bool:
    """A generator's frame lies within an object of known size, so each of these reads is harmless."""
    first, second = object(), object()
    generator = cast("Generator", _probe(first, second))
    frame = cast(FrameType, generator.gi_frame)
    owner = generator if VERSION >= (3, 11) else frame
    size = type(owner).__basicsize__ + type(owner).__itemsize__ * 4
    if not id(owner) <= memory.base(frame) <= id(owner) + size - LAYOUT.slots - 3 * memory.WORD:
        return False
    if memory.height(frame) != 3 or memory.address(frame, 2):
        return False
    new = memory.state(generator).value
    next(generator)
    pointer, offset = memory.instruction(frame).value, frame.f_lasti
    if memory.height(frame) != 4 or [memory.address(frame, index) for index in (0, 1)] != [id(first), id(second)]:
        return False
    if LAYOUT.state and memory.state(generator).value != new + 1:
        return False
    if LAYOUT.block_count and (memory.byte(id(frame) + LAYOUT.block_count).value != 1 or memory.blocks(frame)[2] != 1):
        return False
    next(generator)
    moved = (memory.instruction(frame).value - pointer) * (2 if VERSION == (3, 10) else 1)
    if moved != frame.f_lasti - offset:
        return False
    if VERSION < (3, 13):  # which keeps the copy that f_locals makes
        flag = memory.byte(id(frame) + memory.COPIED_LOCALS)
        if id(frame.f_locals) != memory.namespace(frame).value or (VERSION == (3, 11) and flag.value != 1):
            return False
    del frame, owner  # a frame that outlives its generator points back to this one
    list(generator)
    return True


def _running_frames_read_right() -> bool:
    """No frame is put in one of its own variables: that cycle would keep the script's frames and their values alive."""
    scope = {"namespace": memory.namespace, "frame": sys._getframe}
    return all(map(_is_called_from_c, [None])) and eval(_READ_NAMESPACE, scope) == id(scope)


def _is_called_from_c(_: None) -> bool:
    return _entry_reads_right(sys._getframe(), sys._getframe(1))


def _entry_reads_right(frame: FrameType, caller: FrameType) -> bool:
    if VERSION >= (3, 12):
        entry = memory.word(memory.base(frame) + memory.PREVIOUS).value
        # It points to a frame on the C stack, and the fields around it to objects that we know.
        if not entry or entry & ~1 in (id(frame), id(frame.f_code), id(frame.f_globals), id(_is_called_from_c)):
            return False
        if memory.word(entry + memory.PREVIOUS).value != memory.base(caller):
            return False
    return memory.is_called_from_c(frame)


_READ_NAMESPACE = compile("namespace(frame()).value", __file__, "eval")


def _outer(tick: Callable[[], None]) -> list[int]:
    return [0, *_inner(tick, scale=10)]


def _inner(tick: Callable[[], None], *, scale: int) -> list[int]:
    seen: tuple[int, ...] = ()
    try:
        for number in range(1, 4):
            seen += (number * scale,)
            tick()
    finally:
        seen += (scale,)
    return list(seen)


def _loop_goes_back() -> bool:
    saved: list[frames.Frozen] = []

    def copy() -> list[frames.Frozen]:
        iterator = type(iter(range(0)))
        return [
            each._replace(slots=[iter(range(3, 4)) if type(slot) is iterator else slot for slot in each.slots])
            for each in saved
        ]

    def at_turn(stack: list[FrameType]) -> bool:
        if not saved:
            saved.extend(frames.freeze(stack[-2:]))
            frames.overwrite(stack[-2:], copy())
        return True

    def tick() -> None:
        if not saved:
            frames.at_next_turn([sys._getframe(1)], at_turn)

    skipping_one = [0, 10, 30, 10]
    if _outer(tick) != skipping_one:
        return False
    saved[0].slots[:] = [[0] if type(slot) is list else slot for slot in saved[0].slots]
    return frames.revive([(each, globals()) for each in copy()], lambda: None) == skipping_one
