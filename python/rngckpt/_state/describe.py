"""What one object is as a node, by its type. Its parts still hold objects, which the walk then follows."""

from __future__ import annotations

import array
import collections
import contextlib
import contextvars
import copyreg
import ctypes
import enum
import functools
import gc
import inspect
import io
import itertools
import os
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Optional

from .._base import plain, tensors
from .._generators import kinds
from . import _compat, borders, frames, iterators, memos, process, sets
from .blocks import ATOMS, Items, Memory, NotRecords, Records, is_flat
from .graph import CLASS, CLOSURE, DICT, ITEM, KEY, MEMORY, META, ROOT, VALUE, Node, Parts, layout, may_be_address

if TYPE_CHECKING:
    from .walk import Walk

Describe = Callable[[int, Any], Optional[Node]]  # None leaves the object to `reduce`

DICTS = (dict, collections.OrderedDict, collections.defaultdict)
CONTAINERS: dict[type, str] = {list: "list", collections.deque: "list", set: "set", tuple: "tuple", frozenset: "tuple"}
CONTAINERS |= dict.fromkeys(DICTS, "dict")
BASES, GLOBALS, WRAPPED = META + "bases", META + "globals", META + ".__wrapped__"
FUNCTION_PARTS = {META + "defaults": "__defaults__", META + "kwdefaults": "__kwdefaults__", DICT: "__dict__"}
_LONG, _VERY_LONG = 256, 1024  # items: from here on, flat data is a block, and then records are too
_VIEWS = {type(each): name for name in ("keys", "values", "items") for each in [getattr({}, name)()]}
_BUFFERS = (bytearray, array.array, ctypes.Array, ctypes.Structure, ctypes.c_int.__mro__[1])
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_SERVICE_DEPTH = 5
_MOST_ADDRESSES = 1 << 16


class Address(NamedTuple):
    """An integer that is the `id` of an object."""

    of: object


def handle(thing: object, feeds: bool = False) -> Node:
    """It stays as each process makes it. If it `feeds`, training may depend on what it holds."""
    return "handle", (type(thing).__module__, type(thing).__qualname__, feeds), {}


def own_parts(thing: object) -> Parts:
    """Its class, its dictionary and its slots."""
    cls = type(thing)
    parts: Parts = {CLASS: cls}
    if cls.__dictoffset__:
        try:  # noqa: SIM105 - it runs for each object
            parts[DICT] = object.__getattribute__(thing, "__dict__")
        except AttributeError:
            pass
    for key, slot in layout(cls)[1].items():
        with contextlib.suppress(AttributeError):
            parts[key] = slot.__get__(thing)
    return parts


def _made(maker: str, *arguments: object) -> Node:
    return "made", maker, dict(enumerate(arguments))


def _is_subclass(cls: type, module: str, *names: str) -> bool:
    return (
        issubclass(cls, tuple(vars(sys.modules[module]).get(each, ()) for each in names))
        if module in sys.modules
        else False
    )


def _workers_in(thing: Any, home: str, depth: int, seen: set[int]) -> Iterator[object]:
    """The threads, processes and sockets that an object of the package `home` holds."""
    cls = type(thing)
    if process.is_active(cls):
        yield thing
    elif depth and id(thing) not in seen and (cls in CONTAINERS or borders.package(cls.__module__) == home):
        seen.add(id(thing))
        held = thing.values() if cls in DICTS else thing if cls in CONTAINERS else plain.attributes(thing).values()
        for each in list(itertools.islice(held, _LONG)):
            yield from _workers_in(each, home, depth - 1, seen)


def _is_process(thing: object) -> bool:
    return _is_subclass(type(thing), "multiprocessing.process", "BaseProcess") or _is_subclass(
        type(thing), "subprocess", "Popen"
    )


class Describer:
    def __init__(self, walk: Walk, shallow: bool) -> None:
        self.walk, self._shallow = walk, shallow
        self.code: dict[str, types.CodeType] = {}
        self.with_addresses: list[int] = []  # the ids of dictionaries whose keys may be ids
        self._borders, self._hidden, self._census = walk.borders, walk.scope.hidden, walk.census
        self._avoid = {id(each) for each in walk.scope.avoid}
        self._kept = {id(each): each for each in walk.scope.kept}
        self._by_class: dict[type, Callable[..., Node | None]] = {}

    def close(self) -> None:
        """Without a cycle, the walk lets go of the objects at once."""
        del self.walk, self._by_class

    def describe(self, index: int, thing: object) -> Node | None:
        cls, identity = type(thing), id(thing)
        if identity in self._avoid or (self._census and index in self._census.avoided):
            return "handle", ("", "", False), {}
        if identity in self._borders.named and (name := self._borders.name_of(thing)):
            return "name", self._own_name(thing) or name, {}
        describe = self._by_class.get(cls) or self._by_class.setdefault(cls, self._choose(cls))
        try:
            return describe(self, index, thing)
        except ReferenceError:
            return _made("nothing")
        except Exception:  # as when another thread changes it meanwhile
            return handle(thing, feeds=True)

    def _choose(self, cls: type) -> Callable[..., Node | None]:
        me, base = Describer, layout(cls)[0]
        for special, function in self.walk.scope.special.items():
            if issubclass(cls, special):
                usual = self._choose_usual(cls)
                return lambda self, index, thing: function(thing) or usual(self, index, thing)
        return me._container if base is cls and cls in CONTAINERS else self._choose_usual(cls)

    def _choose_usual(self, cls: type) -> Callable[..., Node | None]:
        me, base = Describer, layout(cls)[0]
        exactly: dict[type, Callable[..., Node | None]] = {
            Memory: me._memory,
            str: me._text,
            bytes: me._text,
            types.FunctionType: me._function,
            types.CellType: me._cell,
            contextvars.ContextVar: me._context,
            memos.CLASS: me._memo,
            Address: lambda _, __, each: _made("id", each.of),
            types.GeneratorType: me._generator,
            types.MethodType: lambda _, __, each: _made("method", each.__func__, each.__self__),
            types.BuiltinMethodType: me._builtin,
            types.MappingProxyType: lambda _, __, each: _made("mappingproxy", gc.get_referents(each)[0]),
            staticmethod: lambda _, __, each: _made("staticmethod", each.__func__),
            classmethod: lambda _, __, each: _made("classmethod", each.__func__),
            property: lambda _, __, each: _made("property", each.fget, each.fset, each.fdel),
            **dict.fromkeys(weakref.ProxyTypes, lambda _, __, each: _made("proxy", each.__repr__.__self__)),
            **dict.fromkeys(_VIEWS, lambda _, __, each: _made(_VIEWS[type(each)], gc.get_referents(each)[0])),
        }
        if cls in exactly:
            return exactly[cls]
        if issubclass(cls, types.ModuleType):
            return lambda _, __, each: ("name", (borders.module_name(borders.namespace_of(each)), ""), {})
        if issubclass(cls, type):
            return me._class
        if _compat.is_tensor_class(cls):
            return me._tensor
        if self._borders.is_users_class(cls) and _is_subclass(cls, "logging", "Handler"):
            return me._object
        if process.is_handle(cls) or (process.is_machinery(cls) and not _is_subclass(cls, "torch.nn", "Module")):
            return me._handle
        if issubclass(cls, ctypes.CDLL):
            return lambda _, __, each: handle(each, feeds=True)
        if issubclass(cls, enum.Enum):
            return me._member
        if issubclass(cls, kinds.types()):
            return me._generator_of_numbers
        if _is_subclass(cls, "numpy", "ndarray"):
            return me._array
        if issubclass(cls, io.IOBase) and base not in (io.BytesIO, io.StringIO) and cls is base:
            return me._file
        if issubclass(cls, _BUFFERS):
            return me._buffer
        by_base = {weakref.ref: me._weak, functools.partial: me._partial, **dict.fromkeys(CONTAINERS, me._container)}
        if base in by_base:
            return by_base[base]
        if base not in (object, types.SimpleNamespace):
            return me._foreign
        is_known = self._borders.is_users_class(cls) or _is_subclass(cls, "torch.nn", "Module")
        return me._object if is_known else me._library_object

    # ---- Objects and containers.

    def _object(self, _index: int, thing: object) -> Node:
        parts = own_parts(thing)
        if (held := _compat.script_tensors(thing)) is not None:
            parts |= {f"{META}tensor {number}": each for number, each in enumerate(held)}
        return "object", None, parts

    def _library_object(self, index: int, thing: Any) -> Node | None:
        """One with a thread or a socket behind it serves this process. One that pickles as a call is a value."""
        cls, home = type(thing), borders.package(type(thing).__module__)
        parent, key = self.walk.origins[index]
        is_data = _is_subclass(cls, "torch.utils.data", "Dataset", "Sampler")
        if home in self.walk.scope.closed and not (is_data or (parent == ROOT and key in self.walk.scope.roots)):
            return handle(thing)
        if home not in borders.FRAMEWORKS and (workers := list(_workers_in(thing, home, _SERVICE_DEPTH, set()))):
            return handle(thing, hasattr(cls, "__iter__") or any(map(_is_process, workers)))
        if _is_subclass(cls, "concurrent.futures", "Future") and not thing.done():
            return handle(thing, feeds=True)
        if _is_subclass(cls, "queue", "Queue") and borders.users_threads(self._borders):
            return handle(thing)  # the thread is named
        if _is_subclass(cls, "torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter"):
            return handle(thing, feeds=True)
        if all(any(name in vars(each) for each in cls.__mro__[:-1]) for name in ("__reduce__", "__hash__")):
            with contextlib.suppress(Exception):
                reduced = thing.__reduce__()
                if isinstance(reduced, str) or not any(each is not None for each in reduced[2:]):
                    return None
        return self._object(index, thing)

    def _member(self, _index: int, thing: enum.Enum) -> Node:
        own = {DICT: vars(thing)} if self._borders.is_users_class(type(thing)) else {}
        return "made", "member", {0: type(thing), 1: thing.value, **own}

    def _handle(self, _index: int, thing: Any) -> Node:
        if _is_subclass(type(thing), "logging", "Logger"):
            return _made("logger", thing.name if thing.parent else None)
        is_running = _is_process(thing) and (thing.is_alive() if hasattr(thing, "is_alive") else thing.poll() is None)
        return handle(thing, is_running)

    def _is_record(self, cls: type) -> bool:
        is_plain = layout(cls)[0] in (object, types.SimpleNamespace, dict, list, tuple)
        return is_plain and cls is not type and (plain.is_record_class(cls) or issubclass(cls, (dict, list, tuple)))

    def _block(self, index: int, thing: Any, base: type) -> Items | None:
        is_dict = base in DICTS
        held = functools.partial(dict.values if is_dict else base.__iter__, thing)  # type: ignore[attr-defined]
        items = functools.partial(base.items if is_dict else base.__iter__, thing)  # type: ignore[attr-defined]
        count = base.__len__(thing)  # type: ignore[attr-defined]
        if count < _MOST_ADDRESSES and may_be_address(next(base.__iter__(thing))):  # type: ignore[attr-defined]
            return None
        if is_flat(held) and (not is_dict or is_flat(functools.partial(dict.keys, thing))):
            if base is set and sets.has_order(thing):
                return Items(functools.partial(sets.items, thing), count)
            in_order = (lambda: sorted(items(), key=repr)) if base in (set, frozenset) else items
            return Items(lambda: iter(in_order()), count)
        if count < _VERY_LONG or (self._census and count not in self._census.record_counts):
            return None
        records = Records(lambda: iter(items()), count, self._is_record)
        try:
            return records if records.digest and (not self._census or records.digest in self._census.given) else None
        except NotRecords:
            return None

    def _container(self, index: int, thing: Any) -> Node:
        cls = type(thing)
        if cls is dict and len(thing) <= _LONG:
            return "dict", ("dict", None), self._items(thing, dict)
        base: Any = layout(cls)[0]
        parts: Parts = {}
        if base.__len__(thing) > _LONG and self.walk.origins[index][1] != DICT:
            if self._shallow and self._holds_data(thing, base):
                return handle(thing)
            if not self._shallow and (block := self._block(index, thing, base)):
                self.walk.blocks[index] = block
                classes = block.classes if isinstance(block, Records) else ()
                parts = {f"{META}<class {number}>": each for number, each in enumerate(classes)}
        if index not in self.walk.blocks:
            listed = sets.listed if base is set else base.__iter__
            parts = self._items(thing, base) if base in DICTS else dict(enumerate(listed(thing)))
        if cls is not base or cls is collections.defaultdict:
            parts |= own_parts(thing)
        return CONTAINERS[base], (base.__name__, thing.maxlen if base is collections.deque else None), parts

    @staticmethod
    def _holds_data(thing: Any, base: Any) -> bool:
        first = type(next(iter(dict.values(thing) if base in DICTS else base.__iter__(thing))))
        is_part = _is_subclass(first, "torch.nn", "Module") or _is_subclass(first, "torch.utils.data", "Dataset")
        return not (is_part or issubclass(first, kinds.types()))

    def _items(self, thing: Any, base: Any) -> Parts:
        items = thing.copy() if type(thing) is dict else dict(base.items(thing))
        for key in self._hidden.get(id(thing), ()):
            items.pop(key, None)
        classes = set(map(type, items))
        if int in classes and any(map(may_be_address, items)):
            self.with_addresses.append(id(thing))
        if ATOMS.issuperset(classes):
            return items
        parts: Parts = {}
        for position, (key, item) in enumerate(items.items()):
            is_atom = type(key) in ATOMS or (type(key) is tuple and ATOMS.issuperset(map(type, key)))
            parts |= {key: item} if is_atom else {f"{KEY}{position}": key, f"{ITEM}{position}": item}
        return parts

    def _text(self, index: int, thing: str | bytes) -> Node:
        self.walk.blocks[index] = Items.of_text(thing)
        return "text", type(thing).__name__, {}

    def _weak(self, _index: int, thing: Any) -> Node:
        return "made", "weak", {0: weakref.ref.__call__(thing), 1: thing.__callback__, **own_parts(thing)}

    def _partial(self, _index: int, thing: object) -> Node:
        arguments = {
            f"{META}.{name}": getattr(functools.partial, name).__get__(thing) for name in ("func", "args", "keywords")
        }
        return "partial", None, arguments | own_parts(thing)

    def _file(self, _index: int, thing: Any) -> Node:
        if thing.closed or not thing.seekable():
            return handle(thing)
        if thing.writable():  # only the process has the contents of a file without a name
            return handle(thing, feeds=thing.readable() and not os.fstat(thing.fileno()).st_nlink)
        return "position", thing.tell(), {}

    def _generator_of_numbers(self, _index: int, thing: object) -> Node:
        if not kinds.kind_of(thing) or self._shallow:
            return handle(thing)
        return "rng", kinds.read(thing), own_parts(thing) if self._borders.is_users_class(type(thing)) else {}

    # ---- Code.

    def _own_name(self, thing: object) -> borders.Name | None:
        """The name under which a library defines a class or a function."""
        with contextlib.suppress(LookupError, AttributeError):
            if isinstance(thing, (type, types.FunctionType, types.BuiltinFunctionType)):
                name = str(thing.__module__), thing.__qualname__
                return name if borders.find(name) is thing else None
        return None

    def note_code(self, code: types.CodeType) -> str:
        self.code[(key := borders.code_key(code))] = code
        return key

    def _function(self, _index: int, thing: types.FunctionType) -> Node:
        if borders.is_ours(thing):
            return handle(thing)
        if not self._borders.is_users(thing.__globals__) and (name := self._own_name(thing)):
            return "name", name, {}
        parts = {key: value for key, name in FUNCTION_PARTS.items() if (value := getattr(thing, name)) is not None}
        parts |= {CLOSURE + name: cell for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or ())}
        names = str(thing.__module__).replace("__mp_main__", "__main__"), thing.__qualname__, thing.__name__
        return "function", (self.note_code(thing.__code__), *names), parts | {GLOBALS: thing.__globals__}

    def _builtin(self, _index: int, thing: Any) -> Node:
        if name := self._own_name(thing):
            return "name", name, {}
        return handle(thing) if thing.__self__ is None else _made("getattr", thing.__self__, thing.__name__)

    def _cell(self, _index: int, thing: types.CellType) -> Node:
        with contextlib.suppress(ValueError):
            return "cell", None, {VALUE: thing.cell_contents}
        return "cell", None, {}

    def _context(self, _index: int, thing: contextvars.ContextVar[object]) -> Node:
        context = contextvars.copy_context()
        return "context", thing.name, {VALUE: context[thing]} if thing in context else {}

    def _memo(self, _index: int, thing: Any) -> Node | None:
        """A function that draws a number once and remembers it holds state. A library's is known by its name."""
        function, settings = inspect.unwrap(thing), thing.cache_parameters()
        if not self._borders.is_users(getattr(function, "__globals__", None)):
            return None
        if self._shallow or self.walk.scope.in_worker or settings["typed"]:
            return handle(thing, feeds=settings["typed"] and bool(thing.cache_info().currsize))
        return "memo", settings["maxsize"], {WRAPPED: thing.__wrapped__, **dict(enumerate(memos.read(thing)))}

    def _class(self, index: int, thing: type) -> Node:
        if not self._borders.is_users_class(thing) and (name := self._own_name(thing)):
            return "name", name, {}
        if layout(thing)[0] is thing:
            return handle(thing)
        is_new = self._census and index >= self._census.size

        def is_part(name: str, value: object) -> bool:
            if type(value) in _DESCRIPTORS or type(value).__module__ == "_abc" or name.startswith("__annotat"):
                return False
            is_method = isinstance(value, (types.FunctionType, classmethod, staticmethod))
            return name[:2] != "__" or is_method or bool(is_new and name.startswith(("__dataclass", "__hash__")))

        parts = {name: value for name, value in vars(thing).items() if is_part(name, value)}
        slots = tuple(name for name, each in vars(thing).items() if type(each) is types.MemberDescriptorType)
        module = str(thing.__module__).replace("__mp_main__", "__main__")
        data = module, thing.__qualname__, slots if "__slots__" in vars(thing) else None
        return "class", data, parts | {CLASS: type(thing), BASES: thing.__bases__}

    def _generator(self, _index: int, thing: types.GeneratorType[object, object, object]) -> Node:
        if thing.gi_running or frames.problem() or self._shallow:
            return handle(thing, feeds=not (thing.gi_running or thing.gi_frame is None))
        frozen = frames.freeze_generator(thing)
        if frozen is None or thing.gi_frame is None:
            return _made("exhausted")
        data = self.note_code(frozen.code), frozen.place, len(frozen.slots)
        return "generator", data, slot_parts(frozen.code, frozen.slots) | {GLOBALS: thing.gi_frame.f_globals}

    # ---- Data.

    @functools.cached_property
    def _kept_memory(self) -> dict[object, object]:
        solid = (each for each in self._kept.values() if _compat.has_memory(each))
        known = (each for each in solid if not self._census or self._census.index_of(id(each), each) is not None)
        return {Memory.of_tensor(each).key: each for each in known}

    def _memory(self, index: int, thing: Memory) -> Node:
        self.walk.blocks[index] = thing
        return "memory", (thing.size, thing.device), {}

    def _tensor(self, index: int, thing: Any) -> Node | None:
        if id(thing) in self._kept and (not self._census or index < self._census.size):
            return "kept", None, {DICT: vars(thing), **_compat.hook_parts(thing)}
        if self._shallow or _compat.is_empty_shell(thing):
            return handle(thing)
        parts = own_parts(thing) | _compat.autograd_parts(thing)
        if _compat.is_wrapper(thing):
            parts = {key: parts[key] for key in parts.keys() & {CLASS, _compat.GRADIENT}} | _compat.wrapped_parts(thing)
            return "wrapper", (tuple(thing.shape), tuple(thing.stride()), _compat.flags(thing)), parts
        if tensors.is_overwritten(thing):
            return _made("nothing")
        if not _compat.has_memory(thing):
            return None
        if self.walk.scope.in_worker and thing.is_cpu and thing.is_shared():
            return handle(thing)
        memory = Memory.of_tensor(thing)
        memory.is_parameter = isinstance(thing, sys.modules["torch"].nn.Parameter)
        owner = memory if id(thing) in self._kept else self._kept_memory.get(memory.key, memory)
        return "tensor", (_compat.place(thing), _compat.flags(thing)), parts | {MEMORY: owner}

    def _array(self, _index: int, thing: Any) -> Node | None:
        root = thing
        while isinstance(root.base, sys.modules["numpy"].ndarray):
            root = root.base
        if self._shallow or (hasattr(root, "filename") and thing.size * 2 > root.size):  # a mapped file
            return handle(thing)
        under_tensor = _compat.is_tensor_class(type(root.base))
        is_simple = thing.size and not (thing.dtype.hasobject or thing.dtype.names or hasattr(root, "filename"))
        if not (is_simple and (under_tensor or root.flags.forc)):
            return None
        memory = Memory.of_tensor(root.base) if under_tensor else Memory.of_array(root)
        data = thing.dtype.str, thing.ctypes.data - memory.address, thing.shape, thing.strides
        return "array", data, own_parts(thing) | {MEMORY: self._kept_memory.get(memory.key, memory)}

    def _buffer(self, index: int, thing: Any) -> Node:
        size = memoryview(thing).nbytes
        if (
            self._shallow
            or self.walk.scope.in_worker
            or "&" in memoryview(thing).format
            or memoryview(thing).format[-1] in "zZP"
        ):
            return handle(thing)
        self.walk.blocks[index] = Memory(thing, ctypes.addressof((ctypes.c_char * size).from_buffer(thing)), size)
        return "buffer", (size, getattr(thing, "typecode", None)), {CLASS: type(thing)}

    def _foreign(self, index: int, thing: object) -> Node | None:
        """Arrow's tables cannot change, and may be mapped files of any size."""
        is_old = not self._census or index < self._census.size
        return handle(thing) if is_old and borders.package(type(thing).__module__) == "pyarrow" else None

    def reduce(self, thing: Any) -> Node:
        cls = type(thing)
        if self._shallow:
            return handle(thing)
        if _compat.is_tensor_class(cls):
            if thing.is_sparse:
                return "call", "sparse", {0: _compat.sparse_parts(thing)}
            is_elsewhere = thing.layout == sys.modules["torch"].strided and not (thing.is_quantized or thing.is_nested)
            return (
                ("call", "moved", {0: (thing.detach().cpu(), thing.device.type)})
                if is_elsewhere
                else handle(thing, True)
            )
        try:
            with warnings.catch_warnings() if cls.__module__ == "itertools" else contextlib.nullcontext():
                if cls.__module__ == "itertools":
                    warnings.simplefilter("ignore")
                table = copyreg.dispatch_table
                reduced = table[cls](thing) if cls in table else thing.__reduce_ex__(4)
        except Exception:
            arguments = iterators.arguments(thing)
            return ("call", "iterator", {0: arguments}) if arguments else handle(thing, process.may_feed(cls))
        if isinstance(reduced, str):
            module = str(getattr(thing, "__module__", None) or cls.__module__).replace("__mp_main__", "__main__")
            return "name", (module, reduced), {}
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        rest = {2: state, 3: items and list(items), 4: pairs and list(pairs)}
        return "call", None, {0: arguments, 1: make} | {key: each for key, each in rest.items() if each is not None}


def slot_keys(code: types.CodeType, count: int) -> list[str]:
    """For a frame's variables, and then for its stack of values."""
    names = frames.names(code)
    unique = [name if name not in names[:index] else f"{name} {index}" for index, name in enumerate(names)]
    return [f"{META}.{name}" for name in (*unique, *(f"<stack {index}>" for index in range(count - len(names))))]


def slot_parts(code: types.CodeType, slots: list[object]) -> Parts:
    return {key: each for key, each in zip(slot_keys(code, len(slots)), slots) if each is not frames.NULL}
