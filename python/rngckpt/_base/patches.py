"""The one way in which we change a framework's behaviour.

A function is replaced on its class or module by a dispatcher, which calls our wrappers only if the first argument is
an object that we patched. So other objects see nothing, and the patched one pickles and copies as before.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from .errors import warn
from .guard import Guard
from .risks import Reason

Function = Callable[..., Any]


def pickled_as(value: Any) -> tuple[Any, ...]:
    """For the `__reduce__` of a stand-in: its pickle or copy is that of `value`, and loads without rngckpt."""
    return operator.getitem, ([value], 0)


def assign_item(mapping: dict[str, Any], key: str, value: Any, undo: contextlib.ExitStack) -> None:
    if key in mapping:
        undo.callback(mapping.update, {key: mapping[key]})
    else:
        undo.callback(mapping.pop, key, None)
    mapping[key] = value


class _Chain:
    """The wrappers of one function for one object. Only `Patches` keep it alive."""

    def __init__(self, subject: Any, bound: bool) -> None:
        self.subject, self.bound = subject, bound
        self.wrappers: list[Function] = []

    def run(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.bound:
            function, args = types.MethodType(function, args[0]), args[1:]
        for wrapper in self.wrappers:
            function = functools.partial(wrapper, function)
        return function(*args, **kwargs)


class _Chains(weakref.WeakValueDictionary[int, _Chain]):
    def __reduce__(self) -> Any:  # cloudpickle stores a script's classes by value, dispatchers included
        return dict, ()


class _OnInstance(functools.partial[Any]):
    """Covers a function that the program has put on the object itself."""

    def __reduce__(self) -> Any:
        return pickled_as(self.args[0])


def unpatched(function: Any) -> Any:
    while isinstance(function, _OnInstance):
        function = function.args[0]
    return function


_lock = threading.RLock()
_dispatchers: weakref.WeakKeyDictionary[Function, tuple[_Chains, Any]] = weakref.WeakKeyDictionary()


def _install(home: Any, name: str) -> Function:
    """The dispatcher that is `home.name`, made if need be."""
    function: Function = getattr(home, name)
    if function in _dispatchers:
        return function
    chains, original = _Chains(), vars(home)[name]

    @functools.wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        chain = chains.get(id(args[0])) if args else None
        return function(*args, **kwargs) if chain is None else chain.run(function, args, kwargs)

    _dispatchers[dispatch] = chains, original
    setattr(home, name, staticmethod(dispatch) if isinstance(original, staticmethod) else dispatch)
    return dispatch


def _remove(home: Any, name: str, dispatch: Function, chain: _Chain, wrapper: Function) -> None:
    with _lock:
        chains, original = _dispatchers[dispatch]
        chain.wrappers.remove(wrapper)
        if not chain.wrappers:
            del chains[id(chain.subject)]
        if not chains and getattr(home, name) is dispatch:
            setattr(home, name, original)


class Patches(contextlib.ExitStack):
    """Patches last until `close`, or until this object is freed. `guard` covers every wrapper.

    Wrappers are passed over once rng-ckpt is off, unless they are wanted `always`.
    """

    def __init__(self, guard: Guard, always: bool = False) -> None:
        super().__init__()
        self.guard = guard
        self._run = guard.always if always else guard.around

    def wrap(self, owner: Any, name: str, wrapper: Function, subject: Any = None, home: Any = None) -> None:
        """`wrapper` gets the original, then its arguments.

        For a static method or a module's function, `subject` is the first argument of the calls to wrap. `home` is a
        base class whose method is meant, although the owner's class overrides it.
        """
        guarded, present = functools.partial(self._run, wrapper), getattr(owner, name)
        homes = [owner] if isinstance(owner, types.ModuleType) else type(owner).__mro__
        function = getattr(home, name) if home else getattr(present, "__func__", None) if subject is None else present
        home = home or next((each for each in homes if name in vars(each)), None)
        if home is None or not isinstance(function, types.FunctionType) or function is not getattr(home, name):
            assign_item(vars(owner), name, _OnInstance(guarded, present), self)
            return
        with _lock:
            dispatch = _install(home, name)
            key = owner if subject is None else subject
            chain = _dispatchers[dispatch][0].setdefault(id(key), _Chain(key, subject is None))
            chain.wrappers.append(guarded)
        self.callback(_remove, home, name, dispatch, chain, guarded)

    def observe(self, owner: Any, name: str, before: Function | None = None, after: Function | None = None) -> None:
        def observed(original: Function, *args: Any, **kwargs: Any) -> Any:
            if before:
                before()
            result = original(*args, **kwargs)
            if after:
                after()
            return result

        self.wrap(owner, name, observed)

    def skip(self, owner: Any, name: str, result: Any = None) -> None:
        self.wrap(owner, name, lambda *_, **__: result)


class _Lasting:
    @classmethod
    def on_fault(cls) -> None:
        warn(f"a resume of this run is not exact: {Reason.INTERNAL(str(cls.guard.fault))}")

    guard: Guard


_Lasting.guard = Guard(_Lasting.on_fault)


@functools.cache
def wrap_class(cls: Any, name: str, wrapper: Function) -> None:
    """For a call that comes before any hook could name its object. It lasts, and a fault in it costs a warning."""
    original, guard = getattr(cls, name), _Lasting.guard

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return guard.always(wrapper, original, *args, **kwargs)

    setattr(cls, name, wrapped)


class Attachment:
    """Keeps a value alive on a framework's object, and stays out of that object's pickles and copies."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> Any:
        return pickled_as(None)


def attached(owner: Any, make: Callable[[], Any]) -> Any:
    """What `make` returned the first time that it was called for `owner`."""
    if vars(owner).get("rng_ckpt") is None:
        vars(owner)["rng_ckpt"] = Attachment(make())
    return owner.rng_ckpt.value
