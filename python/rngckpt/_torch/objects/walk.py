"""Lists the places where the user's objects keep data. It reads dictionaries only, so no code of the user's runs."""

from __future__ import annotations

import collections
import dis
import functools
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..._base import plain, tensors
from ..._generators import kinds, search
from .. import compat
from . import incidental

CLASS = ".__class__"  # ends the name of the place that stands for an object's class
MAX_PLACES = 200_000

_DATA = (torch.utils.data.Dataset, torch.utils.data.Sampler)
_NEVER = (type, types.ModuleType, torch.optim.Optimizer, torch.utils.data.DataLoader)
_LAYERS_OWN = frozenset(vars(torch.nn.Module())) - {"training"}
_FRAMEWORKS = {
    "torch",
    "torchdata",
    "lightning",
    "pytorch_lightning",
    "transformers",
    "accelerate",
    "torchmetrics",
    "datasets",
}


class Place(NamedTuple):
    holder: Any  # a dict or list, or an object with slots
    key: Any
    value: Any
    owner: str  # the name of the object that it is in


class Scope(NamedTuple):
    """Where a walk goes. The parameters and persistent buffers of `models` are the checkpoint's."""

    roots: Mapping[str, Any]
    avoid: Collection[Any] = ()
    models: Collection[Any] = ()
    hidden: Collection[str] = ()  # attributes that are a framework's
    stateful: Collection[str] = ()  # the roots whose state_dict is in the checkpoint
    in_worker: bool = False  # where shared memory is the training process's to keep


def _package(cls: Any) -> str:
    return str(getattr(cls, "__module__", "")).partition(".")[0]


def is_frameworks(thing: Any) -> bool:
    return _package(type(thing)) in _FRAMEWORKS


@functools.lru_cache(4096)
def _globals_named(code: types.CodeType) -> tuple[str, ...]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _globals_named(each))
    return tuple(dict.fromkeys([*names, *inner]))


def storage(tensor: Any) -> int:
    has_storage = tensors.is_dense(tensor) and tensors.has_address(tensor)
    return int(tensor.untyped_storage().data_ptr()) if has_storage else id(tensor)


def is_in_shared_memory(thing: Any) -> bool:
    return tensors.is_dense(thing) and thing.device.type == "cpu" and bool(thing.is_shared())


def shape_of(value: Any) -> Any:
    """While this stays the same, a container or an object is followed item by item."""
    if isinstance(value, dict):
        return id(value), tuple(value)
    return (id(value), tuple(map(id, value))) if isinstance(value, (list, tuple)) else type(value)


class Walk:
    """`shapes` are those of an earlier walk. What has another shape since is one value, if it can be stored as one.

    So are the places named in `whole`.
    """

    def __init__(self, scope: Scope, shapes: Mapping[str, Any] | None = None, whole: Collection[str] = ()) -> None:
        self.places: dict[str, Place] = {}
        self.leaves: list[str] = []
        self.shapes: dict[str, Any] = {}
        self.owners: dict[str, Any] = {}
        self._scope, self._before, self._whole = scope, shapes, whole
        self._seen = {id(each): each for each in scope.avoid}
        self._layers = {id(layer): layer for model in scope.models for layer in model.modules()}
        self._never = (*_NEVER, *kinds.types())
        self._own_packages = {_package(type(each)) for each in scope.roots.values() if _is_project(each)}
        self._queue = collections.deque[tuple[str, Place]]()
        for name, root in scope.roots.items():
            if isinstance(root, (types.FunctionType, types.MethodType, functools.partial, list, tuple, dict)):
                self._queue.append((name, Place({}, name, root, name)))
            elif root is not None and id(root) not in self._seen and not isinstance(root, self._never):
                self._enter(name, root)
        while self._queue and len(self.places) < MAX_PLACES:
            self._visit(*self._queue.popleft())

    @functools.cached_property
    def _checkpointed(self) -> set[int]:
        found = set()
        for layer in self._layers.values():
            found |= {storage(each) for each in compat.checkpointed(layer)}
        return found - {0}

    def is_reference(self, thing: Any) -> bool:
        """Whether its content is kept elsewhere."""
        if issubclass(type(thing), torch.Tensor):
            return storage(thing) in self._checkpointed or self.is_shared(thing)
        return id(thing) in self._seen

    def is_shared(self, thing: Any) -> bool:
        return self._scope.in_worker and is_in_shared_memory(thing)

    def summary(self, name: str) -> plain.Summary:
        return plain.Summary(self.places[name].value, True, self.is_reference)

    def _is_own(self, thing: Any) -> bool:
        return not plain.is_installed(str(thing.__module__)) or _package(thing) in self._own_packages

    def is_entered(self, thing: Any) -> bool:
        """The user's own objects are, and a library's layers, datasets, transforms and whatever has a state_dict."""
        cls = type(thing)
        if issubclass(cls, (torch.nn.Module, *_DATA)):
            return True
        if issubclass(cls, (*self._never, torch.Tensor, *plain.CONTAINERS)) or _package(cls) == "rngckpt":
            return False
        if plain.is_record_class(cls) or self._is_own(cls):
            return bool(plain.slots(cls)) or any("__dict__" in vars(base) for base in cls.__mro__)
        is_transform = callable(thing) and any(word in cls.__module__ for word in ("transform", "augment", "mixup"))
        return (is_transform and not is_frameworks(thing)) or hasattr(cls, "load_state_dict")

    def _visit(self, name: str, place: Place) -> None:
        value, cls = place.value, type(place.value)
        self.places[name] = place
        if cls in plain.SCALARS or name in self._whole:
            self.leaves.append(name)
        elif self.is_reference(value) or issubclass(cls, self._never) or _package(cls) == "rngckpt":
            return
        elif cls in (types.FunctionType, types.MethodType) or issubclass(cls, functools.partial):
            self._follow(name, place)
        elif (
            not self._has_parts(value)
            or incidental.is_cache(name)
            or (self._is_new(name, value) and self._is_whole(name))
        ):
            self.leaves.append(name)
        elif issubclass(cls, plain.CONTAINERS):
            self._seen[id(value)], self.shapes[name] = value, shape_of(value)
            items = dict.items(value) if isinstance(value, dict) else enumerate(value)
            self._queue += ((f"{name}[{key!r}]", Place(value, key, item, place.owner)) for key, item in items)
        elif not (self._is_new(name, value) and issubclass(cls, _DATA)):  # the loader that uses it will follow it
            self._enter(name, value)

    def _has_parts(self, value: Any) -> bool:
        if isinstance(value, dict):
            return 0 < len(value) <= search.MAX_ITEMS and all(type(key) in (str, int) for key in value)
        if isinstance(value, (list, tuple)):
            few = len(value) <= search.MAX_ITEMS or isinstance(value[0], (torch.nn.Module, *_DATA))
            return few and not all(type(item) in plain.SCALARS for item in value)
        return self.is_entered(value)

    def _is_new(self, name: str, value: Any) -> bool:
        return self._before is not None and self._before.get(name) != shape_of(value)

    def _is_whole(self, name: str) -> bool:
        """Also if it holds what can be neither stored nor entered, which the save then names."""
        foreign = self.summary(name).foreign
        return not foreign or (
            isinstance(self.places[name].value, plain.CONTAINERS) and any(map(self.is_lost, foreign))
        )

    def is_lost(self, thing: Any) -> bool:
        return not (self.is_reference(thing) or self.is_entered(thing) or incidental.is_handle(thing))

    def _follow(self, name: str, place: Place) -> None:
        function = place.value
        self._seen[id(function)] = function
        if type(function) is types.FunctionType:
            self._add_globals(function)
            return
        parts = ("__self__", "__func__") if type(function) is types.MethodType else ("func", "args", "keywords")
        self._queue += ((f"{name}.{each}", Place({}, each, getattr(function, each), place.owner)) for each in parts)

    def _add_globals(self, function: types.FunctionType) -> None:
        scope = function.__globals__
        module = str(scope.get("__name__")).replace("__mp_main__", "__main__")  # its name in a spawned worker
        for name in _globals_named(function.__code__) if self._is_own(function) else ():
            if name in scope and not name.startswith("__"):
                self._queue.append((f"::{module}.{name}", Place(scope, name, scope[name], f"::{module}")))

    def _enter(self, name: str, thing: Any) -> None:
        cls, found, hidden = type(thing), plain.attributes(thing), self._scope.hidden
        self._seen[id(thing)], self.owners[name], self.shapes[name] = thing, thing, cls
        self._queue.append((name + CLASS, Place({}, CLASS, cls.__name__, name)))
        holder, private = thing if plain.slots(cls) else found, is_frameworks(thing)
        items: Iterable[tuple[Any, Any, Any]] = (
            (holder, key, value)
            for key, value in found.items()
            if key not in hidden and not (private and str(key).startswith("_") and not is_in_shared_memory(value))
        )
        if isinstance(thing, torch.nn.Module):
            items = self._of_layer(thing, items)
        self._queue += ((f"{name}.{key}", Place(where, key, value, name)) for where, key, value in items)
        if id(cls) not in self._seen:
            self._seen[id(cls)] = cls
            for method in search.methods(cls):
                self._add_globals(method)

    def _of_layer(self, layer: Any, items: Iterable[tuple[Any, Any, Any]]) -> Iterator[tuple[Any, Any, Any]]:
        """A model's own part has its modes and its metrics."""
        tracked = id(layer) in self._layers
        is_metric = tracked and isinstance(layer, getattr(sys.modules.get("torchmetrics"), "Metric", ()))
        for item in items:
            if item[1] not in _LAYERS_OWN and not (tracked and item[1] == "training"):
                yield from [] if is_metric and (item[1] in compat.metric_state(layer) or item[1][0] == "_") else [item]
        for table in compat.tables(layer)[: 2 if tracked else 3]:
            yield from ((table, key, value) for key, value in table.items())


def _is_project(root: Any) -> bool:
    """A project may be installed as a package. Its module is then known by being a LightningModule."""
    return not is_frameworks(root) and any(base.__name__ == "LightningModule" for base in type(root).__mro__)
