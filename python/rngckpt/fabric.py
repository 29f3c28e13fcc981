"""Exact resumes for Lightning Fabric: `model, loader = rngckpt.fabric.track(fabric, model, loader)`."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from . import _frameworks_private as private
from . import _library, _process
from ._context import Context
from ._loader import Tracker
from ._messages import Code, Error
from ._resumable import Resumable, StandIn, unwrapped
from ._training import Training
from .lightning import _writer
from .lightning._keeper import MANIFEST

__all__ = ["track"]

_CALL = "rngckpt.fabric.track"


class _Loader(Resumable):
    """Fabric's wrapper counts the epochs, and begins a pass only when it is asked for the first batch."""

    def __init__(self, loader: Any, label: str, speaks: bool) -> None:
        if not private.is_fabric_loader(loader):
            raise Error(f"{_CALL} takes the loaders that fabric.setup_dataloaders returns")
        inner = unwrapped(private.inner_loader(loader))
        super().__init__(loader, Tracker(inner, label), speaks)
        private.set_inner_loader(loader, StandIn(inner, lambda: self._tracker))

    def _pass_on(self, epoch: int) -> None:
        pass

    def _sampler_epoch(self) -> None:
        return None

    def _begin(self) -> Iterator[Any]:
        return iter(self._loader)

    def _take_up(self) -> Iterator[Any]:
        if self._used:
            private.set_passes_begun(self._loader, private.passes_begun(self._loader) - 1)
        yield from self._loader

    def _source_state(self) -> dict[str, Any]:
        return {"tracker": self._tracker.state(over=not self._used), "passes": private.passes_begun(self._loader)}

    def _restore_source(self, state: dict[str, Any]) -> list[str]:
        private.set_passes_begun(self._loader, state["passes"])
        return self._tracker.restore(state["tracker"])


class _Keeper:
    """The manifest goes inside a checkpoint that is one file, and into the directory of a sharded one."""

    def __init__(self, fabric: Any) -> None:
        self.training = Training(_CALL, avoid=(fabric, fabric.strategy))
        bases = (cls.__module__ for cls in type(fabric).__mro__ if cls.__module__.endswith("fabric.fabric"))
        package = importlib.import_module(next(bases).rpartition(".")[0])
        strategy, strategies = fabric.strategy, importlib.import_module(f"{package.__name__}.strategies")
        single = (strategies.SingleDeviceStrategy, strategies.DataParallelStrategy, strategies.DDPStrategy)
        self._one_file = isinstance(strategy, single) and not isinstance(strategy, strategies.DeepSpeedStrategy)
        if self._one_file:
            _writer.install(fabric, package)
        private.wrap(fabric, "save", self._save)
        private.wrap(fabric, "load", self._load)

    def _save(self, original: Callable[..., None], path: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        entries, local, step = {}, _writer.local_path(path), self.training.steps

        def embed(context: Context) -> None:
            entries[MANIFEST] = context.save_memory(step)
            if local and context.rank == 0:
                try:
                    context.record(os.fsencode(local))
                except Error as error:
                    self.training.say_once(f"`rng-ckpt latest` will not know of this checkpoint: {error}")

        if self._one_file:
            self.training.save_quietly(self.training.capture, embed)
        original(path, {**state, **entries} if entries else state, *args, **kwargs)
        if not self._one_file:
            self.training.save_quietly(self.training.capture, lambda context: context.save(os.fsencode(path), step))

    def _load(self, original: Callable[..., Any], path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
        remainder = original(path, state, *args, **kwargs)
        manifest = remainder.pop(MANIFEST, None)
        if state and (not isinstance(state, Mapping) or all(isinstance(v, torch.nn.Module) for v in state.values())):
            return remainder  # weights alone are no resume
        context = _process.context()
        try:
            if not self._one_file:
                entry = context.fetch(os.fsencode(path), _library.ANY_STEP)
            elif manifest is None:
                raise Error(f"{path} was saved without rng-ckpt", Code.NONE)
            else:
                entry = context.fetch_memory(manifest if isinstance(manifest, str) else "", _library.ANY_STEP)
            self.training.restore(context, entry)
        except Error as error:
            context.tolerate(error)
        return remainder


def track(fabric: Any, *models_and_loaders: Any) -> Any:
    """Make `fabric.save` and `fabric.load` cover the generators, and these models and loaders. It draws no number.

    Give it what `fabric.setup` and `fabric.setup_dataloaders` return, before the first batch and before loading. It
    returns them with each loader wrapped: iterate the wrapper, and call its `set_epoch` at the start of each epoch.
    """
    if not any(cls.__module__.endswith("fabric.fabric") for cls in type(fabric).__mro__):
        raise Error(f"{_CALL} takes the Fabric first, not a {type(fabric).__name__}")
    if "rng_keeper" not in vars(fabric):
        fabric.rng_keeper = _Keeper(fabric)
    return fabric.rng_keeper.training.track(models_and_loaders, _Loader, private.outermost_module)
