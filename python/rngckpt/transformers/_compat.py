"""Every use of a private part of Hugging Face's Trainer."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from .._base.patches import Function, Patches
from .._base.versions import Missing, Tested

TESTED = Tested("transformers", "5.17", "5.17")

_EPOCH_ARGUMENTS = ("train_dataloader", "epoch", "steps_in_epoch", "epochs_trained", "steps_trained_in_current_epoch")


def _loop_module() -> Any:
    return sys.modules["transformers.trainer"]


def hook_trainer(
    patches: Patches, trainer: Any, begin: Function, run_epoch: Function, save: Callable[[str], None]
) -> None:
    """`begin` gets the checkpoint to resume from, and may return the epoch and the batch at which to enter the loop.

    `run_epoch` gets a function that runs an epoch on a loader, Trainer's loader, the epoch, the most batches that it
    can have, and whether Trainer means to skip some. `save` gets a checkpoint's directory, once this rank has written
    all of its files and before older checkpoints are removed.
    """
    TESTED.require(trainer, "_init_training_state _run_epoch _save_rng_state _load_rng_state state.save_to_json")
    TESTED.require(_loop_module(), "skip_first_batches")
    starting, running = inspect.signature(trainer._init_training_state), inspect.signature(trainer._run_epoch)
    if "resume_from_checkpoint" not in starting.parameters or not set(_EPOCH_ARGUMENTS) <= set(running.parameters):
        raise Missing(f"{TESTED.release} has no training loop of the known form")
    unfinished = patches.enter_context(Patches(patches.guard))

    def init_training_state(original: Function, *args: Any, **kwargs: Any) -> Any:
        own = original(*args, **kwargs)
        return begin(starting.bind(*args, **kwargs).arguments["resume_from_checkpoint"]) or own

    def epoch(original: Function, *args: Any, **kwargs: Any) -> None:
        given = running.bind(*args, **kwargs).arguments
        own, number, most_batches, first, skipped = (given[name] for name in _EPOCH_ARGUMENTS)
        skips = number == first and skipped > 0
        run_epoch(lambda loader: original(**given | {"train_dataloader": loader}), own, number, most_batches, skips)

    def save_rng_state(original: Function, output_dir: str) -> None:
        def finish() -> None:
            unfinished.close()
            save(output_dir)

        original(output_dir)
        if trainer.args.should_save:  # its last file is trainer_state.json
            unfinished.observe(trainer.state, "save_to_json", after=finish)
        else:
            finish()

    patches.wrap(trainer, "_init_training_state", init_training_state)
    patches.wrap(trainer, "_run_epoch", epoch)
    patches.wrap(trainer, "_save_rng_state", save_rng_state)


def skip_own_resume(patches: Patches, trainer: Any, loader: Any) -> None:
    """Keep Trainer from skipping batches of `loader`, and from setting the generators."""
    patches.wrap(_loop_module(), "skip_first_batches", lambda *_: loader, subject=loader)
    patches.skip(trainer, "_load_rng_state")


def loss_sums(trainer: Any) -> list[Any]:
    """What Trainer's next line of log is averaged from."""
    return [trainer._tr_loss.clone(), trainer._total_loss_scalar, trainer._globalstep_last_logged]


def set_loss_sums(trainer: Any, sums: list[Any]) -> None:
    trainer._tr_loss.copy_(sums[0])
    TESTED.assign(trainer, _total_loss_scalar=sums[1], _globalstep_last_logged=sums[2])
