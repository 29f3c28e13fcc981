"""The checkpoints of one call of `train`: which to resume from, the states in Trainer's, and those of our own."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import signal
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base import tree
from .._base.errors import Error, describe
from .._base.patches import Function, Patches
from .._native.context import States
from .._native.run import Kind, Policy, Trait
from .._native.signals import Handler
from .._runs import folders
from .._runs.launch import Launch
from .._runs.own import OwnRun, Rest, directory_of_step, remove_other_steps
from .._runs.traits import literal, of_model, setting
from .._session import background
from .._session.session import Session
from .._session.snapshot import Snapshot
from .._session.stores import MANIFEST_FILE, InDirectory
from .._torch.staging import Stage
from . import _compat

if TYPE_CHECKING:
    from transformers import Trainer

_UNFINISHED = "unfinished"
_FOLDER = "rngckpt.trainer.folder"
_SETTINGS = """seed data_seed num_train_epochs max_steps per_device_train_batch_size learning_rate
    gradient_accumulation_steps weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm lr_scheduler_type
    lr_scheduler_kwargs warmup_steps warmup_ratio optim optim_args label_smoothing_factor fp16 bf16
    neftune_noise_alpha"""
_OF_THIS_START = re.compile(r"_.*|.*token|logging_dir|run_name|local_rank|resume_from_checkpoint|distributed_state")


def _step_of(directory: str | Path) -> int:
    found = re.fullmatch(r"checkpoint-(\d+)(-again)?", Path(directory).name)
    return int(found[1]) if found else -1


def _is_stock(cls: type) -> bool:
    return cls.__module__.startswith(("transformers.", "rngckpt."))


def _traits(trainer: Trainer, given: str | None, outer: Launch) -> Iterator[Trait]:
    arguments = trainer.args
    yield literal("resume_from_checkpoint", given)
    yield literal("world_size", arguments.world_size)
    yield from (setting(name, getattr(arguments, name, None), outer) for name in _SETTINGS.split())
    rest = {name: value for name, value in vars(arguments).items() if not _OF_THIS_START.fullmatch(name)}
    subclasses = [each for each in type(trainer).__mro__[:-1] if not _is_stock(each)]
    constructors = (getattr(vars(each).get("__init__"), "__code__", None) for each in subclasses)
    added = {name for code in constructors if code for name in code.co_names}
    roots = {
        "args": types.SimpleNamespace(**rest),
        "trainer": types.SimpleNamespace(**{name: value for name, value in vars(trainer).items() if name in added}),
        "the trainer's class": subclasses,
        "the callbacks": [each for each in trainer.callback_handler.callbacks if not _is_stock(type(each))],
        "the optimizer": getattr(trainer.optimizer, "defaults", None),
        **{name: getattr(trainer, name, None) for name in ("train_dataset", "data_collator", "compute_loss_func")},
    }
    yield from of_model(trainer.model, roots, (trainer, arguments), Kind.DRAWN if outer.seeded else Kind.VARYING)


class Checkpoints:
    """A `trial` of a search for hyperparameters is left to its backend."""

    def __init__(
        self,
        trainer: Trainer,
        session: Session,
        policy: Policy,
        snapshot: Callable[[], Snapshot],
        trial: object,
        patches: Patches,
    ) -> None:
        self.policy, self.run = policy, OwnRun(session, policy, lambda: trainer.state.global_step)
        self.is_given = False  # the script has asked for a resume
        self._trainer, self._session, self._snapshot = trainer, session, snapshot
        self._trial, self._patches = trial, patches
        self._folder, self._resumed_from = trainer.args.output_dir, list[str]()
        self._stage = Stage()
        patches.callback(self._stage.clear)
        self._is_aside = False
        self._saved_step = -1
        _compat.hook_saves(patches, trainer, self._around_save, self._complete)
        patches.callback(self.run.close)

    # ---- Choosing.

    def choose(self, given: Any) -> object:
        """Collective. A checkpoint in the output folder is what the script takes for its newest, and we know better."""
        self.is_given = bool(given)
        if not self.policy.resumes or self._trial is not None:
            return given
        output = Path(self._trainer.args.output_dir).absolute()
        is_latest = given is True or bool(given and Path(given).absolute().parent == output)
        if given and is_latest and given is not True and not self._session.all(self._means_latest(given, output)):
            is_latest = False
        named = None if is_latest or not given else os.path.abspath(given)

        def describe_run(outer: Launch) -> list[Trait]:
            with self._session.generators().preserved():
                return list(_traits(self._trainer, named, outer))

        own = self.run.find(describe_run, bool(given), None, lambda _: None)
        self._saved_step = _step_of(own) if own else -1
        if own:
            self._resumed_from = [os.path.basename(own)]
            _compat.trust(self._patches, self._trainer, own)
        return own or given

    @staticmethod
    def _means_latest(given: str | Path, output: Path) -> bool:
        """At a requeue, the command names what was the latest when it was submitted."""
        newest = max(map(_step_of, output.glob("checkpoint-*")), default=-1)
        return _step_of(given) >= newest or os.environ.get("SLURM_RESTART_COUNT", "0") != "0"

    # ---- Trainer's own.

    def _around_save(self, save: Callable[[], None], directory: str) -> None:
        """A directory is complete while it has a manifest. The real run must not find a rehearsal's checkpoints."""
        if self._is_aside or not self.policy.rehearsal:
            if self._session.ranks.is_first():
                Path(directory, MANIFEST_FILE).unlink(missing_ok=True)
            save()

    def _complete(self, directory: str) -> None:
        if not self._is_aside:
            self._add_states(InDirectory(os.path.abspath(directory), self.run.record))

    def _snapshot_with_folder(self) -> Snapshot:
        snapshot = self._snapshot()
        snapshot.states[_FOLDER] = tree.KIND, tree.encode(os.path.abspath(self._folder))
        return snapshot

    def follow(self, states: States) -> None:
        """Collective. The run's checkpoints go on in its first start's folder."""
        if self.run.resumed and _FOLDER in states:
            folder = folders.chosen(self._session, tree.decode(states[_FOLDER][1]), self._folder, self._resumed_from)
            if folder != self._folder:
                self._folder = folder
                _compat.save_into(self._patches, self._trainer, folder)

    def _add_states(self, store: InDirectory) -> bool:
        step = self._trainer.state.global_step
        if is_saved := self._session.try_save(store, step, self._snapshot_with_folder):
            self._saved_step = step
            self.run.saved()
        return is_saved

    # ---- Ours.

    def save_own(self, in_background: bool = False) -> bool:
        self._saved_step = -1
        if self.run.path and not self._session.guard.off:
            self.run.write(functools.partial(self._write_own, in_background), records=True)
        return self._saved_step >= 0

    def _write_own(self, in_background: bool, parent: str) -> Rest:
        """It is written apart, since the last good checkpoint may be of the same step."""
        trainer, apart, failure = self._trainer, os.path.join(parent, _UNFINISHED), None
        deferred: list[Callable[[], object]] = []
        self._is_aside = True
        self._stage.begin()
        try:
            with self._session.generators().preserved(), _compat.saving_into(self._patches, trainer, apart) as aside:
                if in_background and self.run.record:
                    _compat.defer_large_files(aside, trainer, functools.partial(self._defer, apart, deferred))
                _compat.save_checkpoint(trainer, self._trial)
        except Exception as error:
            failure = describe(error)
        finally:
            self._is_aside = False
        written = InDirectory(directory_of_step(apart, trainer.state.global_step), self.run.record, is_unfinished=True)
        if not (self._session.all(failure is None) and self._add_states(written)):
            if self.run.record:
                shutil.rmtree(apart, ignore_errors=True)
            raise Error(failure or "another rank could not write its part")
        finish = functools.partial(self._finish_own, written, deferred)
        if self.run.record and not deferred:
            finish()
        return finish if deferred else None

    def _defer(
        self, folder: str, deferred: list[Callable[[], object]], write: Function, /, *args: object, **kwargs: object
    ) -> None:
        is_ours = len(args) == 2 and isinstance(args[0], dict) and str(args[1]).startswith(folder)
        if is_ours and (copy := self._stage.copied(args[0])):
            deferred.append(functools.partial(write, copy, args[1], **kwargs))
        else:
            write(*args, **kwargs)

    def _finish_own(self, written: InDirectory, deferred: list[Callable[[], object]]) -> None:
        """On rank 0."""
        source = Path(str(written.directory))
        target = source.parents[1] / source.name
        target = target.with_name(f"{target.name}-again") if (target / MANIFEST_FILE).exists() else target
        try:
            for write in deferred:
                write()
            shutil.rmtree(target, ignore_errors=True)
            source.rename(target)
            store = InDirectory(str(target), self.run.record)
            store.check()
            store.text = written.text
            self._session.complete(store)
        finally:
            shutil.rmtree(source.parent, ignore_errors=True)
            if (target / MANIFEST_FILE).exists():
                remove_other_steps(str(target))
            else:
                self._saved_step = -1

    def save_for_stop(self) -> bool:
        """Into the output folder, if the script keeps whole checkpoints there."""
        arguments, self._saved_step = self._trainer.args, -1
        if self.run.path and (arguments.save_strategy == "no" or arguments.save_only_model):
            self.save_own()
        else:
            _compat.save_checkpoint(self._trainer, self._trial)
        return self._session.all(self._saved_step >= 0)

    def stop_unsaved(self, number: int) -> None:
        self._session.warn("training goes on despite the stop signal", "no checkpoint could be stored")

    def stop_saving(self) -> bool:
        _compat.skip_saves(self._patches, self._trainer)
        return True

    def behind(self, number: int, handler: Handler) -> None:
        """Trainer has no handler that ends the program."""

    def terminated(self) -> SystemExit:
        return SystemExit(128 + signal.SIGTERM)

    def finish(self, is_done: bool) -> None:
        """A run counts as finished only with a checkpoint of its last step."""
        step = self._trainer.state.global_step
        background.wait()
        if not (self.run.schedule.is_off or self.policy.rehearsal or self._session.all(self._saved_step == step)):
            self.save_own()
        with contextlib.suppress(Error):
            if self.run.path and is_done and self._saved_step == step:
                self.run.set_finished(True)
