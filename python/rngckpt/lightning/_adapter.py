"""Puts one fit's states into its checkpoints, and takes them out again."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base import files
from .._base.errors import Error, describe
from .._base.guard import theirs
from .._base.patches import Function, Patches, assign_item
from .._base.risks import Inexact, Reason
from .._base.versions import note_untested
from .._native import process
from .._native.run import policy
from .._runs.own import OwnRun, Rest, directory_of_step, remove_other_steps
from .._session.session import AT_SAVE, Session
from .._session.snapshot import Saved, Snapshot
from .._session.stores import MANIFEST, MANIFEST_FILE, RANK_DATA, InShards, Inside
from .._torch import objects, writer
from .._torch.ranks import Ranks
from .._torch.staging import Stage
from . import _edits, _folders, _hooks, _outputs
from ._choice import Choice
from ._compat import Loops
from ._hooks import Hook
from ._observer import FitObserver, generators_of, is_threaded
from ._resume import Resume
from ._stops import Stops

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def _unsupported(trainer: Trainer) -> str | None:
    kind = trainer.strategy.root_device.type
    return None if kind in ("cpu", "cuda") else f"a device of type {kind}"


class LightningAdapter:
    """It outlives its fit, for the checkpoints that are written afterwards."""

    observer: FitObserver
    run: OwnRun

    def __init__(self, trainer: Trainer) -> None:
        process.claim()
        self.trainer = trainer
        self.session = Session(Ranks(trainer.world_size), lambda: generators_of(trainer), "fit")
        self.guard = self.session.guard
        self.patches = Patches(self.guard)  # until the fit ends
        self.lasting = Patches(self.guard)
        self.stops: Stops | None = None
        self._stage = Stage()
        self.patches.callback(self._stage.clear)
        self._choice: Choice | None = None
        self._path: str | None = None  # of the checkpoint that is being saved
        self._shards: InShards | None = None  # and its store, if it is a directory
        self._source: str | None = None  # the directory that `entries` are from
        self._resume: Resume | None = None
        self._loaded = self._had_finished = False
        self.entries: dict[str, object] = {}  # of a checkpoint, while they still describe the run
        self._exception: BaseException | None = None

    def set_up(self) -> bool:
        """Collective. False if rng-ckpt is off for this fit, which has been said."""
        with self.guard:
            loops = Loops(self.trainer)
            if what := _unsupported(self.trainer):
                self.session.warn("a resume of this run is not exact", Reason.UNSUPPORTED(what))
                return False
            if self.trainer.is_global_zero:
                note_untested()
            self.observer = FitObserver(loops, self.session, self.patches)
            settings = self._policy = policy()
            self.run = OwnRun(self.session, settings, lambda: self.observer.trainer.global_step)
            if settings.resumes and not (self.observer.has_finder or self.trainer.fast_dev_run):
                self._choice = Choice(self.observer, self.run)
            self.stops = Stops(self.observer, self.run, settings, self)
            self.patches.wrap(loops.fit, "run", self._run_loop)
            loops.keep_last_linked(self.patches, files.point)
            self.lasting.wrap(self.trainer, "save_checkpoint", self._note_path)
            if settings.rehearsal:  # the real run must not find a rehearsal's checkpoints
                self.lasting.skip(self.trainer, "save_checkpoint")
                loops.keep_files(self.patches)
            writer.install(self.lasting, self.trainer.strategy, loops.package)
        if not self.session.start():
            self.patches.close()
            self.lasting.close()
            return False
        return True

    def end_fit(self, exception: BaseException | None = None) -> None:
        self._exception, self._resume = self._exception or exception, None
        if isinstance(exception, SystemExit) and exception.code:
            process.this().failure = describe(exception)
        with self.guard:
            self.patches.close()
            self.run.close()

    # ---- Saving.

    def _note_path(self, original: Function, filepath: str, *args: object, **kwargs: object) -> object:
        """No hook is told a checkpoint's path."""
        path, is_directory = filepath, self.observer.loops.saves_directories()
        if is_directory:
            path = theirs(self.trainer.strategy.broadcast, filepath)  # as the strategy does
            if self.trainer.is_global_zero and (local := files.local_path(path)) and os.path.isdir(local):
                Path(local, MANIFEST_FILE).unlink(missing_ok=True)
        with contextlib.ExitStack() as undo:
            assign_item(vars(self), "_path", path, undo)
            assign_item(vars(self), "_shards", None, undo)
            result = original(filepath, *args, **kwargs)
            if self._shards:
                self.session.complete(self._shards)
        return result

    def _directory(self, path: str | None) -> str | None:
        return files.local_path(path) if path and self.observer.loops.saves_directories() else None

    def save(self, checkpoint: dict[str, object]) -> None:
        """Whatever goes wrong, the checkpoint is written."""
        observer, hook, entries = self.observer, self.observer.hooks.running, dict[str, object]()
        resumable = bool(hook.name or observer.stopping_at or observer.final)  # exactly, that is
        record, directory = self.run.record if resumable else None, self._directory(self._path)
        self._shards = InShards(entries, directory, record) if directory else None
        store = self._shards or Inside(entries, self._path, record)
        if self.entries and (not self._exception or observer.stopping_at):
            if self._shards and self._source:
                self._shards.take_over(self.entries, self._source, self.trainer.global_rank)
            entries.update(self.entries)
        elif hook.name == _hooks.EXCEPTION or self._exception:
            self.session.skip_save(store, "it was saved on an exception, when ranks may be in different steps")
        elif self.session.try_save(store, checkpoint["global_step"], lambda: self._snapshot(hook, checkpoint)):
            self.entries, self._source = entries if observer.stopping_at else {}, directory
            if resumable and isinstance(self._path, (str, os.PathLike)) and (path := files.local_path(self._path)):
                self._count_unless_swapped(hook, path)
            if not (observer.stopping_at or observer.final):
                self._watch_rest_of(hook)
        self._shards = self._shards if entries else None
        checkpoint.update(entries)

    def _snapshot(self, hook: Hook, checkpoint: dict[str, object]) -> Snapshot:
        snapshot = self.observer.snapshot(hook)
        snapshot.states[_edits.NAME] = _edits.written(self.observer.loops, checkpoint)
        snapshot.states[_folders.NAME] = _folders.written(self.observer, hook, self._path)
        return snapshot

    def save_own(self, in_background: bool, finished: bool = False) -> str | None:
        """Collective. Return the checkpoint's path, if it has been written.

        It is not `trainer.save_checkpoint`, whose barrier the other ranks would wait at after a failure.
        """
        trainer, loops, written = self.trainer, self.observer.loops, list[str]()

        def write(path: str) -> Rest:
            with self.session.generators().preserved():
                checkpoint = loops.dump()
            if trainer.is_global_zero and finished:
                checkpoint[_outputs.KEY] = _outputs.note(loops)
            if loops.saves_directories():
                trainer.strategy.save_checkpoint(checkpoint, path)
            elif trainer.is_global_zero:
                save = writer.plugin_of(trainer.strategy).save_checkpoint
                self._stage.begin()
                may_wait = in_background and writer.is_stock(trainer.strategy, loops.package)
                if may_wait and (copy := self._stage.copied(checkpoint)):
                    return functools.partial(save, copy, path)
                save(checkpoint, path)
            written.append(self._path or path)
            return None

        def write_directory(parent: str) -> None:
            directory = f"{directory_of_step(parent, trainer.global_step)}-{os.urandom(4).hex()}"  # rank 0's counts
            self._note_path(write, directory)
            if self.run.record:
                remove_other_steps(directory)

        if self.run.path and not self.guard.off:
            self.run.write(write_directory if loops.saves_directories() else write, loops.saves_directories())
        return written[0] if written else None

    def finish(self, signalled: bool) -> None:
        """Training has ended. `should_stop` may mean that it is done, or that it is to go on in another start."""
        if not (self._choice and self.run.path) or self._policy.rehearsal:
            return
        trainer, observer = self.trainer, self.observer
        at_limit = 0 <= trainer.max_steps <= trainer.global_step or (
            0 <= trainer.max_epochs <= trainer.current_epoch and not observer.final
        )
        done = at_limit or bool(observer.position.stopped_early_by) or not (signalled or self._choice.given)
        if done or self._had_finished:
            self.run.set_finished(True)
        if not (self.run.schedule.is_off or self._had_finished):
            with contextlib.suppress(Error):
                place = Hook(_hooks.BETWEEN_EPOCHS)
                observer.stopping_at = observer.capture(place, finished=True) if done else observer.snapshot(place)
                self.save_own(False, done)
            observer.stopping_at, self.entries = None, {}
        self.run.close()

    def _watch_rest_of(self, hook: Hook) -> None:
        """A resume cannot enter the middle of a hook, so it would miss what that draws after saving."""
        if hook.name is None or isinstance(hook.owner, self.observer.loops.package.callbacks.Checkpoint):
            return
        generators = self.session.generators()
        before = generators.read()

        def compare() -> None:
            if generators.read() != before and not is_threaded():
                risk = Reason.DRAWS_AFTER_SAVE(f"{type(hook.owner).__name__}.{hook.name}")
                self.session.warn(AT_SAVE, risk, once=True, any_rank=True)

        self.observer.hooks.on_return.append(compare)

    def _count_unless_swapped(self, hook: Hook, path: str) -> None:
        """A hook may swap averaged weights in only to save them. The run must not resume from those."""
        stock = self.observer.loops.package.callbacks.ModelCheckpoint
        if not (record := self.run.record) or not hook.name or type(hook.owner) is stock:
            self.run.saved()
            return
        saved = self.observer.weights()
        self.observer.hooks.on_return.append(
            lambda: self.run.saved() if self.observer.weights() == saved else record.retract(path)
        )

    # ---- Restoring.

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Verify on every rank now. The generators are set later, after all of the user's set-up and seeding."""

        def check(saved: Saved) -> None:
            if edit := _edits.edit_in(self.observer.loops, checkpoint, saved.entry.states.get(_edits.NAME)):
                raise Inexact(Reason.NEW_STAGE(edit))
            if saved.entry.step != step and not step:
                raise Inexact(Reason.NEW_STAGE("the step was reset in the checkpoint"))
            if saved.entry.step != step:
                raise Error(
                    f"{self.trainer.ckpt_path} is of step {step}, but its states are of step {saved.entry.step}"
                )
            stock = self.observer.loops.package.callbacks
            if any(
                isinstance(each, (stock.LearningRateFinder, stock.BatchSizeFinder)) for each in self.trainer.callbacks
            ):
                raise Inexact(Reason.FINDER())

        self._loaded = True
        step = checkpoint.get("global_step")
        path = self.trainer.ckpt_path
        self._source = files.local_path(path) if path and os.path.isdir(path) else None
        store = InShards(checkpoint, self._source) if self._source else Inside(checkpoint, path)
        saved = self.session.load(store, None, check, said_step=step)
        if saved and self._policy.site_default and not self.session.all(self._is_same_run(saved)):
            self.session.give_up(saved.entry.step, Reason.NEW_STAGE("another job saved it, from another seed"))
            saved = None
        if self.run.resumed:
            loop = saved.parts["loop"].state if saved and saved.parts else {}
            self._had_finished = loop.get("finished", False)
            self.run.set_finished(self._had_finished)
            _folders.follow(self.observer, checkpoint, saved.entry.states.get(_folders.NAME) if saved else None)
        if saved:
            counters = checkpoint.get("loops", {}).get("fit_loop")
            self._resume = Resume(self.observer, saved, counters, self._had_finished, self.run.resumed)
            self.entries = {key: checkpoint[key] for key in (MANIFEST, RANK_DATA) if key in checkpoint and saved.parts}

    def _is_same_run(self, saved: Saved) -> bool:
        """Under a site's default, nobody has asked that a checkpoint's generators replace the script's seed."""
        seed = objects.seed_of(saved.parts["model"]) if saved.parts else None
        return saved.entry.same_job or seed == self.observer.attributes.seed

    def _run_loop(self, original: Function) -> None:
        if self.observer.tuning:
            original()
            return
        assert self.stops is not None
        self.stops.boundary.start()
        with self.observer.loops.noting_sigterm(), self.stops.boundary.training():
            if self._resume:
                resume, self._resume = self._resume, None
                resume.run(original, on_entry=self.entries.clear)
                return
            if not self._loaded:
                with contextlib.suppress(Error):
                    self.session.starting_afresh()
            original()
