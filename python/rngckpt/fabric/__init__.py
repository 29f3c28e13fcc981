"""Exact resumes for Lightning Fabric: `model, loader = rngckpt.fabric.track(fabric, model, loader)`."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._base.errors import Error
from .._base.patches import Function, Patches, attached
from .._session.session import Session
from .._session.stores import MANIFEST, RANK_DATA, Beside, Inside
from .._torch import writer
from .._torch.data.tracked import Position, StandIn, Stored, unwrapped
from .._torch.data.tracker import Tracker
from .._torch.tracking import Tracking
from . import _compat

__all__ = ["track"]

_CALL = "rngckpt.fabric.track"


class _FabricPosition(Position):
    """Fabric's wrapper counts the epochs, and begins one only when it is asked for the first batch."""

    def __init__(self, loader: Any, label: str, session: Session) -> None:
        if not _compat.is_fabric_loader(loader):
            raise Error(f"{_CALL} takes the loaders that fabric.setup_dataloaders returns")
        super().__init__(loader, label, session)

    def _follow(self) -> Tracker:
        tracker = Tracker(unwrapped(_compat.inner_loader(self.loader)), self.label, self.session.guard)
        _compat.set_inner_loader(self.loader, StandIn(tracker.loader, lambda: tracker))
        return tracker

    def _pass_on(self, epoch: int) -> None:
        pass

    def _sampler_epoch(self) -> None:
        return None

    def _begin(self) -> Iterator[Any]:
        return iter(self.loader)

    def _take_up(self) -> Iterator[Any]:
        if self.used:
            _compat.set_epochs_begun(self.loader, _compat.epochs_begun(self.loader) - 1)
        yield from self.loader

    def _source_state(self) -> Stored:
        return {"tracker": self.tracker.state(over=not self.used), "epochs": _compat.epochs_begun(self.loader)}

    def _restore_source(self, state: Stored) -> None:
        _compat.set_epochs_begun(self.loader, state["epochs"])


class _FabricAdapter:
    """The manifest goes inside a checkpoint that is one file, and into the directory of a sharded one."""

    def __init__(self, fabric: Any, package: Any) -> None:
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

    def _save(self, original: Function, path: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        entries: dict[str, Any] = {}
        if self._one_file and self.session.try_save(Inside(entries, path), self.session.steps):
            state = {**state, **entries}
        original(path, state, *args, **kwargs)
        if not self._one_file:
            self.session.try_save(Beside(path), self.session.steps)

    def _load(self, original: Function, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
        remainder = original(path, state, *args, **kwargs)
        entries = {key: remainder.pop(key) for key in (MANIFEST, RANK_DATA) if key in remainder}
        # Weights alone are no resume.
        if not state or (
            isinstance(state, Mapping) and not all(isinstance(v, torch.nn.Module) for v in state.values())
        ):
            self.session.restore(Inside(entries, path) if self._one_file else Beside(path))
        return remainder


def track(fabric: Any, *models_and_loaders: Any) -> Any:
    """Make `fabric.save` and `fabric.load` cover the generators, and these models and loaders. It draws no number.

    Give it what `fabric.setup` and `fabric.setup_dataloaders` return, before the first batch and before loading. It
    returns them with each loader wrapped: iterate the wrapper, and call its `set_epoch` at the start of each epoch.
    """
    homes = [cls.__module__ for cls in type(fabric).__mro__ if cls.__module__.endswith("fabric.fabric")]
    if not homes:
        raise Error(f"{_CALL} takes the Fabric first, not a {type(fabric).__name__}")
    adapter = attached(fabric, lambda: _FabricAdapter(fabric, importlib.import_module(homes[0].rpartition(".")[0])))
    return adapter.session.track(models_and_loaders, _FabricPosition, _compat.outermost_module)
