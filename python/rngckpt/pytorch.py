"""Exact resumes for a PyTorch loop of your own: `model, loader = rngckpt.pytorch.track(model, loader)`."""

from __future__ import annotations

from typing import Any

from . import _training
from ._loader import Tracker
from ._resumable import Resumable

__all__ = ["track"]


def track(*models_and_loaders: Any) -> Any:
    """Make `rngckpt.save` and `rngckpt.restore` cover these models and loaders, and no others. It draws no number.

    Call it once models are wrapped in DDP, and before the first batch and the restore. It returns its arguments, with
    each loader wrapped: iterate the wrapper, and call its `set_epoch` at the start of each epoch.
    """
    models = tuple(each for each in models_and_loaders if not hasattr(each, "__iter__"))

    def follow(loader: Any, label: str, speaks: bool) -> Resumable:
        return Resumable(loader, Tracker(loader, label, avoid=models), speaks)

    return _training.program.track(models_and_loaders, follow)
