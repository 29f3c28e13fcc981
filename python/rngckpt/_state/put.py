"""Changes an object without running any code of its class. ABSENT as a value removes the part."""

from __future__ import annotations

import contextlib
import ctypes
import types
from typing import Any

from .describe import DICTS
from .graph import CLASS, DICT, Key, layout

ABSENT: Any = object()


def attribute(owner: object, name: str, value: object) -> None:
    base = type if isinstance(owner, type) else object
    if value is not ABSENT:
        base.__setattr__(owner, name, value)
        return
    with contextlib.suppress(AttributeError, ValueError):
        base.__delattr__(owner, name)


def _set_dictionary(thing: object, value: object) -> None:
    """In Python 3.13 the generic call leaves an instance's inline values in use. It serves only classes in C."""
    setters = (vars(each).get("__dict__") for each in type(thing).__mro__)
    if setter := next((each for each in setters if type(each) is types.GetSetDescriptorType), None):
        with contextlib.suppress(AttributeError):
            return setter.__set__(thing, value)
    ctypes.pythonapi.PyObject_GenericSetDict(ctypes.py_object(thing), ctypes.py_object(value), None)


def own_part(thing: object, key: Key, value: object) -> None:
    if key == CLASS:
        object.__dict__["__class__"].__set__(thing, value)
    elif key == DICT:
        _set_dictionary(thing, value)
    elif value is ABSENT:
        layout(type(thing))[1][key].__delete__(thing)
    else:
        layout(type(thing))[1][key].__set__(thing, value)


def item(thing: object, key: object, value: object) -> None:
    base: Any = layout(type(thing))[0]
    if value is ABSENT:
        base.pop(thing, key, None)
    else:
        base.__setitem__(thing, key, value)


def items(thing: Any, new: list[Any]) -> None:
    base: Any = layout(type(thing))[0]
    base.clear(thing)
    if base in DICTS:
        for key, value in new:
            base.__setitem__(thing, key, value)
    else:
        base.extend(thing, new)
