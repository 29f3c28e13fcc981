"""Exact resumes for a PyTorch loop of your own: `model, loader = rngckpt.pytorch.track(model, loader)`."""

from __future__ import annotations

import functools
from typing import Any

from ._torch.data.tracked import Position
from ._torch.tracking import program

__all__ = ["track"]


def track(*models_and_loaders: object) -> Any:
    """Make `rngckpt.save` and `rngckpt.restore` cover these models and loaders, and no others. It draws no number.

    Call it once models are wrapped in DDP, and before the first batch and the restore. It returns its arguments, with
    each loader wrapped: iterate the wrapper, and call its `set_epoch` at the start of each epoch.
    """
    models = tuple(each for each in models_and_loaders if not hasattr(each, "__iter__"))
    return program.track(models_and_loaders, functools.partial(Position, avoid=models))
