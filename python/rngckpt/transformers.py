"""Exact resumes for Hugging Face's Trainer: `rngckpt.transformers.track(trainer)`.

Trainer works out from its step where to go on, and so misses what followed a checkpoint in its epoch. Here a
checkpoint says where the loop stood, and the loop is entered there, if need be with no batch left in the epoch.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from . import _frameworks_private as private
from . import _generators, _process
from ._context import Context, Entry
from ._generators import States
from ._messages import Error
from ._prepared import Prepared
from ._resumable import Resumable
from ._training import Training

__all__ = ["track"]

_CALL = "rngckpt.transformers.track"
_HOLDERS = ("eval_dataset", "compute_metrics", "compute_loss_func")  # the loader covers the train data and collator


@functools.cache
def _accept_numbered_cpus() -> None:
    """On several CPU ranks Trainer loads its optimizer onto "cpu:0", a device that torch.load does not know."""
    torch.serialization.register_package(11, lambda _: None, lambda data, at: data if at.startswith("cpu:") else None)


class _Keeper:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._training = Training(_CALL, avoid=(trainer, trainer.accelerator))
        self._evaluation: dict[str, Resumable] = {}
        self._reset()
        private.hook_trainer(trainer, self._begin, self._run_epoch, self._save)
        private.wrap(trainer, "get_eval_dataloader", self._evaluation_loader)
        private.wrap(trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin)
        private.wrap(trainer.callback_handler, "on_epoch_end", self._on_epoch_end)
        private.wrap(trainer.callback_handler, "on_save", self._on_save)

    def _reset(self) -> None:
        self._loader: Resumable | None = None
        self._entry: Entry | None = None  # fetched, and not yet restored
        self._place: dict[str, Any] = {}  # where the loop is to be entered
        self._epoch = self._most_batches = 0
        self._epoch_over = False
        self._epoch_start: States = {}
        self._skipping = False  # Trainer is finding its own way back into this epoch
        self._final: tuple[States, list[str]] | None = None

    def _users_callbacks(self, hook: str | None = None) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        own = [each for each in callbacks if not type(each).__module__.startswith("transformers.")]
        return [c for c in own if hook is None or getattr(type(c), hook, None) is not getattr(TrainerCallback, hook)]

    # ---- Following the loop.

    def _begin(self, checkpoint: Any) -> tuple[int, int] | None:
        self._reset()
        if checkpoint is not None:
            self._fetch(checkpoint)
        return (self._place["epoch"], self._place["batches"]) if self._place else None

    def _track(self) -> None:
        trainer, training = self._trainer, self._training
        self._loader = training.track([trainer.model_wrapped, trainer.callback_handler.train_dataloader], Prepared)[1]
        training.roots = {f"callbacks[{index}]": each for index, each in enumerate(self._users_callbacks())}
        for name, value in vars(trainer).items():
            if name in _HOLDERS or _generators.kind_of(value):
                training.roots[f"trainer.{name}"] = value

    def _evaluation_loader(self, original: Callable[..., Any], eval_dataset: Any = None) -> Any:
        """Trainer keeps a loader that has persistent workers, and makes any other anew each time."""
        loader = original(eval_dataset)
        if not self._trainer.args.dataloader_persistent_workers:
            return loader
        key = eval_dataset if isinstance(eval_dataset, str) else ""
        if key not in self._evaluation:
            self._evaluation[key] = self._training.keep_loader(f"evaluation loader {key}".strip(), loader, Prepared)
        return self._evaluation[key] if self._evaluation[key].dataset is loader.dataset else loader

    def _on_epoch_begin(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._loader is None:
            self._track()
        self._epoch_over = False
        if self._entry and self._place.get("batches"):
            held = self._training.generators()
            with held.preserved():  # the callbacks draw what they drew when this epoch first began
                held.write(self._place["epoch_start"])
                control = original(*args, **kwargs)
            self._restore()
            return control
        if self._entry:
            self._restore()
        self._epoch_start = self._training.generators().read() if self._users_callbacks("on_epoch_begin") else {}
        return original(*args, **kwargs)

    def _run_epoch(self, run: Callable[[Any], None], own: Any, epoch: int, most_batches: int, skips: bool) -> None:
        place, self._place = self._place, {}
        self._epoch, self._most_batches, self._skipping = epoch, most_batches, skips and not place
        if not place:
            run(own if self._skipping else self._loader)
            return
        state = self._trainer.state
        done = state.global_step >= state.max_steps or place["stopped_early"]
        self._trainer.control.should_training_stop |= done
        with private.without_own_resume(self._trainer):
            run([] if done or place["ran_out"] else self._loader)

    def _on_epoch_end(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._loader is not None
        used, ended = self._loader.rng_progress()
        if self._trainer.control.should_training_stop and not ended and used < self._most_batches:
            # What follows happens only because training stops here, and a later run may go further.
            with contextlib.suppress(Error):  # a save reports it
                self._final = self._capture(_process.context())
        self._loader.rng_leave()
        self._epoch_over = True
        return original(*args, **kwargs)

    # ---- Saving.

    def _capture(self, context: Context) -> tuple[States, list[str]]:
        trainer, doubts = self._trainer, []
        if self._final:
            return self._final
        if self._loader is None or (self._skipping and not self._epoch_over):
            doubts = ["it is from an epoch that rng-ckpt did not see begin; resume from a later one"]
            return self._training.capture(context, doubts=doubts)
        used, ended = self._loader.rng_progress()
        callbacks = trainer.callback_handler.callbacks
        if not trainer.args.restore_callback_states_from_checkpoint:
            stateful = [type(each).__name__ for each in callbacks if isinstance(each, ExportableState)]
            doubts = [f"{name} has a state; set restore_callback_states_from_checkpoint=True" for name in stateful]
        stoppers = [each for each in callbacks if isinstance(each, EarlyStoppingCallback)]
        place = {
            "epoch": self._epoch + self._epoch_over,
            "batches": 0 if self._epoch_over else used,
            "ran_out": ended and not self._epoch_over,
            "epoch_start": {} if self._epoch_over else self._epoch_start,
            "losses": private.loss_sums(trainer),
            "evaluation": list(self._evaluation),
            "stopped_early": any(s.early_stopping_patience_counter >= s.early_stopping_patience for s in stoppers),
        }
        return self._training.capture(context, place, doubts)

    def _save(self, directory: str) -> None:
        step = self._trainer.state.global_step
        self._training.save_quietly(self._capture, lambda context: context.save(os.fsencode(directory), step))

    def _on_save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._users_callbacks("on_save"):
            return original(*args, **kwargs)
        held = self._training.generators()
        before = held.read()
        control = original(*args, **kwargs)
        if held.read() != before:
            self._training.say_once(
                "a callback draws random numbers in on_save, after the checkpoint is written, so a resume will not be "
                "exact; draw in on_step_end or on_evaluate"
            )
        return control

    # ---- Restoring.

    def _fetch(self, checkpoint: Any) -> None:
        """Verify on every rank now. The generators are set as the loop begins, after all set-up and seeding."""
        context = _process.context()
        place: dict[str, Any] = {}
        try:
            entry = context.fetch(os.fsencode(checkpoint), self._trainer.state.global_step)
            with context.failing_together():
                place = Training.saved(entry)["extra"] or {}
            context.agree()
        except Error as error:
            context.tolerate(error)
            return
        if self._trainer.args.ignore_data_skip and place.get("batches"):
            context.report("this resume is not exact", ["ignore_data_skip=True begins the epoch again; turn it off"])
        else:
            self._entry, self._place = entry, place

    def _restore(self) -> None:
        entry, self._entry = self._entry, None
        assert entry is not None
        context = _process.context()
        with context.failing_together():
            for key in self._place.get("evaluation", ()):
                self._trainer.get_eval_dataloader(key or None)
        try:
            context.agree()
            self._training.restore(context, entry)
        except Error as error:
            context.tolerate(error)
            self._place = {}
        if self._place:
            private.set_loss_sums(self._trainer, self._place["losses"])
            self._epoch_start = self._place["epoch_start"]


def track(trainer: Any) -> None:
    """Put every rank's states into this Trainer's checkpoints, and resume from them exactly. It draws no number."""
    if not isinstance(trainer, Trainer):
        raise Error(f"{_CALL} takes a transformers.Trainer, not a {type(trainer).__name__}")
    if "rng_keeper" not in vars(trainer):
        _accept_numbered_cpus()
        trainer.rng_keeper = _Keeper(trainer)
