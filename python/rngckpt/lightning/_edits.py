"""Whether a checkpoint is loaded for another stage of training. Lightning then resumes it as it would without us."""

from __future__ import annotations

import contextlib
from typing import Any, TypedDict

from .._base import plain, sums, tree
from .._native.context import State
from ._compat import Loops
from ._model import training_callbacks

NAME = "rngckpt.lightning.written"

_COUNTERS = ("epoch_progress", "epoch_loop.batch_progress")


class Plan(TypedDict):
    """What the rest of a saved epoch relies on."""

    validates: bool
    monitors: list[str]


def plan_of(loops: Loops) -> Plan:
    plateaus = (config for config in loops.trainer.lr_scheduler_configs if config.reduce_on_plateau)
    return Plan(validates=bool(loops.trainer.enable_validation), monitors=[str(each.monitor) for each in plateaus])


def _checksums(loops: Loops, checkpoint: dict[str, Any]) -> dict[str, bytes]:
    fit = checkpoint.get("loops", {}).get("fit_loop", {})
    parts = {"the progress": [fit.get(name) for name in _COUNTERS]}
    for key in (each.state_key for each in training_callbacks(loops).values()):
        with contextlib.suppress(KeyError, AttributeError):
            items = checkpoint["callbacks"][key].items()
            parts[f"the state of {key}"] = [(name, each) for name, each in items if type(each) in (bool, int, float)]
    return dict(zip(parts, sums.read([plain.pieces(each) for each in parts.values()])))


def written(loops: Loops, checkpoint: dict[str, object]) -> State:
    """A checksum of the progress in a checkpoint, and one of each callback's numbers."""
    return tree.KIND, tree.encode(_checksums(loops, checkpoint))


def edit_in(loops: Loops, checkpoint: dict[str, Any], saved: State | None) -> str | None:
    if "fit_loop" not in checkpoint.get("loops", {}):
        return "the progress was taken out of the checkpoint"
    then, now = tree.decode(saved[1]) if saved else {}, _checksums(loops, checkpoint)
    return next(
        (f"{name} was edited in the checkpoint" for name in now if then.get(name, now[name]) != now[name]), None
    )


def change_in(loops: Loops, saved: Plan | None, changed: list[str]) -> str | None:
    """`changed` names the attributes that the user has changed."""
    now, stopping = plan_of(loops), loops.package.callbacks.EarlyStopping
    if saved and saved["validates"] != now["validates"]:
        return f"validation is now {'on' if now['validates'] else 'off'}"
    if saved and (new := set(now["monitors"]) - set(saved["monitors"])):
        return f"a scheduler now follows {min(new)}"
    stoppers = tuple(
        f"callbacks[{key}]." for key, each in training_callbacks(loops).items() if isinstance(each, stopping)
    )
    return "the settings of EarlyStopping have changed" if any(name.startswith(stoppers) for name in changed) else None
