"""What a code object's bytecode says about its frames: the depth of the value stack, the loops, the dead variables."""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple

CALLS = frozenset({"CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX"})
DELEGATIONS = frozenset({"SEND", "YIELD_FROM"})

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_GOTOS = frozenset({"JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"})
_EXITS = frozenset({"RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS"})
_BLOCKS = frozenset({"SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH"})  # before 3.11
_GLOBAL_READS = frozenset({"LOAD_NAME", "LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS", "DELETE_NAME", "DELETE_GLOBAL"})
_GLOBAL_WRITES = frozenset({"STORE_NAME", "STORE_GLOBAL"})


class Step(NamedTuple):
    """An instruction that can be reached, together with its prefixes."""

    offset: int
    name: str
    argument: int
    operand: object  # what the argument stands for
    before: int  # the depth of the value stack
    after: int
    following: tuple[int, ...]
    handler: tuple[int, ...]  # where an exception goes, if it stays in the frame


def names(code: CodeType) -> tuple[str, ...]:
    """The names of a frame's first slots: locals, cells, free variables. The value stack follows them."""
    own = code.co_varnames + code.co_cellvars
    if sys.version_info >= (3, 11):  # an argument and its cell share a slot
        own = tuple(dict.fromkeys(own))
    return own + code.co_freevars


def cells(code: CodeType) -> range:
    """The slots that always hold a cell."""
    return range(len(code.co_varnames), len(names(code)))


def step_at(code: CodeType, offset: int) -> Step:
    """The instruction that covers `offset`. A frame's f_lasti may point past a prefix, or into an inline cache."""
    steps, offsets = _flow(code)
    return steps[offsets[max(bisect.bisect_right(offsets, offset) - 1, 0)]]


def loops_around(code: CodeType, offset: int) -> frozenset[int]:
    """The first instruction of each loop that `offset` is in."""
    start = step_at(code, offset).offset
    return frozenset(head for head, body in _loops(code).items() if start in body)


def dead(code: CodeType, offset: int) -> frozenset[str]:
    """The variables whose values at `offset` are never read: locals, or the globals of a module's own code."""
    candidates, live = _liveness(code)
    return candidates - live[step_at(code, offset).offset] if candidates else candidates


def _effect(instruction: dis.Instruction, jump: bool) -> int:
    if instruction.opname == "RETURN_GENERATOR":  # the first value that is sent
        return 1
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)


def _instructions(code: CodeType) -> dict[int, tuple[dis.Instruction, int, int]]:
    """Each instruction by the offset of its first prefix, with its prefixes' effect and the next one's offset."""
    found = {}
    instructions = list(dis.get_instructions(code))
    start = effect = 0
    for instruction, end in zip(instructions, [each.offset for each in instructions[1:]] + [-1]):
        if instruction.opname in ("EXTENDED_ARG", "PRECALL"):
            effect += _effect(instruction, False)
        else:
            found[start] = instruction, effect, end
            start, effect = end, 0
    return found


@functools.lru_cache(maxsize=256)
def _flow(code: CodeType) -> tuple[dict[int, Step], list[int]]:
    instructions = _instructions(code)
    table = getattr(dis.Bytecode(code), "exception_entries", ())
    covered = {offset: entry for entry in table for offset in range(entry.start, entry.end, 2)}
    steps: dict[int, Step] = {}
    waiting: list[tuple[int, int, tuple[int, ...]]] = [(0, int(instructions[0][0].opname == "GEN_START"), ())]
    while waiting:
        offset, depth, blocks = waiting.pop()
        if offset in steps:
            continue
        instruction, prefixes, end = instructions[offset]
        name, handler = instruction.opname, blocks[-1:]
        after = depth + prefixes + _effect(instruction, False)
        following = []
        if entry := covered.get(instruction.offset):
            handler = (entry.target,)
            waiting.append((entry.target, entry.depth + 1 + entry.lasti, ()))
        if instruction.opcode in _JUMPS and name != "END_ASYNC_FOR":  # whose target only serves monitoring
            following.append(instruction.argval)
            waiting.append((instruction.argval, depth + _effect(instruction, True), blocks))
        if name in _BLOCKS:
            blocks = (*blocks, instruction.argval)
        elif name == "POP_BLOCK":
            blocks = blocks[:-1]
        if name not in _GOTOS and name not in _EXITS:
            following.append(end)
            waiting.append((end, after, blocks))
        argument = instruction.arg or 0
        steps[offset] = Step(offset, name, argument, instruction.argval, depth, after, tuple(following), handler)
    return steps, sorted(steps)


def _sources(steps: dict[int, Step]) -> dict[int, list[int]]:
    sources: dict[int, list[int]] = {offset: [] for offset in steps}
    for step in steps.values():
        for target in step.following + step.handler:
            sources[target].append(step.offset)
    return sources


@functools.lru_cache(maxsize=256)
def _loops(code: CodeType) -> dict[int, set[int]]:
    """Each loop's instructions, by its first one.

    Offsets alone do not tell: from 3.12 on, an `except` block lies after the rest of the code and jumps back into it.
    A jump closes a loop only if every way to the jump leads through its target.
    """
    steps, _ = _flow(code)
    sources = _sources(steps)
    loops: dict[int, set[int]] = {}
    for step in steps.values():
        for head in step.following:
            if head > step.offset or steps[head].name in DELEGATIONS:
                continue
            body, waiting = {head}, [step.offset]
            while waiting:
                if (offset := waiting.pop()) not in body:
                    body.add(offset)
                    waiting += sources[offset]
            if head == 0 or 0 not in body:
                loops.setdefault(head, set()).update(body)
    return loops


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _globals_read(code: CodeType) -> set[str]:
    """The global names that `code` reads. `vars` counts only where it is given no argument."""
    instructions = [each for each, _, _ in _instructions(code).values() if each.opname != "PUSH_NULL"]
    return {
        this.argval
        for this, then in zip(instructions, instructions[1:])
        if this.opname in _GLOBAL_READS and not (this.argval == "vars" and then.opname.startswith("LOAD_"))
    }


def _accesses(step: Step, is_module: bool) -> tuple[Iterable[str], Iterable[str]]:
    """The variables that an instruction reads, and those that it writes. `del` needs a value, so it reads."""
    if is_module:
        name = (str(step.operand),)
        return name if step.name in _GLOBAL_READS else (), name if step.name in _GLOBAL_WRITES else ()
    if "_FAST" not in step.name:
        return (), ()
    variables = step.operand if isinstance(step.operand, tuple) else (str(step.operand),)
    if step.name == "STORE_FAST_LOAD_FAST":
        return set(variables[1:]) - {variables[0]}, variables[:1]
    return ((), variables) if step.name.startswith("STORE_") else (variables, ())


def _candidates(code: CodeType, is_module: bool) -> set[str]:
    """The variables that only this code's own instructions can read."""
    if not _globals_read(code).isdisjoint({"locals", "vars", "globals", "eval", "exec"}):
        return set()
    if is_module:
        elsewhere = {name for nested in _nested(code) for name in _globals_read(nested)}
        if not elsewhere.isdisjoint({"globals", "eval", "exec"}):
            return set()
        written = {str(step.operand) for step in _flow(code)[0].values() if step.name in _GLOBAL_WRITES}
        return written - elsewhere - set(names(code))
    if not code.co_flags & inspect.CO_OPTIMIZED:  # a class's body, whose names become its attributes
        return set()
    read_by_super = code.co_varnames[:1] if "__class__" in code.co_freevars else ()
    return set(code.co_varnames).difference(code.co_cellvars, code.co_freevars, read_by_super)


@functools.lru_cache(maxsize=256)
def _liveness(code: CodeType) -> tuple[frozenset[str], dict[int, frozenset[str]]]:
    is_module = code.co_name == "<module>"
    steps, offsets = _flow(code)
    sources = _sources(steps)
    live: dict[int, frozenset[str]] = dict.fromkeys(steps, frozenset())
    waiting = dict.fromkeys(offsets)
    while waiting:
        step = steps[waiting.popitem()[0]]
        read, written = _accesses(step, is_module)
        later = frozenset[str]().union(*(live[offset] for offset in step.following))
        needed = later.difference(written).union(read, *(live[offset] for offset in step.handler))
        if needed != live[step.offset]:
            live[step.offset] = needed
            waiting.update(dict.fromkeys(sources[step.offset]))
    return frozenset(_candidates(code, is_module)), live
