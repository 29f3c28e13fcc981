"""Gets control inside a frame: at a loop's turn, or at the frame's first line.

From 3.12 on, sys.monitoring watches single code objects, and disturbs no other tool. Before that, a thread has one
trace function, which we borrow, and whose owner still gets its events. One hook is set at a time.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TYPE_CHECKING

from .frames_code import DELEGATIONS, step_at
from .frames_memory import forget_locals

if TYPE_CHECKING:
    from _typeshed import TraceFunction

    Loops = dict[FrameType, frozenset[int]]  # the first instructions of the loops to watch
    OnTurn = Callable[[FrameType, int], None]
    OnStart = Callable[[FrameType], None]

_undo: list[Callable[[], object]] = []


def unhook() -> None:
    while _undo:
        _undo.pop()()


def _begin() -> Callable[[], None]:
    """Ends the last hook. Returns what ends the next one, and no later one."""
    unhook()
    is_set = [True]
    _undo.append(is_set.clear)
    return lambda: unhook() if is_set else None


os.register_at_fork(after_in_child=unhook)

if sys.version_info >= (3, 12):
    _events = sys.monitoring.events
    _UNASSIGNED_TOOLS = (4, 3)

    def _monitor(codes: list[CodeType], callbacks: dict[int, Callable[..., None]]) -> None:
        tool = next((tool for tool in _UNASSIGNED_TOOLS if sys.monitoring.get_tool(tool) is None), None)
        if tool is None:
            raise RuntimeError("other tools have taken all of sys.monitoring's ids")

        def undo() -> None:
            for code in codes:
                sys.monitoring.set_local_events(tool, code, 0)
            for event in callbacks:
                sys.monitoring.register_callback(tool, event, None)
            sys.monitoring.free_tool_id(tool)

        sys.monitoring.use_tool_id(tool, "rng-ckpt")
        _undo.append(undo)
        for event, callback in callbacks.items():
            sys.monitoring.register_callback(tool, event, callback)
        for code in codes:
            sys.monitoring.set_local_events(tool, code, sum(callbacks))

    def _watch_turns(loops: Loops, on_turn: OnTurn) -> None:
        def jumped(_code: CodeType, source: int, target: int) -> None:
            if target <= source and target in loops.get(sys._getframe(1), ()):
                on_turn(sys._getframe(1), target)

        def returned(*_: object) -> None:
            if loops.pop(sys._getframe(1), None) and not loops:
                unhook()

        _monitor([frame.f_code for frame in loops], {_events.JUMP: jumped, _events.PY_RETURN: returned})

    def _watch_start(code: CodeType, on_start: OnStart) -> None:
        thread = threading.get_ident()

        def at_line(*_: object) -> None:
            if threading.get_ident() == thread:
                unhook()
                on_start(sys._getframe(1))

        # Without PY_START, a function of one line has no LINE event from 3.13 on.
        _monitor([code], {_events.PY_START: lambda *_: None, _events.LINE: at_line})

    def _watch_instructions(frame: FrameType, on_instruction: Callable[[int], None]) -> None:
        def at_instruction(_code: CodeType, offset: int) -> None:
            if sys._getframe(1) is frame:
                on_instruction(offset)

        _monitor([frame.f_code], {_events.INSTRUCTION: at_instruction})

else:

    class _Tracer:
        """Stands in for the thread's trace function, and for those of the frames that it is told to follow."""

        def __init__(self, on_event: Callable[[FrameType, str], None], start: CodeType | None = None) -> None:
            self._on_event, self._start = on_event, start
            self._thread = threading.get_ident()
            self._theirs = sys.gettrace()
            self._followed: dict[FrameType, tuple[TraceFunction | None, bool]] = {}
            # getattr(frame, "call", None) declines each new frame, and has no bytecode for torch.compile to compile.
            self._ours: TraceFunction = self._called if self._theirs or start else getattr
            _undo.append(self._end)
            sys.settrace(self._ours)

        def follow(self, frame: FrameType) -> None:
            self._followed[frame] = frame.f_trace, frame.f_trace_opcodes
            frame.f_trace, frame.f_trace_opcodes = self._traced, self._start is None
            forget_locals(frame)  # tracing would update a dictionary that the script has from locals()

        def leave(self, frame: FrameType) -> None:
            theirs, frame.f_trace_opcodes = self._followed.pop(frame)
            if frame.f_trace == self._traced:
                frame.f_trace = theirs

        def _end(self) -> None:
            for frame in list(self._followed):
                self.leave(frame)
            if sys.gettrace() is self._ours and threading.get_ident() == self._thread:
                sys.settrace(self._theirs)

        def _pass_on(self, theirs: TraceFunction | None, frame: FrameType, event: str, argument: object) -> None:
            """Calls their function, which may set the thread's trace function or the frame's."""
            if theirs and self._theirs:
                frame.f_trace = theirs(frame, event, argument) or frame.f_trace
                if sys.gettrace() is not self._ours:
                    self._theirs = sys.gettrace()
                    sys.settrace(self._ours)
            if frame in self._followed and frame.f_trace != self._traced:
                self._followed[frame] = frame.f_trace, self._followed[frame][1]
                frame.f_trace = self._traced

        def _called(self, frame: FrameType, event: str, argument: object) -> None:
            self._pass_on(self._theirs, frame, event, argument)
            if frame.f_code is self._start:
                self.follow(frame)

        def _traced(self, frame: FrameType, event: str, argument: object) -> None:
            theirs, wants_opcodes = self._followed.get(frame, (None, False))
            is_theirs = theirs is not None and self._start is None and (wants_opcodes or event != "opcode")
            if is_theirs:
                self._pass_on(theirs, frame, event, argument)
            self._on_event(frame, event)
            if not is_theirs or event == "opcode":  # a debugger may have changed a variable
                forget_locals(frame)

    def _watch_turns(loops: Loops, on_turn: OnTurn) -> None:
        last = {frame: frame.f_lasti for frame in loops}

        def on_event(frame: FrameType, event: str) -> None:
            if frame not in last:
                return
            if event == "opcode":
                source, last[frame] = last[frame], frame.f_lasti
                if frame.f_lasti <= source and frame.f_lasti in loops[frame]:
                    on_turn(frame, frame.f_lasti)
            elif event == "return" and not _is_yielding(frame):
                del loops[frame], last[frame]
                tracer.leave(frame)
                if not loops:
                    unhook()

        tracer = _Tracer(on_event)
        _undo.append(last.clear)
        for frame in loops:
            tracer.follow(frame)

    def _is_yielding(frame: FrameType) -> bool:
        # In a `yield from`, the offset is put back by one instruction.
        this, then = (step_at(frame.f_code, frame.f_lasti + ahead).name for ahead in (0, 2))
        return this == "YIELD_VALUE" or then in DELEGATIONS

    def _watch_start(code: CodeType, on_start: OnStart) -> None:
        def on_event(frame: FrameType, event: str) -> None:
            if event == "line":
                unhook()
                on_start(frame)

        _Tracer(on_event, code)

    def _watch_instructions(frame: FrameType, on_instruction: Callable[[int], None]) -> None:
        _Tracer(lambda _, event: on_instruction(frame.f_lasti) if event == "opcode" else None).follow(frame)
        on_instruction(frame.f_lasti)  # a trace function is past the jump already


def _raise_in(frame: FrameType, error: BaseException) -> None:
    """Raises at the next instruction that does something. The compiler leaves jumps and NOPs out of `try` blocks."""

    def on_instruction(offset: int) -> None:
        if step_at(frame.f_code, offset).name != "NOP":
            unhook()
            raise errors.pop()

    errors = [error]
    _begin()
    _watch_instructions(frame, on_instruction)


def at_turns(loops: Loops, on_turn: OnTurn) -> Callable[[], None]:
    """Calls `on_turn` whenever one of the loops turns, until the result is called or the frames have returned."""

    def turned(frame: FrameType, offset: int) -> None:
        try:
            on_turn(frame, offset)
        except BaseException as error:
            _raise_in(frame, error)

    cancel = _begin()
    if loops:
        _undo.append(loops.clear)
        _watch_turns(loops, turned)
    return cancel


def at_start(code: CodeType, on_start: OnStart) -> None:
    """Calls `on_start` once, before the first line of the next frame in which this thread runs `code`."""
    _begin()
    _watch_start(code, on_start)
