"""Every use of a private part of Fabric and of Hugging Face's Trainer.

Checked against Fabric 2.2 and 2.6, and Transformers 5.17.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ._messages import Code, Error


def _get(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise _unknown(owner, f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def _unknown(owner: Any, what: str) -> Error:
    ours = ("transformers", "lightning", "lightning_fabric")
    packages = (cls.__module__.partition(".")[0] for cls in type(owner).__mro__)
    package = next((each for each in packages if each in ours), "the framework")
    release = f"{package} {getattr(sys.modules.get(package), '__version__', '')}".strip()
    return Error(f"{release} has no {what}, which rng-ckpt relies on; use a release that it supports", Code.VERSION)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method on one object. `wrapper` gets the original, then its arguments."""
    setattr(owner, name, functools.partial(wrapper, _get(owner, name)))


# ---- Fabric


def is_fabric_loader(loader: Any) -> bool:
    return any(cls.__name__ == "_FabricDataLoader" for cls in type(loader).__mro__)


def inner_loader(loader: Any) -> Any:
    return _get(loader, "_dataloader")


def set_inner_loader(loader: Any, inner: Any) -> None:
    loader._dataloader = inner


def passes_begun(loader: Any) -> int:
    """Fabric gives the sampler this number as the next epoch."""
    return int(_get(loader, "_num_iter_calls"))


def set_passes_begun(loader: Any, count: int) -> None:
    loader._num_iter_calls = count


def outermost_module(model: Any) -> Any:
    """Fabric's wrapper shows the user's module as its own, and hides DDP."""
    return getattr(model, "_forward_module", model)


# ---- Trainer

_LOSS_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged")
_EPOCH_ARGUMENTS = ("train_dataloader", "epoch", "steps_in_epoch", "epochs_trained", "steps_trained_in_current_epoch")


def _loop_module() -> Any:
    return sys.modules["transformers.trainer"]


def hook_trainer(trainer: Any, begin: Any, run_epoch: Any, save: Any) -> None:
    """`begin` gets the checkpoint to resume from, and may return the epoch and the batch at which to enter the loop.

    `run_epoch` gets a function that runs an epoch on a loader, Trainer's loader, the epoch, the most batches that it
    can have, and whether Trainer means to skip some. `save` gets a checkpoint's directory, once all but
    trainer_state.json is in it.
    """
    for name in ("_init_training_state", "_run_epoch", "_save_rng_state", "_load_rng_state"):
        _get(trainer, name)
    _get(_loop_module(), "skip_first_batches")
    starting = inspect.signature(_get(trainer, "_init_training_state"))
    running = inspect.signature(_get(trainer, "_run_epoch"))
    if "resume_from_checkpoint" not in starting.parameters or not set(_EPOCH_ARGUMENTS) <= set(running.parameters):
        raise _unknown(trainer, "training loop of the known form")

    def init_training_state(original: Any, *args: Any, **kwargs: Any) -> Any:
        own = original(*args, **kwargs)
        return begin(starting.bind(*args, **kwargs).arguments["resume_from_checkpoint"]) or own

    def epoch(original: Any, *args: Any, **kwargs: Any) -> None:
        given = running.bind(*args, **kwargs).arguments
        own, number, most_batches, first, skipped = (given[name] for name in _EPOCH_ARGUMENTS)
        skips = number == first and skipped > 0
        run_epoch(lambda loader: original(**given | {"train_dataloader": loader}), own, number, most_batches, skips)

    def save_rng_state(original: Any, output_dir: str) -> None:
        original(output_dir)
        save(output_dir)

    wrap(trainer, "_init_training_state", init_training_state)
    wrap(trainer, "_run_epoch", epoch)
    wrap(trainer, "_save_rng_state", save_rng_state)


@contextlib.contextmanager
def without_own_resume(trainer: Any) -> Iterator[None]:
    """Keep Trainer from skipping batches and from setting the generators."""
    module = _loop_module()
    skip = module.skip_first_batches
    module.skip_first_batches = lambda loader, *_: loader
    trainer._load_rng_state = lambda *_: None
    try:
        yield
    finally:
        module.skip_first_batches = skip
        del trainer._load_rng_state


def loss_sums(trainer: Any) -> list[Any]:
    """What Trainer's next line of log is averaged from."""
    return [_get(trainer, name) for name in _LOSS_SUMS]


def set_loss_sums(trainer: Any, sums: list[Any]) -> None:
    _get(trainer, "_tr_loss").copy_(sums[0])
    trainer._total_loss_scalar, trainer._globalstep_last_logged = sums[1:]
