"""Exact resumes for Accelerate: `model, loader = rngckpt.accelerate.track(accelerator, model, loader)`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from . import _frameworks_private as private
from . import _library, _process
from ._generators import States
from ._messages import Error
from ._prepared import Prepared
from ._replica import after_each_step
from ._training import Training

__all__ = ["track"]

_CALL = "rngckpt.accelerate.track"
_WITNESS = "torch.cpu"  # Accelerate saves this generator too


class _Keeper:
    def __init__(self, accelerator: Any) -> None:
        self.training = Training(_CALL, avoid=(accelerator,))
        self._directory = ""
        private.wrap(accelerator, "save_state", self._save)
        private.wrap(accelerator, "load_state", self._load)
        accelerator.register_load_state_pre_hook(self._note_directory)
        after_each_step(self)

    def rng_stepped(self, _optimizer: Any) -> None:
        loaders = self.training.loaders.values()
        if all(loader.rng_is_untouched() for loader in loaders):
            for loader in loaders:
                loader.rng_bypassed("training goes on without it; remove skip_first_batches, and iterate it as it is")

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Rank 0 writes the manifest once it has every rank's entry, so the directory is whole by then."""
        directory, training = original(*args, **kwargs), self.training
        training.save_quietly(training.capture, lambda context: context.save(os.fsencode(directory), training.steps))
        return directory

    def _note_directory(self, _models: Any, directory: str) -> None:
        self._directory = directory

    def _load(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        held = self.training.generators()
        before = held.read()
        result = original(*args, **kwargs)
        loaded, context = held.read(), _process.context()
        try:
            entry = context.fetch(os.fsencode(self._directory), _library.ANY_STEP)
            with context.failing_together():
                self._check_same_save(before, loaded, {} if entry.resized else entry.states)
            context.agree()
            self.training.restore(context, entry)
        except Error as error:
            held.write(before)
            context.tolerate(error)
            held.write(loaded)  # Accelerate's own are better than none
        return result

    def _check_same_save(self, before: States, loaded: States, saved: States) -> None:
        if _WITNESS in saved and loaded[_WITNESS] not in (before[_WITNESS], saved[_WITNESS]):
            raise Error(
                f"the files in {self._directory} are from two saves, as after a kill while it was overwritten; resume "
                "from another checkpoint, and save each under a name of its own"
            )


def track(accelerator: Any, *models_and_loaders: Any) -> Any:
    """Make `save_state` and `load_state` cover all generators, and these models and loaders. It draws no number.

    Give it what `accelerator.prepare` returns, before the first batch and before loading. It returns them with each
    loader wrapped: iterate the wrapper, call its `set_epoch` at the start of each epoch, and skip no batches yourself.
    """
    if not hasattr(accelerator, "register_load_state_pre_hook"):
        raise Error(f"{_CALL} takes the Accelerator first, not a {type(accelerator).__name__}")
    if "rng_keeper" not in vars(accelerator):
        accelerator.rng_keeper = _Keeper(accelerator)
    return accelerator.rng_keeper.training.track(models_and_loaders, Prepared)
