"""The one way in which we change a framework's behaviour.

A function is replaced by a dispatcher, on the class, module or object that holds it. The dispatcher calls the wrappers
that are meant for every call, and those that are meant for its first argument. So other objects see nothing, and a
patched one pickles and copies as before.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import types
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple, TypeVar, cast

from .errors import warn
from .guard import Guard
from .risks import Reason

Function = Callable[..., Any]
Value = TypeVar("Value")

_EVERY_CALL = object()  # in place of a first argument
_ABSENT = object()


def pickled_as(value: object) -> tuple[object, ...]:
    """For the `__reduce__` of a stand-in: its pickle or copy is that of `value`, and loads without rngckpt."""
    return operator.getitem, ([value], 0)


def assign_item(mapping: MutableMapping[str, Value], key: str, value: Value, undo: contextlib.ExitStack) -> None:
    if key in mapping:
        undo.callback(mapping.update, {key: mapping[key]})
    else:
        undo.callback(mapping.pop, key, None)
    mapping[key] = value


class _Chain:
    """The wrappers of one function for one subject. Only the means to undo them keep it alive."""

    def __init__(self, subject: object, bound: bool) -> None:
        self.subject, self.bound = subject, bound
        self.wrappers: list[Function] = []

    def run(self, function: Function, /, *args: object, **kwargs: object) -> object:
        if self.bound:
            function, args = types.MethodType(function, args[0]), args[1:]
        for wrapper in self.wrappers:
            function = functools.partial(wrapper, function)
        return function(*args, **kwargs)


class _Chains(weakref.WeakValueDictionary[int, _Chain]):
    def __reduce__(self) -> tuple[object, ...]:  # cloudpickle stores a script's classes by value, dispatchers included
        return dict, ()


class _StandIn(functools.partial[Any]):
    """A dispatcher in an object's own dictionary. It has the attributes and the pickle of the function it covers."""

    def __getattr__(self, name: str) -> object:
        return getattr(unpatched(self), name)

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as(unpatched(self))


class _Place(NamedTuple):
    home: int
    chains: _Chains
    original: object  # as the home's dictionary had it


_lock = threading.RLock()
_places: weakref.WeakKeyDictionary[Function, _Place] = weakref.WeakKeyDictionary()


def unpatched(function: object) -> object:
    return cast(Any, function.func).__wrapped__ if isinstance(function, _StandIn) else function


def _put(home: object, name: str, value: object) -> None:
    """An object's own __setattr__ is the program's code."""
    if isinstance(home, type):
        delattr(home, name) if value is _ABSENT else setattr(home, name, value)
    elif value is _ABSENT:
        del vars(home)[name]
    else:
        vars(home)[name] = value


def _dispatcher(home: object, name: str) -> Function:
    """The one that is `home.name`, made if need be."""
    function: Function = getattr(home, name)
    place = _places.get(function) if isinstance(function, (types.FunctionType, _StandIn)) else None
    if place and place.home == id(home):
        return function
    chains, original, every_call = _Chains(), vars(home).get(name, _ABSENT), id(_EVERY_CALL)
    is_shared = isinstance(home, (type, types.ModuleType))

    @functools.wraps(function, updated=functools.WRAPPER_UPDATES if is_shared else ())
    def dispatch(*args: object, **kwargs: object) -> object:
        call = function
        for chain in (chains.get(every_call), chains.get(id(args[0])) if args else None):
            call = functools.partial(chain.run, call) if chain else call
        return call(*args, **kwargs)

    dispatcher: Function = dispatch if is_shared else _StandIn(dispatch)
    _places[dispatcher] = _Place(id(home), chains, original)
    _put(home, name, staticmethod(dispatcher) if isinstance(original, staticmethod) else dispatcher)
    return dispatcher


def _patch(
    home: object, name: str, wrapper: Function, subject: object = _EVERY_CALL, bound: bool = False
) -> Callable[[], None]:
    """Return the function that undoes it. The patch also ends when that function is freed."""
    with _lock:
        dispatcher = _dispatcher(home, name)
        _, chains, original = _places[dispatcher]
        chain = chains.setdefault(id(subject), _Chain(subject, bound))
        chain.wrappers.append(wrapper)

    def undo() -> None:
        with _lock:
            chain.wrappers.remove(wrapper)
            if not chain.wrappers:
                del chains[id(subject)]
            if not chains and getattr(home, name, None) is dispatcher:
                _put(home, name, original)

    return undo


class Patches(contextlib.ExitStack):
    """Patches last until `close`, or until this object is freed. `guard` covers every wrapper.

    Wrappers are passed over once rng-ckpt is off, unless they are wanted `always`.
    """

    def __init__(self, guard: Guard, always: bool = False) -> None:
        super().__init__()
        self.guard = guard
        self._run = guard.always if always else guard.around

    def wrap(
        self, owner: object, name: str, wrapper: Function, subject: object = None, home: type | None = None
    ) -> None:
        """`wrapper` gets the original, then its arguments. A module's function is wrapped for every call.

        For a static method or a module's function, `subject` is the first argument of the calls to wrap. `home` is a
        base class whose method is meant, although the owner's class overrides it.
        """
        guarded, present = functools.partial(self._run, wrapper), getattr(owner, name)
        homes = [owner] if isinstance(owner, types.ModuleType) else type(owner).__mro__
        function = getattr(home, name) if home else getattr(present, "__func__", None) if subject is None else present
        holder = home or next((each for each in homes if name in vars(each)), None)
        if isinstance(function, types.FunctionType) and function is getattr(holder, name, None):
            self.callback(_patch(holder, name, guarded, owner if subject is None else subject, subject is None))
        else:
            self.callback(_patch(owner, name, guarded))

    def observe(self, owner: object, name: str, before: Function | None = None, after: Function | None = None) -> None:
        def observed(original: Function, *args: object, **kwargs: object) -> object:
            if before:
                before()
            result = original(*args, **kwargs)
            if after:
                after()
            return result

        self.wrap(owner, name, observed)

    def skip(self, owner: object, name: str, result: object = None) -> None:
        self.wrap(owner, name, lambda *_, **__: result)


class _Lasting:
    @classmethod
    def on_fault(cls) -> None:
        warn(f"a resume of this run is not exact: {Reason.INTERNAL(str(cls.guard.fault))}")

    guard: Guard


_Lasting.guard = Guard(_Lasting.on_fault)


@functools.cache
def wrap_class(cls: object, name: str, wrapper: Function) -> Callable[[], None]:
    """For a call that comes before any hook could name its object. It lasts, and a fault in it costs a warning."""
    return _patch(cls, name, functools.partial(_Lasting.guard.always, wrapper))


class _Attachment:
    """Keeps a value alive on a framework's object, and stays out of that object's pickles and copies."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as(None)


def attached(owner: object, make: Callable[[], Value]) -> Value:
    """What `make` returned the first time that it was called for `owner`."""
    if vars(owner).get("rng_ckpt") is None:
        vars(owner)["rng_ckpt"] = _Attachment(make())
    return cast(Value, vars(owner)["rng_ckpt"].value)
