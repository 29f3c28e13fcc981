"""Where the user's code ends. The walk enters a library's objects, but knows its modules and globals only by name."""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib
import inspect
import os
import sys
import threading
import traceback
import types
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Literal

from .._base import plain, sums

Name = tuple[str, str]  # a module, and a dotted path in it
Namespace = dict[str, object]

# Their state is the business of the rest of this package, wherever they are installed.
FRAMEWORKS = frozenset(
    {"torch", "numpy", "lightning", "pytorch_lightning", "lightning_fabric", "transformers", "accelerate", "rngckpt"}
    | {"torchdata", "torchmetrics", "torchvision", "rngckpt_start", "rngckpt_shim"}
)
_STANDARD = os.path.dirname(os.__file__) + os.sep
_SHIM = os.path.dirname(getattr(sys.modules.get("rngckpt_start"), "__file__", None) or "")
_UNNAMED = frozenset({type(None), bool, int, float, complex, str, bytes})


def package(module: object) -> str:
    return str(module).partition(".")[0]


def module_name(namespace: Namespace) -> str:
    """A spawned process has the script under another name."""
    return str(namespace.get("__name__")).replace("__mp_main__", "__main__")


def is_standard(namespace: Namespace) -> bool:
    path = namespace.get("__file__")
    return not isinstance(path, str) or (path.startswith(_STANDARD) and "-packages/" not in path)


def is_users(namespace: Namespace, packages: Collection[str] = ()) -> bool:
    """Whether these are the globals of the user's own code. `packages` are the user's although they are installed."""
    name, path = module_name(namespace), namespace.get("__file__")
    if name == "__main__" or package(name) in FRAMEWORKS or is_standard(namespace):
        return name == "__main__"
    is_source = str(path).endswith(".py") and os.path.dirname(str(path)) != _SHIM
    return is_source and (package(name) in packages or not _is_installed(str(path), package(name)))


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The top-level modules that an installer has put there, as `pip install --target` does."""
    lines = (line for each in Path(folder).glob("*.dist-info/RECORD") for line in each.read_bytes().splitlines())
    return frozenset(os.fsdecode(line).split(",")[0].split("/")[0].removesuffix(".py") for line in lines)


@functools.lru_cache(1 << 14)
def _is_installed(path: str, top: str) -> bool:
    folders = (str(each.parent) for each in (Path(path), *Path(path).parents) if each.stem == top)
    with contextlib.suppress(OSError):
        return "-packages/" in path or any(top in _installed_in(each) for each in folders)
    return False


def packages_of(things: Iterable[object]) -> set[str]:
    """A project may be installed. It is then known by defining the model."""
    return {package(type(each).__module__) for each in things} - FRAMEWORKS


def is_ours(thing: object) -> bool:
    if type(thing) is types.FunctionType:
        return package(thing.__globals__.get("__name__")) == "rngckpt"
    return package(type(thing).__module__) == "rngckpt"


def namespace_of(module: object) -> Namespace:
    """It runs no code of a module that loads itself lazily."""
    is_module = issubclass(type(module), types.ModuleType)
    return types.ModuleType.__getattribute__(module, "__dict__") if is_module else {}


def globals_of(module: str) -> Namespace:
    """Those that its code uses. In a spawned process, the module __main__ has only a copy of the script's."""
    namespace = namespace_of(sys.modules.get(module))
    for value in list(namespace.values()) if namespace.get("__name__") == "__mp_main__" else ():
        for each in vars(value).values() if issubclass(type(value), type) else [value]:
            if type(each) is types.FunctionType and each.__globals__.get("__name__") == "__mp_main__":
                return each.__globals__
    return namespace


def find(name: Name, imports: bool = False) -> object:
    """It raises LookupError."""
    try:
        found: object = (
            sys.modules[name[0]] if name[0] in sys.modules or not imports else importlib.import_module(name[0])
        )
        for attribute in filter(None, name[1].split(".")):
            found = getattr(found, attribute)
    except Exception as error:
        raise LookupError(name) from error
    return found


class _Known:
    """The libraries' globals by their ids. An id may be stale, so each hit is checked."""

    names: dict[int, tuple[Namespace, str, str]] = {}  # noqa: RUF012
    modules: set[str] = set()  # noqa: RUF012
    installed: dict[str, list[str]] = {}  # noqa: RUF012 - the modules of each package that a project may be
    own: list[str] = []  # noqa: RUF012


class Borders:
    """`users` are the globals of the user's modules. `named` holds the ids for which `name_of` may have an answer."""

    def __init__(self, packages: Collection[str]) -> None:
        loaded = list(sys.modules)
        for name in [] if _Known.modules.issuperset(loaded) else [n for n in loaded if n not in _Known.modules]:
            self._learn(name, namespace_of(sys.modules.get(name)))
        self._learn("sys", vars(sys))
        others = {*_Known.own, *(name for each in packages for name in _Known.installed.get(each, ()))}
        spaces = (namespace_of(sys.modules.get(name)) for name in ("__main__", *sorted(others)))
        self.users = {module_name(each): each for each in spaces if each and is_users(each, packages)}
        self.named = _Known.names
        if main := globals_of("__main__"):  # under runpy, __mp_main__ may still be the launcher
            self.users["__main__"] = main
        self._ids = set(map(id, self.users.values()))

    @staticmethod
    def _learn(name: str, namespace: Namespace) -> None:
        _Known.modules.add(name)
        is_own = bool(namespace) and is_users(namespace)
        if package(name) not in FRAMEWORKS and not is_standard(namespace):
            (_Known.own if is_own else _Known.installed.setdefault(package(name), [])).append(name)
        for key, value in [("__dict__", namespace), *namespace.items()] if not is_own else ():
            if type(value) not in _UNNAMED and (name == "sys" or id(value) not in _Known.names):
                _Known.names[id(value)] = namespace, name, key

    def is_users(self, namespace: object) -> bool:
        return id(namespace) in self._ids

    def is_users_class(self, cls: type) -> bool:
        return str(cls.__module__).replace("__mp_main__", "__main__") in self.users

    def name_of(self, thing: object) -> Name | None:
        """If it is a global of a library, and not one of the user's objects that the library has been given."""
        namespace, module, key = self.named[id(thing)]
        if (namespace if key == "__dict__" else namespace.get(key)) is not thing or id(namespace) in self._ids:
            return None
        is_given = self.is_users(thing.__globals__) if type(thing) is types.FunctionType else False
        is_given |= self.is_users_class(thing if isinstance(thing, type) else type(thing)) and module != "sys"
        return None if is_given or issubclass(type(thing), types.ModuleType) else (module, key)


def users_threads(borders: Borders) -> list[str]:
    """The names of the other threads that are in the user's code."""
    names = {each.ident: each.name for each in threading.enumerate() if each is not threading.main_thread()}
    tops = (
        (names[key], top) for key, top in sys._current_frames().items() if key in names.keys() - {threading.get_ident()}
    )
    return sorted(n for n, top in tops if any(borders.is_users(f.f_globals) for f, _ in traceback.walk_stack(top)))


def users_variables(use: Literal["read", "set"]) -> list[str]:
    """The variables of the environment that the user's code has used by name. The shim notes them."""
    asked: set[tuple[str, str]] = getattr(sys.modules.get("rngckpt_start"), f"variables_{use}", set())
    return sorted({name for name, module in list(asked) if is_users(namespace_of(sys.modules.get(module)))})


# ---- Code.


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """It, and all code that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


@functools.lru_cache(16384)
def globals_named(code: types.CodeType) -> tuple[str, ...]:
    instructions = (each for inner in nested(code) for each in dis.get_instructions(inner))
    return tuple(dict.fromkeys(each.argval for each in instructions if each.opname.endswith("_GLOBAL")))


@plain.per_class
def frameworks_names(cls: type) -> frozenset[str]:
    """The attributes that a framework's code sets in the bases of this class."""
    members = (each for base in cls.__mro__ if package(base.__module__) in FRAMEWORKS for each in vars(base).values())
    functions = (
        inspect.unwrap(each) for member in members for each in (member, getattr(member, "fset", None)) if callable(each)
    )
    codes = (inner for each in functions if type(each) is types.FunctionType for inner in nested(each.__code__))
    return frozenset(
        each.argval for code in codes for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"
    )


@functools.lru_cache(1 << 17)
def code_key(code: types.CodeType) -> str:
    """The same in another process, and after an edit elsewhere in the file."""
    constants = [each for each in code.co_consts if type(each) in _UNNAMED]
    inner = [code_key(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    text = ascii([code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants, inner])
    return f"{code.co_name} {sums.digest(text.encode())[:16]}"
