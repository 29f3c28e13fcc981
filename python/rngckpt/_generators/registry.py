"""The generators and other stateful objects that the program has registered."""

from __future__ import annotations

from typing import Any

from .._base import tree
from .._base.errors import Code, Error, failing_to
from .._base.guard import theirs
from .._native.context import State, States
from . import kinds

RESERVED_PREFIX = "rngckpt."

registered: dict[str, Any] = {}


def has_own_state(thing: object) -> bool:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))


def own_state(thing: Any) -> State:
    return tree.KIND, tree.encode(theirs(thing.state_dict))


def load_own_state(thing: Any, data: bytes) -> None:
    state = tree.decode(data)
    if tree.lacks_factories(data):
        tree.adopt_factories(state, theirs(thing.state_dict))
    theirs(thing.load_state_dict, state)


def add(name: str, thing: object) -> None:
    if not isinstance(name, str) or not name.isprintable() or not 1 <= len(name.encode()) <= 255:
        raise Error(f"cannot register under {name!r}: a name is 1 to 255 bytes of printable text")
    if name in kinds.GLOBAL_NAMES or name.startswith(RESERVED_PREFIX):
        raise Error(f'the name "{name}" is rng-ckpt\'s own; choose another')
    if registered.get(name, thing) is not thing:
        raise Error(f'"{name}" is registered already; choose another name')
    if not (kinds.kind_of(thing) or has_own_state(thing)):
        raise Error(
            f'cannot register "{name}": a {type(thing).__name__} is no generator of random, NumPy or torch that has a '
            "state, and has no state_dict and load_state_dict"
        )
    registered[name] = thing


def read() -> States:
    states = {}
    for name, thing in registered.items():
        with failing_to(f'read "{name}"'):
            states[name] = kinds.read(thing) if kinds.kind_of(thing) else own_state(thing)
    return states


def write(states: States) -> None:
    """Objects with a state of their own come first, since loading it may draw from the generators."""
    for name, thing in sorted(registered.items(), key=lambda item: bool(kinds.kind_of(item[1]))):
        if name not in states:
            raise Error(f'"{name}" is registered, but is not in the checkpoint', Code.GENERATOR)
        with failing_to(f'restore "{name}"'):
            if kinds.kind_of(thing):
                kinds.write(thing, states[name])
            elif states[name][0] == tree.KIND:
                load_own_state(thing, states[name][1])
            else:
                raise Error(f"it was saved as {states[name][0]}, but is now a {type(thing).__name__}")
