"""Where CPython 3.9 to 3.14 keep the parts of a frame, in a 64-bit build with the GIL.

No public interface gives a `for` loop's iterator or jumps into a loop. Nothing here checks what it is told, and nothing
may be called before frames_test has proved the layout.
"""

from __future__ import annotations

import ctypes
import inspect
import sys
from collections.abc import Sequence
from types import FrameType, GeneratorType
from typing import TYPE_CHECKING, NamedTuple

from .frames_code import names, step_at

if TYPE_CHECKING:
    Generator = GeneratorType[object, object, object]

VERSION = sys.version_info[:2]
WORD = 8
Blocks = tuple[int, ...]


class Layout(NamedTuple):
    """Offsets in bytes: in PyFrameObject before 3.11, and in _PyInterpreterFrame from then on."""

    slots: int
    top: int  # f_stacktop, f_stackdepth, stacktop or stackpointer
    instruction: int  # f_lasti, prev_instr or instr_ptr
    namespace: int  # f_locals
    state: int = 0  # f_state; from 3.11 on, gi_frame_state in the generator
    block_count: int = 0  # f_iblock. The blocks follow it, 8 bytes on
    entry: int = 0  # is_entry in 3.11, and later the owner


LAYOUTS = {
    (3, 9): Layout(slots=360, top=72, instruction=104, namespace=56, block_count=112),
    (3, 10): Layout(slots=352, top=80, instruction=96, namespace=56, state=108, block_count=104),
    (3, 11): Layout(slots=72, top=64, instruction=56, namespace=24, state=75, entry=68),
    (3, 12): Layout(slots=72, top=64, instruction=56, namespace=40, state=67, entry=70),
    (3, 13): Layout(slots=72, top=64, instruction=56, namespace=40, state=67, entry=70),
    (3, 14): Layout(slots=80, top=64, instruction=56, namespace=40, state=67, entry=74),
}
LAYOUT = LAYOUTS.get(VERSION, LAYOUTS[3, 14])
PREVIOUS = 8  # in _PyInterpreterFrame, from 3.12 on
COPIED_LOCALS = 46  # f_fast_as_locals in 3.11's PyFrameObject
_INTERPRETER_FRAME = 24  # f_frame in PyFrameObject
_OWNED_BY_C = 3

# The low bits of a slot in 3.14: a reference that is not counted, or a small integer in place of a reference.
_UNCOUNTED, _INTEGER = (1, 3) if VERSION >= (3, 14) else (0, -1)

word = ctypes.c_size_t.from_address
byte = ctypes.c_int8.from_address
_int = ctypes.c_int.from_address


class _Null:
    def __repr__(self) -> str:
        return "NULL"

    def __reduce__(self) -> str:
        return "NULL"


NULL = _Null()


def call_api(name: str, *arguments: int) -> None:
    """Calls the C API through a prototype of our own, since those of ctypes.pythonapi are anyone's to change."""
    ctypes.PYFUNCTYPE(None, *[ctypes.c_ssize_t] * len(arguments))((name, ctypes.pythonapi))(*arguments)


def base(frame: FrameType) -> int:
    return word(id(frame) + _INTERPRETER_FRAME).value if VERSION >= (3, 11) else id(frame)


def _slot(frame: FrameType, index: int) -> ctypes.c_size_t:
    return word(base(frame) + LAYOUT.slots + WORD * index)


def address(frame: FrameType, index: int) -> int:
    return _slot(frame, index).value & ~_UNCOUNTED


def _object(at: int) -> object:
    return ctypes.cast(at, ctypes.py_object).value if at else NULL


def read(frame: FrameType, index: int) -> object:
    bits = _slot(frame, index).value
    return bits >> 2 if bits & 3 == _INTEGER else _object(bits & ~_UNCOUNTED)


def exchange(frame: FrameType, index: int, value: object, *, occupied: bool = True) -> object:
    """Puts `value` in a slot, and returns what it held. Above the top of the stack, a slot is not `occupied`."""
    slot = _slot(frame, index)
    bits = slot.value if occupied else 0
    if bits & 3 == _INTEGER:  # an offset, which only the interpreter uses
        return NULL
    old = _object(bits & ~_UNCOUNTED)
    if value is NULL:
        slot.value = _UNCOUNTED
    elif _UNCOUNTED and sys._is_immortal(value):  # type: ignore[attr-defined]
        slot.value = id(value) | _UNCOUNTED
    else:
        keep_forever(value)
        slot.value = id(value)
    if old is not NULL and not bits & _UNCOUNTED:
        call_api("Py_DecRef", id(old))
    return old


def keep_forever(value: object) -> None:
    call_api("Py_IncRef", id(value))


def is_lent(frame: FrameType, value: object) -> bool:
    """Whether the call that a frame is making may use `value` without a reference of its own, as it can in 3.14."""
    if not _UNCOUNTED:
        return False
    first = len(names(frame.f_code))
    stack = range(first, first + step_at(frame.f_code, frame.f_lasti).before)
    return any(_slot(frame, index).value == id(value) | _UNCOUNTED for index in stack)


def _top(frame: FrameType) -> tuple[ctypes.c_size_t | ctypes.c_int, int, int]:
    """The field that counts the slots in use, its value for none, and its step."""
    at = base(frame) + LAYOUT.top
    if VERSION in ((3, 9), (3, 14)):
        return word(at), base(frame) + LAYOUT.slots, WORD
    return _int(at), -len(names(frame.f_code)) if VERSION == (3, 10) else 0, 1


def height(frame: FrameType) -> int:
    """How many slots are in use. Only a suspended frame, or one that is being traced, has this written down."""
    field, zero, step = _top(frame)
    return (field.value - zero) // step


def instruction(frame: FrameType) -> ctypes.c_size_t | ctypes.c_int:
    return (word if VERSION >= (3, 11) else _int)(base(frame) + LAYOUT.instruction)


def blocks(frame: FrameType) -> Blocks:
    """The open `try` and `with` blocks, three numbers each. From 3.11 on, the offset implies them."""
    if not LAYOUT.block_count:
        return ()
    at = id(frame) + LAYOUT.block_count
    return tuple((ctypes.c_int * (3 * _int(at).value)).from_address(at + 8))


def move(frame: FrameType, offset: int, open_blocks: Blocks, slots: Sequence[object]) -> list[object]:
    """Gives a suspended or traced frame another place and other slots. Returns what it held."""
    used = height(frame)
    padded = [*slots, *[NULL] * (used - len(slots))]
    old = [exchange(frame, index, value, occupied=index < used) for index, value in enumerate(padded)]
    field, zero, step = _top(frame)
    field.value = zero + step * len(slots)
    if VERSION >= (3, 11):
        instruction(frame).value += offset - frame.f_lasti
    else:
        instruction(frame).value = offset // 2 if VERSION == (3, 10) else offset
        at = id(frame) + LAYOUT.block_count
        _int(at).value = len(open_blocks) // 3
        (ctypes.c_int * len(open_blocks)).from_address(at + 8)[:] = list(open_blocks)
    return old


def state(generator: Generator) -> ctypes.c_int8:
    """Whether a generator is new or suspended. In 3.9 its offset says so."""
    if not LAYOUT.state:
        return ctypes.c_int8()
    return byte(id(generator if VERSION >= (3, 11) else generator.gi_frame) + LAYOUT.state)


def namespace(frame: FrameType) -> ctypes.c_size_t:
    return word(base(frame) + LAYOUT.namespace)


def is_called_from_c(frame: FrameType) -> bool:
    """If not, the interpreter has taken the call's operands off the caller's stack."""
    if VERSION >= (3, 12):
        return byte(word(base(frame) + PREVIOUS).value + LAYOUT.entry).value == _OWNED_BY_C
    return VERSION < (3, 11) or bool(byte(base(frame) + LAYOUT.entry).value)


def forget_locals(frame: FrameType) -> None:
    """Before 3.12, a trace function's return copies f_locals back into the slots. This leaves it nothing to copy."""
    if VERSION == (3, 11):
        byte(id(frame) + COPIED_LOCALS).value = 0
    elif VERSION < (3, 11) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and (copy := namespace(frame).value):
        namespace(frame).value = 0
        call_api("Py_DecRef", copy)


def set_handled(error: object) -> None:
    """Sets the exception that sys.exc_info() gives, and that a bare `raise` raises."""
    parts = (type(error), error, error.__traceback__) if isinstance(error, BaseException) else (None, None, None)
    for part in parts:
        keep_forever(part)  # the call takes these references over
    call_api("PyErr_SetExcInfo", *(0 if part is None else id(part) for part in parts))
