"""What the program has registered, and a restore of all generators that succeeds on every rank or on none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import _environment, _generators, _tree
from ._context import Context, Entry
from ._generators import States
from ._holders import Generators, has_own_state, own_state
from ._messages import Code, Error, describe

RESERVED_PREFIX = "rngckpt."

registered: dict[str, Any] = {}


def add(name: str, thing: Any) -> None:
    if not isinstance(name, str) or not name.isprintable() or not 1 <= len(name.encode()) <= 255:
        raise Error(f"cannot register under {name!r}: a name is 1 to 255 bytes of printable text")
    if name in _generators.GLOBAL_NAMES or name.startswith(RESERVED_PREFIX):
        raise Error(f'the name "{name}" is rng-ckpt\'s own; choose another')
    if registered.get(name, thing) is not thing:
        raise Error(f'"{name}" is registered already; choose another name')
    if not (_generators.kind_of(thing) or has_own_state(thing)):
        raise Error(
            f'cannot register "{name}": a {type(thing).__name__} is no generator of random, NumPy or torch that has a '
            "state, and has no state_dict and load_state_dict"
        )
    registered[name] = thing


def read(things: Mapping[str, Any]) -> States:
    states = {}
    for name, thing in things.items():
        try:
            states[name] = _generators.read(thing) if _generators.kind_of(thing) else own_state(thing)
        except Exception as error:
            raise Error(f'cannot read "{name}": {describe(error)}', Code.GENERATOR) from error
    return states


def write(things: Mapping[str, Any], states: States) -> None:
    """Objects with a state of their own come first, since loading it may draw from the generators."""
    for name, thing in sorted(things.items(), key=lambda item: bool(_generators.kind_of(item[1]))):
        if name not in states:
            raise Error(f'"{name}" is registered, but is not in the checkpoint', Code.GENERATOR)
        try:
            if _generators.kind_of(thing):
                _generators.write(thing, states[name])
            elif states[name][0] == _tree.KIND:
                thing.load_state_dict(_tree.decode(states[name][1]))
            else:
                raise Error(f"it was saved as {states[name][0]}, but is now a {type(thing).__name__}")
        except Exception as error:
            raise Error(f'cannot restore "{name}": {describe(error)}', Code.GENERATOR) from error


def capture(things: Mapping[str, Any], held: Generators) -> States:
    """All that goes into this rank's entry."""
    return {**read(things), **held.read(), _environment.NAME: _environment.read()}


def put_back(things: Mapping[str, Any], held: Generators, states: States) -> list[str]:
    """Set this rank from what `capture` gave. Return the names that nothing here answers to."""
    write(things, states)
    rest = {name: state for name, state in states.items() if name not in things}
    return held.write({name: state for name, state in rest.items() if not name.startswith(RESERVED_PREFIX)})


def snapshot(entry: Entry, things: Mapping[str, Any], held: Generators) -> States:
    """What `put_back` needs to undo `apply`."""
    _generators.process_wide(entry.states)
    return {**read(things), **held.read()}


def apply(entry: Entry, things: Mapping[str, Any], held: Generators) -> list[str]:
    """Set this rank from its entry, and return its doubts. A saved generator that is gone is one of them."""
    if entry.new_rank_seed:
        held.seed(entry.new_rank_seed)
        for name, thing in things.items():
            _generators.seed(thing, name, entry.new_rank_seed)
        return []
    doubts = _environment.doubts(entry.states.get(_environment.NAME))
    doubts += [f'"{name}" is not in the checkpoint' for name in held.held() if name not in entry.states]
    for name in put_back(things, held, entry.states):
        if name == "torch.cuda":
            doubts.append("the checkpoint was saved on a GPU, and this rank has none")
        else:
            doubts.append(f'"{name}" is in the checkpoint, but not in the program; make it before training')
    return doubts


def restore(context: Context, entry: Entry, things: Mapping[str, Any], held: Generators) -> list[str]:
    """Set every rank from its entry, or raise on every rank with nothing changed. Return this rank's doubts."""
    before: States | None = None
    doubts = []
    with context.failing_together():
        before = snapshot(entry, things, held)
        doubts = apply(entry, things, held)
    try:
        context.agree()
    except BaseException:
        if before is not None:
            put_back(things, held, before)
        raise
    return doubts
