"""Every use of a private part of Hugging Face's Trainer. These are the parts that 4.57 and 5.x have in common."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from .._base.guard import theirs
from .._base.patches import Function, Patches, assign_item
from .._base.versions import Missing, Tested
from .._runs.own import directory_of_step

if TYPE_CHECKING:
    from torch import Tensor
    from torch.utils.data import DataLoader
    from transformers import Trainer

TESTED = Tested("transformers")

_NEEDED = """_inner_training_loop _load_callback_state _maybe_log_save_evaluate _evaluate _save_checkpoint
    _get_output_dir _save_rng_state _load_rng_state set_initial_training_values state.save_to_json
    state.init_training_references _load_optimizer_and_scheduler"""


def _loop_module() -> ModuleType:
    return sys.modules["transformers.trainer"]


def check(trainer: Trainer) -> None:
    TESTED.require(trainer, _NEEDED)
    TESTED.require(_loop_module(), "skip_first_batches")


class _Step(int):
    """Trainer divides its step by the steps in an epoch to find where to go on. This gives it our answer."""

    entry: tuple[int, int]

    def __floordiv__(self, _other: int) -> int:
        return self.entry[0]

    def __mod__(self, _other: int) -> int:
        return self.entry[1]


def hook_loop(
    patches: Patches,
    trainer: Trainer,
    planned: Callable[[int], None],
    begin: Callable[[str], tuple[int, int]],
    after_step: Callable[[Callable[[], None], Tensor], None],
) -> None:
    """`planned` gets the steps in an epoch. `begin` gets the checkpoint, and returns the epoch and its steps so far.

    `after_step` gets a function that logs, evaluates and saves, and the sum of the losses.
    """
    checkpoints: list[str] = []

    def loop(original: Function, *args: object, **kwargs: object) -> object:
        checkpoints[:] = [str(kwargs["resume_from_checkpoint"])]
        return original(*args, **kwargs)

    def plan(original: Function, *args: object, **kwargs: object) -> object:
        values = original(*args, **kwargs)
        planned(values[1])
        return values

    def state_loaded() -> None:
        state, step = trainer.state, _Step(trainer.state.global_step)
        step.entry = begin(checkpoints[0])
        entering = patches.enter_context(Patches(patches.guard, always=True))
        entering.observe(state, "init_training_references", before=entering.close)
        assign_item(vars(state), "global_step", step, entering)

    def report(original: Function, loss: Tensor, *args: object, **kwargs: object) -> None:
        after_step(functools.partial(original, loss, *args, **kwargs), loss)

    def sort_columns() -> None:
        """They come partly from a set, in another order in each process. Trainer only looks names up in them."""
        if isinstance(trainer._signature_columns, list):
            trainer._signature_columns.sort()

    patches.observe(trainer, "_set_signature_columns_if_needed", after=sort_columns)
    patches.wrap(trainer, "_inner_training_loop", loop)
    patches.wrap(trainer, "set_initial_training_values", plan)
    patches.observe(trainer, "_load_callback_state", after=state_loaded)
    patches.wrap(trainer, "_maybe_log_save_evaluate", report)


def skip_own_resume(patches: Patches, trainer: Trainer, loader: DataLoader) -> None:
    """Keep Trainer from skipping batches of `loader`, and from setting the generators."""
    patches.wrap(_loop_module(), "skip_first_batches", lambda *_: loader, subject=loader)
    patches.skip(trainer, "_load_rng_state")


def skip_evaluation(patches: Patches, trainer: Trainer) -> None:
    patches.skip(trainer, "_evaluate")


# ---- The log.


def loss_sum(trainer: Trainer) -> Tensor:
    """As training begins: the tensor that the losses are added to. In 4.x it is a variable of the loop."""
    frame = inspect.currentframe()
    while frame and not hasattr(trainer, "_tr_loss"):
        if frame.f_code.co_name == "_inner_training_loop" and "tr_loss" in frame.f_code.co_varnames:
            return frame.f_locals["tr_loss"]
        frame = frame.f_back
    if not frame:
        raise Missing(f"{TESTED.release} has no training loop of the known form")
    return trainer._tr_loss


def logged_sums(trainer: Trainer) -> tuple[float, int]:
    return trainer._total_loss_scalar, trainer._globalstep_last_logged


def set_logged_sums(trainer: Trainer, total: float, step: int) -> None:
    TESTED.assign(trainer, _total_loss_scalar=total, _globalstep_last_logged=step)


# ---- Checkpoints.


def trust(patches: Patches, trainer: Trainer, checkpoint: str) -> None:
    """Trainer refuses an optimizer's state that holds objects. This job has written `checkpoint` itself."""

    def load(original: Function, *args: object, **kwargs: object) -> object:
        is_ours = args and isinstance(args[0], str) and os.path.dirname(args[0]) == checkpoint
        return original(*args, **(kwargs | {"weights_only": False} if is_ours else kwargs))

    def load_optimizer(original: Function, *args: object, **kwargs: object) -> object:
        with Patches(patches.guard) as loading:
            loading.wrap(sys.modules["torch"], "load", load)
            return original(*args, **kwargs)

    patches.wrap(trainer, "_load_optimizer_and_scheduler", load_optimizer)


def hook_saves(patches: Patches, trainer: Trainer, around: Function, complete: Callable[[str], None]) -> None:
    """`around` gets a function that saves, and the checkpoint's directory.

    `complete` gets the directory once this rank has written all of its files, and before older ones are removed.
    """
    unfinished = patches.enter_context(Patches(patches.guard))

    def save(original: Function, model: object, trial: object, *args: object, **kwargs: object) -> None:
        directory = directory_of_step(trainer._get_output_dir(trial=trial), trainer.state.global_step)
        with unfinished:
            around(functools.partial(original, model, trial, *args, **kwargs), directory)

    def save_rng_state(original: Function, output_dir: str) -> None:
        def finish() -> None:
            unfinished.close()
            complete(output_dir)

        original(output_dir)
        if trainer.args.should_save:  # its last file is trainer_state.json
            unfinished.observe(trainer.state, "save_to_json", after=finish)
        else:
            finish()

    patches.wrap(trainer, "_save_checkpoint", save)
    patches.wrap(trainer, "_save_rng_state", save_rng_state)


def save_into(patches: Patches, trainer: Trainer, parent: str) -> None:
    patches.skip(trainer, "_get_output_dir", parent)


def skip_saves(patches: Patches, trainer: Trainer) -> None:
    patches.skip(trainer, "_save_checkpoint")


def defer_large_files(patches: Patches, trainer: Trainer, defer: Function) -> None:
    """`defer` gets the function that writes, the contents and the path. A subclass may read its files back."""
    stock, names = _loop_module().Trainer, ("_save_checkpoint", "_save", "save_model", "_save_optimizer_and_scheduler")
    is_stock = all(getattr(type(trainer), name) is getattr(stock, name) for name in names)
    if is_stock and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        patches.wrap(sys.modules["torch"], "save", defer)
        patches.wrap(importlib.import_module("safetensors.torch"), "save_file", defer)
        patches.wrap(importlib.import_module("transformers.modeling_utils"), "safe_save_file", defer)


def save_checkpoint(trainer: Trainer, trial: object) -> None:
    theirs(trainer._save_checkpoint, trainer.model_wrapped, trial)


@contextlib.contextmanager
def saving_into(patches: Patches, trainer: Trainer, parent: str) -> Iterator[Patches]:
    """A whole checkpoint, which is neither rotated, nor uploaded, nor taken for the best."""
    never = type(trainer.args.save_strategy)("no")
    settings = {"save_strategy": never, "save_only_model": False, "save_total_limit": None, "push_to_hub": False}
    with Patches(patches.guard) as aside:
        save_into(aside, trainer, parent)
        for name, value in settings.items():
            assign_item(vars(trainer.args), name, value, aside)
        yield aside
