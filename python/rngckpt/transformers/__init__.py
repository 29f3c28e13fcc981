"""Exact resumes for Hugging Face's Trainer: `rngckpt.transformers.track(trainer)`, which `--rng-ckpt` does for you."""

from __future__ import annotations

from transformers import Trainer

from .._base.errors import Error
from .._base.patches import attached, wrap_class
from ._adapter import CALL, TrainerAdapter, train

__all__ = ["track"]


def track(trainer: Trainer) -> None:
    """Put every rank's states into this Trainer's checkpoints, and resume from them exactly. It draws no number."""
    if not isinstance(trainer, Trainer):
        raise Error(f"{CALL} takes a transformers.Trainer, not a {type(trainer).__name__}")
    wrap_class(Trainer, "train", train)
    attached(trainer, lambda: TrainerAdapter(trainer))
