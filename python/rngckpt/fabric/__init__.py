"""Exact resumes for Lightning Fabric: `model, loader = rngckpt.fabric.track(fabric, model, loader)`."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from .._base.errors import Error
from .._base.patches import Function, Patches, attached
from .._session.stores import MANIFEST, RANK_DATA, Beside, Inside
from .._torch import writer
from .._torch.tracking import Tracking
from . import _compat
from ._loader import FabricPosition

if TYPE_CHECKING:
    from types import ModuleType

    from lightning.fabric import Fabric

__all__ = ["track"]

_CALL = "rngckpt.fabric.track"


class _FabricAdapter:
    """The manifest goes inside a checkpoint that is one file, and into the directory of a sharded one."""

    def __init__(self, fabric: Fabric, package: ModuleType) -> None:
        self.session = Tracking(_CALL, (fabric, fabric.strategy), _compat.tested(package))
        self._patches = Patches(self.session.guard)
        strategy, strategies = fabric.strategy, importlib.import_module(f"{package.__name__}.strategies")
        single = (strategies.SingleDeviceStrategy, strategies.DataParallelStrategy, strategies.DDPStrategy)
        self._one_file = isinstance(strategy, single) and not isinstance(strategy, strategies.DeepSpeedStrategy)
        self._patches.wrap(fabric, "save", self._save)
        self._patches.wrap(fabric, "load", self._load)
        if self._one_file:
            with self.session.guard:
                writer.install(self._patches, strategy, package)

    def _save(self, original: Function, path: object, state: Any, *args: object, **kwargs: object) -> None:
        entries: dict[str, Any] = {}
        if self._one_file and self.session.try_save(Inside(entries, path), self.session.steps):
            state = {**state, **entries}
        original(path, state, *args, **kwargs)
        if not self._one_file:
            self.session.try_save(Beside(path), self.session.steps)

    def _load(self, original: Function, path: object, state: object = None, *args: object, **kwargs: object) -> Any:
        remainder = original(path, state, *args, **kwargs)
        entries = {key: remainder.pop(key) for key in (MANIFEST, RANK_DATA) if key in remainder}
        # Weights alone are no resume.
        if not state or (
            isinstance(state, Mapping) and not all(isinstance(v, torch.nn.Module) for v in state.values())
        ):
            self.session.restore(Inside(entries, path) if self._one_file else Beside(path))
        return remainder


def track(fabric: Fabric, *models_and_loaders: object) -> Any:
    """Make `fabric.save` and `fabric.load` cover the generators, and these models and loaders. It draws no number.

    Give it what `fabric.setup` and `fabric.setup_dataloaders` return, before the first batch and before loading. It
    returns them with each loader wrapped: iterate the wrapper, and call its `set_epoch` at the start of each epoch.
    """
    homes = [cls.__module__ for cls in type(fabric).__mro__ if cls.__module__.endswith("fabric.fabric")]
    if not homes:
        raise Error(f"{_CALL} takes the Fabric first, not a {type(fabric).__name__}")
    adapter = attached(fabric, lambda: _FabricAdapter(fabric, importlib.import_module(homes[0].rpartition(".")[0])))
    return adapter.session.track(models_and_loaders, FabricPosition, _compat.outermost_module)
