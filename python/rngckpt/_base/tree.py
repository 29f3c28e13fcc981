"""Nested Python values as bytes, without pickle: loading a state must never run code. docs/format.md has the layout."""

from __future__ import annotations

import collections
import contextlib
import enum
import importlib
import json
import operator
import re
import struct
import sys
from collections.abc import Mapping
from typing import Any

from . import plain, tensors
from .errors import Code, Error

KIND = "rngckpt.tree.1"
_DTYPE = re.compile(r"[<>|][biufcSU][0-9]+")
_LENGTH = struct.Struct("<Q")
_FACTORIES = {each.__name__: each for each in (bool, int, float, str, list, dict, set, tuple, collections.Counter)}


class _Encoder:
    def __init__(self, objects: bool) -> None:
        self.objects = objects
        self.offsets: dict[bytes, int] = {}
        self.size = 0

    def span(self, data: bytes) -> list[int]:
        if data not in self.offsets:
            self.offsets[data] = self.size
            self.size += len(data)
        return [self.offsets[data], len(data)]

    def node(self, value: Any) -> Any:
        cls = type(value)
        if value is None or cls in (bool, int, float, str):
            return value
        if isinstance(value, bytes):
            return {"bytes": self.span(value)}
        if isinstance(value, (list, tuple, Mapping)):
            if isinstance(value, Mapping):
                body: Any = {"dict": [[self.node(key), self.node(item)] for key, item in value.items()]}
            else:
                items = [self.node(item) for item in value]
                body = items if isinstance(value, list) else {"tuple": items}
            if cls in (list, tuple, dict):
                return body
            return {"class": [cls.__module__, cls.__qualname__, body, self.details(value)]}
        if cls in (set, frozenset):
            return {cls.__name__: [self.node(item) for item in sorted(value, key=repr)]}
        if cls is collections.deque:
            return {"deque": [[self.node(item) for item in value], value.maxlen]}
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and _DTYPE.fullmatch(value.dtype.str):
            array = [value.dtype.str, value.shape, self.span(value.tobytes())] + ["F"] * value.flags.fnc
            return {"ndarray" if isinstance(value, numpy.ndarray) else "scalar": array}
        if torch and isinstance(value, torch.Tensor) and value.is_sparse:
            # Coalescing would change the order of later sums.
            return {"sparse": [self.node(value._indices()), self.node(value._values()), list(value.shape)]}
        if tensors.is_dense(value):
            dtype, data = str(value.dtype).rpartition(".")[2], self.span(tensors.to_bytes(value))
            layout = [tensors.strides(value)] if value.ndim > 1 else []
            return {"tensor": [dtype, list(value.shape), tensors.device_name(value), data, *layout]}
        if self.objects and isinstance(value, enum.Enum):
            return {"member": [cls.__module__, cls.__qualname__, value.name]}
        if self.objects and plain.is_record_class(cls):
            return {"object": [cls.__module__, cls.__qualname__, self.node(plain.attributes(value))]}
        raise Error(
            f"a {cls.__name__} cannot be saved; use numbers, strings, bytes, arrays, tensors, and lists, tuples, "
            "sets, deques and dicts of those"
        )

    def details(self, value: object) -> Any:
        """What a subclass of list, tuple or dict has besides its items."""
        details = {"fields": list(getattr(value, "_fields", ()) if isinstance(value, tuple) else ())}
        if isinstance(value, collections.defaultdict):
            details["factory"] = [name for name, each in _FACTORIES.items() if each is value.default_factory]
        with contextlib.suppress(Error, TypeError, RecursionError):
            return self.node({**details, "attributes": dict(vars(value))})
        return self.node(details)


def encode(value: object, objects: bool = False) -> bytes:
    """With `objects`, those that are no more than their attributes are allowed too."""
    encoder = _Encoder(objects)
    text = json.dumps(encoder.node(value), separators=(",", ":")).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *encoder.offsets])


def _loaded_class(module: str, name: str) -> Any:
    """One that a function has defined is looked for among those that exist."""
    with contextlib.suppress(KeyError, AttributeError):
        return operator.attrgetter(name)(sys.modules[module])
    classes: list[type] = [object] if "<locals>" in name else []
    for cls in classes:
        classes += type.__subclasses__(cls)
    return next((each for each in reversed(classes) if (each.__qualname__, each.__module__) == (name, module)), None)


def _object(module: str, name: str, attributes: dict[str, Any]) -> Any:
    cls = _loaded_class(module, name)
    if not plain.is_record_class(cls):
        raise ValueError(f"it holds a {name}, and the program has no such plain class")
    value = cls.__new__(cls)
    for key, item in attributes.items():
        if key in plain.slots(cls):
            plain.slots(cls)[key].__set__(value, item)
        else:
            object.__getattribute__(value, "__dict__")[key] = item
    return value


def _subclass(module: str, name: str, plain: Any, details: dict[str, Any]) -> Any:
    """Fill an instance of a class that is loaded already, through its builtin base: none of its own code runs."""
    cls = _loaded_class(module, name)
    known = isinstance(cls, type) and issubclass(cls, type(plain))
    if details["fields"] and not (known and list(getattr(cls, "_fields", ())) == details["fields"]):
        cls, known = collections.namedtuple(name.rpartition(".")[2], details["fields"], rename=True), True
    if not known:
        return plain
    if isinstance(plain, tuple):
        is_builtin = module.partition(".")[0] in ("torch", "os", "time")  # such as torch.Size
        value = cls(plain) if is_builtin and not details["fields"] else tuple.__new__(cls, plain)
    elif isinstance(plain, list):
        value = list.__new__(cls)
        list.extend(value, plain)
    else:
        base: Any = next(each for each in (collections.OrderedDict, dict) if issubclass(cls, each))
        value = base.__new__(cls)
        for key, item in plain.items():
            base.__setitem__(value, key, item)
        for factory in details.get("factory", ()):
            value.default_factory = _FACTORIES[factory]
    getattr(value, "__dict__", {}).update(details.get("attributes", {}))
    return value


class _Decoder:
    def __init__(self, payload: memoryview) -> None:
        self.payload = payload

    def span(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= offset + size <= len(self.payload):
            raise ValueError("it is cut short")
        return bytes(self.payload[offset : offset + size])

    def tagged(self, node: dict[str, Any]) -> Any:
        ((tag, body),) = node.items()
        if tag == "bytes":
            return self.span(*body)
        if container := {"tuple": tuple, "dict": dict, "set": set, "frozenset": frozenset}.get(tag):
            return container(body)
        if tag == "deque":
            return collections.deque(*body)
        if tag == "class":
            return _subclass(*body)
        if tag == "object":
            return _object(*body)
        if tag == "member":
            return _loaded_class(*body[:2]).__members__[body[2]]
        if tag in ("ndarray", "scalar"):
            dtype, shape, span, *order = body
            if not _DTYPE.fullmatch(dtype):
                raise ValueError(f"it holds the unknown array type {dtype!r}")
            array = importlib.import_module("numpy").frombuffer(self.span(*span), dtype).reshape(shape).copy(*order)
            return array if tag == "ndarray" else array[()]
        if tag == "tensor":
            name, shape, device, span, *layout = body
            return tensors.rebuild(name, shape, device, self.span(*span), *layout)
        if tag == "sparse":
            return importlib.import_module("torch").sparse_coo_tensor(*body, check_invariants=True)
        raise ValueError(f"it holds the unknown type {tag!r}")


def decode(data: bytes) -> Any:
    try:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        if end > len(data):
            raise ValueError("it is cut short")
        return json.loads(data[_LENGTH.size : end], object_hook=_Decoder(memoryview(data)[end:]).tagged)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, struct.error) as error:
        raise Error(f"a saved state cannot be read: {error}", Code.DAMAGED) from None


def lacks_factories(data: bytes) -> bool:
    return b'["factory",[]]' in data


def adopt_factories(saved: object, present: object) -> Any:
    """Give each defaultdict in `saved` whose factory was code the factory of the one at its place in `present`."""
    if isinstance(saved, dict) and isinstance(present, dict):
        factory = getattr(present, "default_factory", None)
        if isinstance(saved, collections.defaultdict) and saved.default_factory is None:
            saved.default_factory = factory
        for key, item in saved.items():
            if isinstance(item, (dict, list, tuple)):
                adopt_factories(item, present[key] if key in present else factory and factory())
    elif isinstance(saved, (list, tuple)) and isinstance(present, (list, tuple)):
        for item, other in zip(saved, present):
            adopt_factories(item, other)
    return saved
