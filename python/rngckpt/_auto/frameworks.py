"""What the frameworks add to a plain loop: loaders of their own, and saves in which all ranks take part."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base import files
from .._base.patches import Function, wrap_class
from .._session.stores import MANIFEST_FILE
from .._torch import compat
from . import hooks, tokens

if TYPE_CHECKING:
    from types import ModuleType

    from torch.utils.data import DataLoader

_SECONDS_IF_ALL_COME = 120.0
_SECONDS_IF_SOME_MAY_NOT = 5.0


def _ours(name: str) -> Any:
    return importlib.import_module(f"{__package__.rpartition('.')[0]}.{name}")


# ---- torch.distributed.checkpoint


def _directory(given: dict[str, object], storage: str) -> str | None:
    path = given.get("checkpoint_id") or getattr(given.get(storage), "path", None)
    return files.local_path(path) if isinstance(path, (str, os.PathLike)) else None


def _holds_optimizer(state: object) -> bool:
    """torch's layout of an optimizer's state, which it may have flattened. An object is asked to load its own."""
    keys = (str(key) for each in tokens.parts_of(state) if isinstance(each, dict) for key in each)
    return any(key.partition(".")[0] == "param_groups" for key in keys)


def _save_sharded(original: Function, *args: object, **kwargs: object) -> object:
    if directory := _directory(kwargs, "storage_writer"):
        seconds = _SECONDS_IF_SOME_MAY_NOT if kwargs.get("no_dist") else _SECONDS_IF_ALL_COME
        if loop := hooks.current():
            loop.save_together(seconds, directory)
    return original(*args, **kwargs)


def _load_sharded(original: Function, state_dict: object, *args: object, **kwargs: object) -> object:
    """It fills the program's tensors in place, so no `load_state_dict` need follow."""
    directory, token = _directory(kwargs, "storage_reader"), None
    if not (directory and hooks.is_followed()):
        return original(state_dict, *args, **kwargs)
    with contextlib.suppress(OSError):
        token = tokens.Token(Path(directory, MANIFEST_FILE).read_bytes(), directory)
    tokens.note(None, token, has_optimizer=True)
    result = original(state_dict, *args, **kwargs)
    if token and _holds_optimizer(state_dict):
        hooks.tell(lambda loop: loop.optimizer_loaded(None, token))
    hooks.tell(lambda loop: loop.weights_loaded())
    return result


def install_sharded_save(module: ModuleType) -> None:
    for name in ("save", "async_save"):
        wrap_class(module, name, _save_sharded)


def install_sharded_load(module: ModuleType) -> None:
    wrap_class(module, "load", _load_sharded)


# ---- torchdata


def _state_of_loader(original: Function, loader: DataLoader) -> object:
    if not compat.has_iterator(loader):
        hooks.tell(lambda loop: loop.followed.begin_early(loader), create=True)
    return original(loader)


def _load_loader(original: Function, loader: DataLoader, state_dict: object) -> object:
    hooks.tell(lambda loop: loop.followed.note_own_state(loader, compat.is_within_epoch(state_dict)), create=True)
    return original(loader, state_dict)


def install_stateful_loader(module: ModuleType) -> None:
    wrap_class(module.StatefulDataLoader, "__iter__", hooks.iterate)
    wrap_class(module.StatefulDataLoader, "state_dict", _state_of_loader)
    wrap_class(module.StatefulDataLoader, "load_state_dict", _load_loader)


# ---- Accelerate


def _iterate_prepared(original: Function, loader: DataLoader) -> object:
    return hooks.iterate(original, loader, _ours("accelerate._loader").PreparedPosition)


def _skip_first_batches(original: Function, dataloader: object, num_batches: int = 0) -> object:
    rest = original(dataloader, num_batches)
    hooks.tell(lambda loop: loop.followed.note_skip(rest, dataloader, num_batches))
    return rest


def _save_state(original: Function, *args: object, **kwargs: object) -> object:
    """Some scripts call it on the main process alone."""
    if loop := hooks.current():
        loop.save_together(_SECONDS_IF_SOME_MAY_NOT)
    return original(*args, **kwargs)


def install_accelerate_loaders(module: ModuleType) -> None:
    wrap_class(module.DataLoaderShard, "__iter__", _iterate_prepared)
    wrap_class(module.DataLoaderDispatcher, "__iter__", _iterate_prepared)
    wrap_class(module, "skip_first_batches", _skip_first_batches)


def install_accelerator(module: ModuleType) -> None:
    wrap_class(module.Accelerator, "save_state", _save_state)


# ---- Fabric


def _iterate_fabrics(original: Function, loader: DataLoader) -> Any:
    return hooks.iterate(original, loader, _ours("fabric._loader").FabricPosition)


def _save_fabric(original: Function, *args: object, **kwargs: object) -> object:
    if loop := hooks.current():
        loop.save_together(_SECONDS_IF_ALL_COME)
    return original(*args, **kwargs)


def install_fabric(module: ModuleType) -> None:
    wrappers = sys.modules[f"{module.__package__}.wrappers"]
    wrap_class(_ours("fabric._compat").loader_class(wrappers), "__iter__", _iterate_fabrics)
    wrap_class(module.Fabric, "save", _save_fabric)


# ---- Transformers


def _train(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> object:
    if hooks.is_enabled():
        _ours("transformers").track(trainer)
    return _ours("transformers._adapter").train(original, trainer, *args, **kwargs)


def install_trainer(module: ModuleType) -> None:
    wrap_class(module.Trainer, "train", _train)
