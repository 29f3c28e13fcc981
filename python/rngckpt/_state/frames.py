"""Saves running frames and suspended generators, and makes them go on from there in another process.

Ask `problem()` first: nothing else here is safe unless it gives None.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType, MethodType, TracebackType
from typing import TYPE_CHECKING, NamedTuple, NoReturn, cast

from . import frames_hooks as hooks
from . import frames_memory as memory
from .frames_code import CALLS, DELEGATIONS, Step, cells, loops_around, names, step_at
from .frames_memory import NULL, VERSION

if TYPE_CHECKING:
    from .frames_memory import Generator

    Scope = dict[str, object]

__all__ = [
    "NULL",
    "Frozen",
    "assign",
    "at_next_turn",
    "blank_generator",
    "cannot_rebuild",
    "disarm",
    "fill_generator",
    "fits",
    "freeze",
    "freeze_generator",
    "is_advancing",
    "names",
    "overwrite",
    "problem",
    "rebuild",
    "running",
    "variables",
]

_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE

# What a frame is doing.
_TURNING = "turning"  # it is at the first instruction of a loop
_CALLING = "calling"  # it waits for what the next frame returns
_ADVANCING = "advancing"  # it asks an iterator for an item, and can ask again
_ENTANGLED = "entangled"  # it waits for C code, or for an operator, whose progress we cannot see
_APART = "apart"  # its names are in a namespace of their own, as in the body of a class
_PAUSED = "paused"  # it belongs to a generator that is not running


class Frozen(NamedTuple):
    """A frame. Its slots are the variables that `names(code)` names, and then the value stack.

    After them, the innermost running frame has the exception that is being handled, if there is one.
    """

    code: CodeType
    place: tuple[object, ...]
    slots: list[object]

    @property
    def offset(self) -> int:
        return _place(self).offset


class _Place(NamedTuple):
    offset: int
    doing: str
    height: int  # the number of slots that are the frame's own
    state: int  # a paused generator's
    blocks: memory.Blocks

    def flat(self) -> tuple[object, ...]:
        return (*self[:-1], *self.blocks)


def _place(frozen: Frozen) -> _Place:
    return _Place._make((*frozen.place[:4], tuple(frozen.place[4:])))


class _Turn(NamedTuple):
    frame: FrameType
    offset: int
    handled: BaseException | None


_turn: _Turn | None = None


@functools.cache
def problem() -> str | None:
    """Why this interpreter's frames cannot be saved, if they cannot."""
    from . import frames_test

    return frames_test.problem()


def running(frame: FrameType) -> list[FrameType]:
    """The frames from the thread's outermost one to `frame`, without those of a rebuild or of the shim."""
    found = []
    each: FrameType | None = frame
    while each is not None and each.f_code is not _run_to_end.__code__:
        if each.f_globals is not globals() and each.f_globals.get("__name__") != "rngckpt_source":
            found.append(each)
        each = each.f_back
    return found[::-1]


def variables(frame: FrameType) -> list[object]:
    """The named slots of a running frame. Unlike f_locals, this leaves no copy in the frame."""
    return [memory.read(frame, index) for index in range(len(names(frame.f_code)))]


def assign(frame: FrameType, index: int, value: object) -> None:
    """Sets a named slot of a running frame. A slot that holds a cell takes only a cell."""
    if not 0 <= index < len(names(frame.f_code)):
        raise IndexError(f"{frame.f_code.co_name} has no variable number {index}")
    if value is NULL or (_holds_cell(frame, index) and type(value) is not CellType):
        raise ValueError(f"{names(frame.f_code)[index]} in {frame.f_code.co_name} cannot be set to {type(value)}")
    _replace(frame, index, value)


def _holds_cell(frame: FrameType, index: int) -> bool:
    code = frame.f_code
    is_shared = names(code)[index] in code.co_cellvars + code.co_freevars
    return is_shared and type(memory.read(frame, index)) is CellType


def _replace(frame: FrameType, index: int, value: object) -> object:
    old = memory.exchange(frame, index, value)
    if memory.is_lent(frame, old):
        memory.keep_forever(old)
    return old


def at_next_turn(frames: list[FrameType], callback: Callable[[list[FrameType]], bool]) -> Callable[[], None]:
    """Calls `callback` at each turn of a loop around the calls that `frames` are making, until it returns True.

    It is given the running frames, down to the one whose loop turns. The result cancels, and so does another call.
    """

    def on_turn(frame: FrameType, offset: int) -> None:
        global _turn
        _turn, is_done = _Turn(frame, offset, sys.exc_info()[1]), True
        try:
            is_done = callback(running(frame))
        finally:
            _turn = None
            if is_done:
                cancel()

    loops = {frame: heads for frame in frames if (heads := loops_around(frame.f_code, frame.f_lasti))}
    cancel = hooks.at_turns(loops, on_turn)
    return cancel


def _this_turn(stack: list[FrameType]) -> _Turn:
    if _turn is None or not stack or _turn.frame is not stack[-1]:
        raise RuntimeError("these frames are not at a loop's turn")
    return _turn


def _places(stack: list[FrameType]) -> list[_Place]:
    turn, places = _this_turn(stack), []
    for frame, callee in zip(stack, [*stack[1:], None]):
        step = step_at(frame.f_code, frame.f_lasti if callee else turn.offset)
        doing, depth = _waiting(frame, step, callee) if callee else (_TURNING, step.before)
        if not frame.f_code.co_flags & inspect.CO_OPTIMIZED and memory.namespace(frame).value != id(frame.f_globals):
            doing = _APART
        places.append(_Place(step.offset, doing, len(names(frame.f_code)) + depth, 0, memory.blocks(frame)))
    return places


def _waiting(frame: FrameType, step: Step, callee: FrameType) -> tuple[str, int]:
    """How a frame waits for the next one, and how much of its value stack outlasts that."""
    bottom = len(names(frame.f_code))

    def advances(depth: int) -> bool:
        return _leads_to(_advanced(step, [memory.read(frame, bottom + index) for index in range(depth)]), callee)

    if step.name == "FOR_ITER" or step.name in DELEGATIONS:
        depth = step.before - (step.name in DELEGATIONS)
        return _ADVANCING if advances(depth) else _ENTANGLED, depth
    if step.name not in CALLS:
        has_result = not step.name.startswith(("STORE_", "DELETE_", "POP_"))
        return _ENTANGLED, max(min(step.before, step.after) - has_result, 0)
    depth = step.after - 1
    if callee.f_back is not frame or not memory.is_called_from_c(callee):
        return _CALLING, depth
    function = memory.read(frame, bottom + depth)
    if function is NULL:
        function = memory.read(frame, bottom + depth + 1)
    if step.name != "CALL_FUNCTION_EX" and any(function is each for each in _ADVANCERS) and advances(step.before):
        return _ADVANCING, step.before
    return _CALLING if not _is_generator(callee.f_code) and _only_passes_on(function) else _ENTANGLED, depth


_ADVANCERS = (next, GeneratorType.send, GeneratorType.__next__)


def _is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR)


def _method_code(of: object, name: str) -> object:
    return getattr(inspect.getattr_static(type(of), name, None), "__code__", None)


def _source(iterator: object) -> object:
    while type(iterator) is enumerate:
        iterator = iterator.__reduce__()[1][0]
    return iterator


def _advanced(step: Step, stack: list[object]) -> object:
    """The iterator that `step` asks for an item, given the value stack with the step's operands."""
    if step.name in CALLS:
        return _source([operand for operand in stack[step.after - 1 :] if operand is not NULL][1])
    return _source(stack[-1])


def _leads_to(iterator: object, callee: FrameType) -> bool:
    """Whether asking `iterator` for an item does nothing before it enters `callee`. A zip may have done more."""
    if type(iterator) is GeneratorType:
        return iterator.gi_frame is callee
    return _method_code(iterator, "__next__") is callee.f_code


def _only_passes_on(function: object) -> bool:
    """Whether calling `function` leaves nothing to do in C once the Python code under it has returned."""
    if isinstance(function, type):
        return isinstance(inspect.getattr_static(function, "__init__"), FunctionType)
    return (
        not callable(function)  # for the time of the call, a bound method has put its object in its own place
        or function is exec
        or isinstance(function, (FunctionType, MethodType, functools.partial))
        or _method_code(function, "__call__") is not None
        or hasattr(function, "__wrapped__")
    )


def _frozen(frame: FrameType, place: _Place) -> Frozen:
    return Frozen(frame.f_code, place.flat(), [memory.read(frame, index) for index in range(place.height)])


def freeze(stack: list[FrameType]) -> list[Frozen]:
    """The frames that `at_next_turn` gave to its callback, which is still running."""
    frozen = [_frozen(frame, place) for frame, place in zip(stack, _places(stack))]
    if (handled := _this_turn(stack).handled) is not None:
        frozen[-1].slots.append(handled)
    return frozen


def fits(stack: list[FrameType], frozen: list[Frozen]) -> bool:
    """Whether the running frames have the same code and places as the frozen ones."""
    live = [(frame.f_code, place.flat()) for frame, place in zip(stack, _places(stack))]
    return live == [(each.code, tuple(each.place)) for each in frozen]


def is_advancing(frozen: Frozen) -> bool:
    """Whether it waits for an iterator, which the interpreter holds where `overwrite` cannot replace it."""
    return _place(frozen).doing == _ADVANCING


def _unfit_slots(frozen: Frozen) -> str | None:
    """The interpreter trusts that a cell is a cell and a loop's iterator an iterator, and crashes if not."""
    code, place, slots = frozen.code, _place(frozen), frozen.slots
    if len(slots) < place.height:
        return f"{code.co_name} has {len(slots)} values, and needs {place.height}"
    for index in cells(code):
        if type(slots[index]) is not CellType:
            return f"the variable {names(code)[index]} in {code.co_name} is not a cell"
    for head in loops_around(code, place.offset) if place.offset >= 0 else ():
        step = step_at(code, head)
        index = len(names(code)) + step.before - 1
        if step.name == "FOR_ITER" and index < place.height and not hasattr(type(slots[index]), "__next__"):
            return f"a loop in {code.co_name} has a {type(slots[index]).__name__} in place of its iterator"
    return None


def _handled(innermost: Frozen) -> object:
    return next(iter(innermost.slots[_place(innermost).height :]), None)


def _operand_count(frozen: Frozen) -> int:
    """How many of a waiting frame's last slots are in use by the instruction that is under way."""
    place = _place(frozen)
    step = step_at(frozen.code, place.offset)
    if step.name in CALLS:
        return place.height - len(names(frozen.code)) - (step.after - 1)
    return int(place.doing != _TURNING and (step.name == "FOR_ITER" or step.name in DELEGATIONS))


def _held_in_c(frozen: Frozen) -> list[int]:
    """The objects that the interpreter holds outside the slots, and would go on with."""
    height = _place(frozen).height
    operands = frozen.slots[height - _operand_count(frozen) : height]
    return [id(_being_initialized(frozen)), *(id(each) for each in operands if hasattr(type(each), "__next__"))]


def overwrite(stack: list[FrameType], frozen: list[Frozen]) -> None:
    """Gives the running frames the slots of frozen ones that fit them. After a ValueError, nothing has changed.

    An iterator that is being advanced, and an object whose __init__ is running, must be the live ones.
    """
    if not fits(stack, frozen):
        raise ValueError("the saved frames are at other places than the running ones")
    if reason := next(filter(None, map(_unfit_slots, frozen)), None):
        raise ValueError(reason)
    old = freeze(stack)  # which also keeps finalizers from running before all the frames are whole
    for live, each in zip(old, frozen):
        if _held_in_c(live) != _held_in_c(each):
            raise ValueError(f"an object that {each.code.co_name} is using was not restored in place")
    for frame, each in zip(stack, frozen):
        for index in range(_place(each).height - _operand_count(each)):
            if each.slots[index] is not memory.read(frame, index):
                _replace(frame, index, each.slots[index])
    if (handled := _handled(frozen[-1])) is not None:
        memory.set_handled(handled)


def cannot_rebuild(frozen: list[Frozen]) -> str | None:
    """Why `rebuild` cannot call these frames anew, if it cannot. Only their code and places are looked at."""
    if threading.current_thread() is not threading.main_thread():
        return "the loop does not run in the main thread"
    for each, callee in zip(frozen, [*frozen[1:], None]):
        name, doing = each.code.co_name, _place(each).doing
        if each.code.co_flags & _ASYNCHRONOUS:
            return f"{name} is asynchronous"
        if doing == _APART:
            return f"{name} runs in a namespace of its own"
        if callee and doing == _ENTANGLED:
            return f"{name} reaches {callee.code.co_name} through compiled code, whose progress cannot be saved"
    return None


def rebuild(stack: list[FrameType], frozen: list[Frozen], scopes: list[Scope], ready: Callable[[], None]) -> NoReturn:
    """Calls the frozen frames anew, each with its scope for its globals, and ends the process when they have ended.

    `ready` is called just before the innermost frame goes on. The frames that are running now, our callers' too, never
    run again, and let go of their variables. The lists of slots are emptied. A generator whose frame is among the
    frozen ones is in its caller's slots, and must be one from `blank_generator`. A ValueError changes nothing.
    """
    _this_turn(stack)
    if reason := cannot_rebuild(frozen) or next(filter(None, map(_unfit_slots, frozen)), None):
        raise ValueError(reason)
    for each, callee in zip(frozen, frozen[1:]):
        if (place := _place(each)).doing == _ADVANCING:
            iterator = _advanced(step_at(each.code, place.offset), each.slots[len(names(each.code)) : place.height])
            if _is_generator(callee.code):
                _check_generator(iterator, callee.code)
            elif _entry(iterator) != callee.code:
                raise ValueError(f"the iterator in {each.code.co_name} does not lead to {callee.code.co_name}")
    if len(scopes) != len(frozen):
        raise ValueError(f"{len(frozen)} frames cannot run in {len(scopes)} scopes")
    sys.call_tracing(_run_to_end, (list(zip(frozen, scopes)), ready, sys._getframe(1)))
    raise AssertionError("the process has ended")


def _run_to_end(chain: list[tuple[Frozen, Scope]], ready: Callable[[], None], caller: FrameType) -> None:
    global _turn
    _turn = None
    hooks.unhook()
    memory.set_handled(None)
    _abandon(running(caller))
    error = None
    try:
        revive(chain, ready)
    except BaseException as raised:
        error = raised
    status = _report(error)
    del error
    memory.call_api("Py_Exit", status)


def _abandon(frames: list[FrameType]) -> None:
    """Empties the variables of frames that never run again, or a file that one holds would never be flushed.

    Their value stacks and their generators stay, so that no `finally` runs in a generator.
    """
    old = []
    for frame in reversed(frames):
        for index in range(len(names(frame.f_code))):
            old.append(_replace(frame, index, CellType() if _holds_cell(frame, index) else None))
            if type(old[-1]) is GeneratorType:
                memory.keep_forever(old[-1])


def _report(error: BaseException | None) -> int:
    """Does what the interpreter does with the exception that ends a program. Returns the exit status."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 0xFF
        with contextlib.suppress(Exception):
            print(error.code, file=sys.stderr)
        return 1
    trace = error.__traceback__ = _without_our_frames(error.__traceback__)
    vars(sys).update(last_type=type(error), last_value=error, last_traceback=trace)
    if VERSION >= (3, 12):
        vars(sys).update(last_exc=error)
    try:
        sys.excepthook(type(error), error, trace)
    except SystemExit as stop:
        return _report(stop)
    except BaseException as second:
        for each in second, error:
            sys.__excepthook__(type(each), each, each.__traceback__)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    entries = []
    while trace is not None:
        if trace.tb_frame.f_globals is not globals():
            entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        entry.tb_next, trace = trace, entry
    return trace


def revive(chain: list[tuple[Frozen, Scope]], ready: Callable[[], None]) -> object:
    """Calls the first frame of `chain`, which calls the others, and returns its result. Uses the chain up."""
    code, scope = chain[0][0].code, chain[0][1]
    made = _being_initialized(chain[0][0])
    _expect(code, chain, ready)
    result = _call_blank(code, scope)
    return made if result is None else result


def _being_initialized(frozen: Frozen) -> object:
    """The object whose __init__ this frame is, or None. The call of its class returns it."""
    code = frozen.code
    if not code.co_argcount and not code.co_flags & inspect.CO_VARARGS:
        return None
    name = code.co_varnames[0 if code.co_argcount else code.co_kwonlyargcount]
    first = dict(zip(names(code), frozen.slots))[name]
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if name in code.co_cellvars:
            first = cast(CellType, first).cell_contents
        if not code.co_argcount:
            first = cast("Sequence[object]", first)[0]
    return first if _method_code(first, "__init__") == code else None


def _expect(code: CodeType, chain: list[tuple[Frozen, Scope]], ready: Callable[[], None]) -> None:
    """When `code` is next entered, makes its frame the first one of `chain`."""

    def take_over(frame: FrameType) -> None:
        frozen, _ = chain.pop(0)
        place = _place(frozen)
        slots, step = frozen.slots[: place.height], step_at(code, place.offset)
        if place.doing == _CALLING:
            slots += _operands(step, lambda *_: revive(chain, ready))
        elif place.doing == _ADVANCING:
            iterator = _advanced(step, slots[len(names(code)) :])
            if type(iterator) is GeneratorType:
                _reset(iterator)
            _expect(_entry(iterator), chain, ready)
            # A new generator can only be sent None.
            if step.name in DELEGATIONS:
                slots.append(None)
            elif step.name in CALLS and slots[-3:][0] is GeneratorType.send:
                slots[-1] = None
        memory.move(frame, place.offset, place.blocks, slots)
        handled = None if chain else _handled(frozen)
        frozen.slots.clear()
        if not chain:
            memory.set_handled(handled)
            ready()

    hooks.at_start(code, take_over)


def _entry(iterator: object) -> CodeType:
    return iterator.gi_code if type(iterator) is GeneratorType else cast(CodeType, _method_code(iterator, "__next__"))


def _operands(call: Step, function: Callable[..., object]) -> list[object]:
    """What makes the instruction `call` call `function`."""
    if VERSION >= (3, 13):
        operands: list[object] = [function, NULL]
    else:
        operands = [NULL, function] if VERSION >= (3, 11) or call.name == "CALL_METHOD" else [function]
    missing = call.before - (call.after - 1) - len(operands)
    if call.name == "CALL_FUNCTION_EX":
        return [*operands, (), {}][: len(operands) + missing]
    return operands + [()] * missing  # the last one may have to be the names of the keyword arguments


def _call_blank(code: CodeType, scope: Scope) -> object:
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return eval(code, scope)
    function = FunctionType(code, scope, closure=tuple(CellType() for _ in code.co_freevars))
    keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    return function(*[None] * code.co_argcount, **dict.fromkeys(keywords))


def freeze_generator(generator: Generator) -> Frozen | None:
    """A generator that is new or suspended, or None for one that has finished."""
    if generator.gi_running:
        raise ValueError(f"the generator {generator.__qualname__} is running")
    frame: FrameType | None = generator.gi_frame
    if frame is None:
        return None
    place = _Place(frame.f_lasti, _PAUSED, memory.height(frame), memory.state(generator).value, memory.blocks(frame))
    return _frozen(frame, place)


def blank_generator(code: CodeType, scope: Scope) -> Generator:
    """A new generator, for `fill_generator` or `rebuild`."""
    if not _is_generator(code):
        raise ValueError(f"{code.co_name} is not a generator")
    return cast("Generator", _call_blank(code, scope))


def _check_generator(generator: object, code: CodeType) -> FrameType:
    if type(generator) is not GeneratorType or generator.gi_code != code:
        raise ValueError(f"a {type(generator).__name__} is not a generator of {code.co_name}")
    if generator.gi_running or generator.gi_frame is None:
        raise ValueError(f"the generator {code.co_name} is running or has finished")
    return generator.gi_frame


def fill_generator(generator: Generator, frozen: Frozen) -> None:
    """Makes a new or suspended generator go on from `frozen`. None of its `finally` blocks runs."""
    frame, place = _check_generator(generator, frozen.code), _place(frozen)
    if reason := _unfit_slots(frozen) if place.doing == _PAUSED else f"{frozen.code.co_name} was saved while running":
        raise ValueError(reason)
    old = memory.move(frame, place.offset, place.blocks, frozen.slots[: place.height])
    memory.state(generator).value = place.state
    memory.forget_locals(frame)
    del old  # finalizers find the generator whole


def _reset(generator: Generator) -> None:
    if blank := freeze_generator(blank_generator(generator.gi_code, {})):
        fill_generator(generator, blank)


def disarm(generator: Generator) -> None:
    """Finishes a generator that is not running, without running its `finally` blocks."""
    if generator.gi_frame is not None:
        _reset(generator)
        generator.close()
