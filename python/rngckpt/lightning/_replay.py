"""What the set-up hooks, which a resume runs again, are and may change."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING

from .._base import plain, sums
from .._torch import replay
from . import _hooks
from ._compat import Loops

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

SET_UP_HOOKS = ("on_fit_start", _hooks.TRAIN_START)


def optimizing(trainer: Trainer) -> list[replay.Stateful]:
    return [*map(replay.unsharded, trainer.optimizers), *(config.scheduler for config in trainer.lr_scheduler_configs)]


def set_up_code(loops: Loops) -> list[str]:
    """Tells the hooks that the saved run had from those that the user has written for this one."""
    methods = (inspect.unwrap(each) for hook in SET_UP_HOOKS for each in _hooks.users_own(loops, hook))
    codes = (code for each in methods if (code := getattr(each, "__code__", None)))
    texts = (repr((c.co_code, c.co_names, [k for k in c.co_consts if type(k) in plain.SCALARS])) for c in codes)
    return sorted(sums.digest(text.encode())[:16] for text in texts)
