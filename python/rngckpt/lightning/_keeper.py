"""Puts one fit's states into its checkpoints, and takes them out again."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from .. import _exchange, _process, _tree
from .._context import Context, Entry
from .._ddp import BucketLayout
from .._messages import Code, Error, WarnOnce, describe, warn
from . import _hooks, _rank_data, _writer
from ._private import Hook
from ._requeue import Requeue, Requeued
from ._resume import LEAD, Resume, restore_generators
from ._run import Run, Snapshot

MANIFEST = "rng_ckpt"
RANK_DATA = "rng_ckpt_data"

LOOP = "rngckpt.lightning.loop"
LOOP_KIND = "rngckpt.lightning.loop.1"
DATA = "rngckpt.lightning.data"
DOUBTS = "rngckpt.doubts"


class Keeper:
    def __init__(self, trainer: Any, callback: Any) -> None:
        self.run = Run(trainer, callback)
        self.trainer = trainer
        self._resume: Resume | None = None
        self._partial: tuple[Entry, list[str]] | None = None
        self._loaded = False
        self._stored: dict[str, Any] = {}  # the checkpoint's entries, while they still describe the run
        self._unrecorded = False
        self._say_once = WarnOnce()
        self._exception: BaseException | None = None
        try:
            self.context()
        except Error:
            self.run.close()
            raise
        Requeue(self.run, self.context, lambda: bool(self._stored))
        self.run.patches.wrap(self.run.loops.fit, "run", self._run_loop)
        _writer.install(trainer, self.run.loops.package)
        self.run.loops.keep_last_linked(self.run.patches, _writer.point)

    def context(self) -> Context:
        return _process.context(alone=self.trainer.world_size == 1, needs_group=True)

    def start(self) -> None:
        """The strategy has wrapped the model."""
        self.run.layout = BucketLayout(self.trainer.strategy.model)

    def close(self) -> None:
        self.run.close()
        self._resume = self._partial = None

    def interrupt(self, exception: BaseException) -> None:
        self._exception = exception
        self.close()

    # ---- Saving.

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Whatever goes wrong, the checkpoint is written."""
        self._unrecorded = False
        if self._stored and (not self._exception or isinstance(self._exception, Requeued)):
            checkpoint.update(self._stored)
            return
        try:
            hook = self.run.loops.running_hook()
            if hook.name == "on_exception" or self._exception:
                raise Error("it was saved on an exception, when ranks may be in the middle of different steps")
            entries = self._entries(self.run.snapshot(hook), checkpoint["global_step"])
            checkpoint.update(entries)
            self._stored = entries if self.run.stopping_at else {}
            self._unrecorded = True
            if not (self.run.stopping_at or self.run.final):
                self._watch_rest_of(hook)
        except Exception as error:
            reason = describe(error)
            if self.trainer.is_global_zero:
                warn(f"this checkpoint has no random states, so a resume from it will not be exact: {reason}")
            try:
                checkpoint[MANIFEST] = self.context().placeholder(reason)
            except Error:
                checkpoint.pop(MANIFEST, None)

    def _entries(self, snapshot: Snapshot, step: int) -> dict[str, Any]:
        if self.trainer.world_size > 1 and _exchange.default_group() is None:
            raise Error("the process group has ended, so the other ranks may be gone")
        context = self.context()
        if context.world_size != self.trainer.world_size:
            raise Error(f"the trainer has {self.trainer.world_size} ranks, but rng-ckpt finds {context.world_size}")
        buffers = {}
        with context.failing_together():
            if not snapshot.states:
                raise Error("; ".join(snapshot.doubts))
            buffers = self.run.model.buffers() if self.run.model and snapshot.loop else {}
        digests, values = _rank_data.collect(context.group, snapshot.data, buffers)
        doubts = list(snapshot.doubts)
        if digests is None:
            doubts.append("the ranks' gradients are too large to keep; save after an optimizer step")
        states = {**snapshot.states, DATA: (_tree.KIND, _tree.encode(digests or {}))}
        states[DOUBTS] = (_tree.KIND, _tree.encode(doubts))
        if snapshot.loop:
            states[LOOP] = (LOOP_KIND, snapshot.loop)
        context.put(states)
        entries: dict[str, Any] = {MANIFEST: context.save_memory(step)}
        if doubts and context.rank == 0:
            self._say_once(f"a resume from this checkpoint will not be exact: {'; '.join(doubts)}")
        return {**entries, RANK_DATA: values} if values else entries

    def _watch_rest_of(self, hook: Hook) -> None:
        """A resume cannot enter the middle of a hook, so it would miss what that draws after saving."""
        loops = self.run.loops
        if hook.name not in _hooks.HOOKS or isinstance(hook.owner, loops.package.callbacks.Checkpoint):
            return
        held = self.run.generators()
        before = held.read()

        def compare() -> None:
            if held.read() != before:
                self._say_once(
                    f"{type(hook.owner).__name__}.{hook.name} draws random numbers after it saves, so a resume from "
                    "its checkpoints will not be exact; save at the end of the hook"
                )

        loops.when_hook_returns(self.run.patches, hook, compare)

    def record(self, path: Any) -> None:
        """The checkpoint that `save` filled is about to be written to `path`."""
        unrecorded, self._unrecorded = self._unrecorded, False
        if unrecorded and self.trainer.is_global_zero and (local := _writer.local_path(path)):
            try:
                self.context().record(os.fsencode(local))
            except Error as error:
                self._say_once(f"`rng-ckpt latest` will not know of this checkpoint: {error}")

    # ---- Restoring.

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Verify on every rank now. The generators are set later, after all of the user's set-up and seeding."""
        self._loaded = True
        manifest, context = checkpoint.get(MANIFEST), self.context()
        if manifest is None:
            if self.trainer.is_global_zero:
                warn(f"{LEAD}: {self.trainer.ckpt_path} was saved without rng-ckpt")
            return
        try:
            entry = context.fetch_memory(manifest if isinstance(manifest, str) else "", checkpoint["global_step"])
            loop: Any = None
            data: dict[str, bytes] = {}
            doubts: list[str] = []
            with context.failing_together():
                loop, data, doubts = self._unpack(entry, checkpoint.get(RANK_DATA))
            context.agree()
        except Error as error:
            context.tolerate(Error(f"{self.trainer.ckpt_path}: {error}", error.code, error.rank))
            return
        finders = (
            self.run.loops.package.callbacks.LearningRateFinder,
            self.run.loops.package.callbacks.BatchSizeFinder,
        )
        if any(isinstance(callback, finders) for callback in self.trainer.callbacks):
            loop, doubts = None, [*doubts, "a finder callback reloads the model; run the Tuner before fit instead"]
        if context.unanimous(loop is not None):
            self._stored = {key: checkpoint[key] for key in (MANIFEST, RANK_DATA) if key in checkpoint}
            self._resume = Resume(self.run, context, entry, loop, data, doubts)
        else:
            self._partial = entry, doubts

    @staticmethod
    def _unpack(entry: Entry, values: Any) -> tuple[Any, dict[str, bytes], list[str]]:
        if entry.resized:  # the library has said that this is another run; the loaders' shares have changed
            return None, {}, []
        doubts = _tree.decode(entry.states[DOUBTS][1]) if DOUBTS in entry.states else []
        if LOOP not in entry.states:
            return None, {}, doubts or ["the checkpoint does not say where the loop stood"]
        kind, loop = entry.states[LOOP]
        if kind != LOOP_KIND:
            raise Error(f'"{LOOP}" is of the kind {kind}; upgrade rng-ckpt', Code.VERSION)
        return _tree.decode(loop), _rank_data.pick(_tree.decode(entry.states[DATA][1]), values), doubts

    def _run_loop(self, original: Callable[[], None]) -> None:
        if self.run.tuning:
            original()
        elif self._resume:
            self._resume.run(on_entry=self._stored.clear)
        elif self._partial:
            self.run.patches.wrap(self.run.loops.fit, "on_run_start", self._restore_generators_only)
            original()
        else:
            if not self._loaded:
                self.context().starting_afresh()
            original()

    def _restore_generators_only(self, start: Callable[[], None]) -> None:
        start()
        if self._partial and not self.run.tuning:
            (entry, doubts), self._partial = self._partial, None
            doubts += restore_generators(self.run, self.context(), entry)
            self.context().report(LEAD, doubts)
