"""A run's checkpoints go on in its first start's folder, so that ModelCheckpoint keeps its best scores and files."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

from .._base import files, tree
from .._native.context import State
from .._runs import folders
from ._hooks import Hook
from ._observer import FitObserver

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint

NAME = "rngckpt.lightning.folders"

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")
_NEWEST = "newest of "


def _savers(observer: FitObserver) -> dict[str, ModelCheckpoint]:
    stock = observer.loops.package.callbacks.ModelCheckpoint
    savers = (each for each in observer.trainer.checkpoint_callbacks if isinstance(each, stock))
    return {each.state_key: each for each in savers if each.dirpath and files.local_path(each.dirpath)}


def written(observer: FitObserver, hook: Hook, path: str | None) -> State:
    """Each callback's folder, and the file that it wrote last. `path` is being written."""
    state = {}
    for key, callback in _savers(observer).items():
        newest = path if hook.owner is callback else observer.loops.file_last_saved(callback)
        state[key] = [files.local_path(callback.dirpath)]
        state[_NEWEST + key] = [os.path.relpath(newest, callback.dirpath)] if newest else []
    return tree.KIND, tree.encode(state)


def _moved(path: str, old: str, new: str) -> str:
    is_inside = path and not (name := os.path.relpath(path, old)).startswith("..")
    return os.path.join(new, name) if is_inside else path


def follow(observer: FitObserver, checkpoint: dict[str, Any], stored: State | None) -> None:
    """Collective. Change the callbacks' states in `checkpoint`, before they are loaded."""
    saved: dict[str, list[str]] = tree.decode(stored[1]) if stored else {}
    for key, callback in _savers(observer).items():
        state = checkpoint.get("callbacks", {}).get(key)
        if not (state and state.get("dirpath")):
            continue
        first = saved[key][-1] if key in saved else files.local_path(state["dirpath"])
        own = [_moved(state[name], state["dirpath"], "") for name in _PATHS if state.get(name)]
        callback.dirpath = folders.chosen(observer.session, first, os.fspath(callback.dirpath), own)
        move = functools.partial(_moved, old=state["dirpath"], new=callback.dirpath)
        state.update({name: move(state[name]) for name in _PATHS if name in state}, dirpath=callback.dirpath)
        state["best_k_models"] = {move(path): score for path, score in state["best_k_models"].items()}
        for name in saved.get(_NEWEST + key, ()):
            observer.loops.set_file_last_saved(callback, os.path.normpath(os.path.join(callback.dirpath, name)))
        observer.loops.let_rotate_resumed(observer.patches, callback)
