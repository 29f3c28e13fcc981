"""Keeps a ModelCheckpoint's best scores and files when a run resumes with another output folder.

Lightning forgets them then. Here each file gets a second name in the new folder, and rotation removes both.
"""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from .._base import files, tree
from .._native.context import State
from ._observer import FitObserver

NAME = "rngckpt.lightning.folders"

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


def _savers(observer: FitObserver) -> dict[str, Any]:
    stock = observer.loops.package.callbacks.ModelCheckpoint
    return {each.state_key: each for each in observer.trainer.checkpoint_callbacks if isinstance(each, stock)}


def note(observer: FitObserver) -> None:
    """A dirpath may be relative, and the next start may have another working directory."""
    for key, callback in _savers(observer).items():
        if folder := callback.dirpath and files.local_path(callback.dirpath):
            earlier = observer.position.folders.get(key, [])
            observer.position.folders[key] = [*(each for each in earlier if each != folder), folder]


def written(observer: FitObserver) -> State:
    return tree.KIND, tree.encode(observer.position.folders)


def _bring(state: dict[str, Any], old: str, new: str) -> dict[str, str]:
    """Return where each file of a callback's state now is."""
    places = {}
    paths = {*state.get("best_k_models", ()), *(state.get(key) for key in _PATHS)} - {None, ""}
    for path in sorted(paths, key=lambda each: each == state.get("last_model_path")):
        name = os.path.relpath(path, state["dirpath"])
        source, target = (path, path) if name.startswith("..") else (os.path.join(old, name), os.path.join(new, name))
        if os.path.islink(source) and not os.path.lexists(target):
            brought = os.path.isdir(new) and files.point(target, os.path.join(new, os.readlink(source)))
        else:
            brought = files.duplicate(source, target)
        places[path] = target if brought else source
    return places


def _remove_other_names(folders: list[str], path: str) -> None:
    for folder in folders[:-1]:
        with contextlib.suppress(OSError):
            if os.path.samefile(other := os.path.join(folder, os.path.relpath(path, folders[-1])), path):
                os.unlink(other)


def follow(observer: FitObserver, checkpoint: dict[str, Any], stored: State | None) -> None:
    """Collective. Change the callbacks' states in `checkpoint`, before they are loaded."""
    saved: dict[str, list[str]] = tree.decode(stored[1]) if stored else {}
    observer.position.folders = dict(saved)
    note(observer)
    for key, callback in _savers(observer).items():
        state, folders = checkpoint.get("callbacks", {}).get(key), observer.position.folders.get(key, [])
        if not state or not state.get("dirpath"):
            continue
        old = saved[key][-1] if key in saved else files.local_path(state["dirpath"])
        if old and folders and old != folders[-1]:
            places = observer.session.decide(lambda _: _bring(state, old, str(callback.dirpath))) or {}  # noqa: B023
            state.update({name: places.get(state[name], state[name]) for name in _PATHS if name in state})
            state["best_k_models"] = {places.get(path, path): score for path, score in state["best_k_models"].items()}
        state["dirpath"] = callback.dirpath
        others = folders if observer.trainer.is_global_zero else []
        observer.loops.around_rotation(observer.patches, callback, functools.partial(_remove_other_names, others))
