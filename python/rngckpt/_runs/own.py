"""One training run's checkpoints: which to resume from, and when one more is due."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Optional

from .._base import files
from .._base.errors import Error, describe, say
from .._native.context import Context
from .._native.run import Policy, Run, Runs, Stage, Trait
from .._session import background, logs
from .._session.session import Session
from . import launch
from .launch import Launch
from .schedule import Schedule

_REHEARSAL_STEP = 3

Rest = Optional[Callable[[], None]]
LostOutput = Callable[[str], Optional[str]]


_runs_inside = functools.lru_cache(1)(Runs)  # so that each of a process's many fits does not read all records


def directory_of_step(parent: str, step: int) -> str:
    """A directory cannot be replaced at once, so each of a run's own has another name."""
    return os.path.join(parent, f"checkpoint-{step}")


def remove_other_steps(directory: str) -> None:
    for other in set(Path(directory).parent.glob("checkpoint-*")) - {Path(directory)}:
        shutil.rmtree(other, ignore_errors=True)


class OwnRun:
    """Only rank 0 has a `record`. `path` is for a checkpoint of our own, or for a directory of such, and None if the
    run has no record. `step` gives the present step, alike on all ranks."""

    def __init__(self, session: Session, policy: Policy, step: Callable[[], int]) -> None:
        self.record: Run | None = None
        self.path: str | None = None
        self.resumed = self.had_finished = False
        self.schedule = Schedule(policy)
        self._steps_to_rehearsal = _REHEARSAL_STEP if policy.rehearsal else None
        self._session, self._step = session, step
        self._warned = False

    def find(
        self, traits: Callable[[Launch], list[Trait]], has_other: bool, foreign: str | None, lost_output: LostOutput
    ) -> str | None:
        """Collective. The checkpoint to resume from, if any.

        The script `has_other` if it names one itself. `foreign` is some run's, which the framework would have loaded.
        `lost_output` gets a checkpoint of ours. If the run had finished, it names a file without which it trains again.
        """
        with self._session.guard, contextlib.suppress(Error):  # rank 0 reports it
            launch.difference()
            launch.set_working(True)

        def find(context: Context) -> tuple[str | None, str | None, bool]:
            paths = self._find(context, traits, has_other, foreign, lost_output)
            return *paths, bool(self.record and self.record.stage == Stage.ENDED)

        self.path, found, self.had_finished = self._session.decide(find) or (None, None, False)
        self.resumed = found is not None
        self.record = self.record if self.path else None
        return found and str(found)

    def _find(
        self,
        context: Context,
        traits: Callable[[Launch], list[Trait]],
        has_other: bool,
        foreign: str | None,
        lost_output: LostOutput,
    ) -> tuple[str | None, str | None]:
        try:
            outer = launch.current()
            run = self.record = Run(_runs_inside(outer.handle), traits(outer))
        except Error as error:
            self._session.warn("this run will not resume by itself", str(error))
            return None, None
        if not run.known:
            logs.release()
        if found := run.known and context.newest_of(run, files.is_intact):
            is_ours = os.path.basename(run.checkpoint) in found[0].split(os.sep)[-2:]
            finished = is_ours and run.stage == Stage.ENDED
            if lost := is_ours and lost_output(found[0]):
                say(f"starting afresh: this run had finished, but its {lost} has been removed or overwritten since")
                run.update(Stage.WORKING)
                return run.checkpoint, None
            changed = ", ".join(filter(None, (outer.changed, run.changed)))
            say(
                f"resuming from {found[0]} (step {found[1]})"
                + ", where this run had finished" * finished
                + f"; changed since then: {changed}" * bool(changed)
            )
            return run.checkpoint, found[0]
        if run.stage == Stage.ENDED:
            why = "this run had finished, but its checkpoints are gone"
            run.update(Stage.WORKING)
        else:
            why = run.passed_over or outer.passed_over
        if foreign and not why:
            why = f"{foreign} was saved by another run; to load it all the same, name it in the script"
        if why and not has_other:
            say(f"starting afresh: {why}")
        return run.checkpoint, None

    def write(self, write: Callable[[str], Rest], records: bool = False) -> None:
        """Collective. `write` stores a checkpoint at `path`, which it `records` or not. A failure costs a warning.

        It may return the rest of its work, which is then done in the background.
        """
        began, record = time.monotonic(), self.record

        def finish(rest: Rest) -> None:
            with self._warning_of_failure():
                if rest:
                    rest()
                if record and not records:
                    self._session.record(record)

        background.wait()
        with self._warning_of_failure():
            rest = write(str(self.path))
            background.start(lambda: finish(rest)) if rest else finish(None)
        self._session.all(True)  # no rank may exit before the file is written
        self.schedule.saved(self._step(), time.monotonic() - began)

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                self._warned = True
                self._session.warn(f"no checkpoint could be stored in {self.path}", describe(error), any_rank=True)

    def started(self) -> None:
        """Call it on every rank, once the loop stands at its first step."""
        self.schedule.saved(self._step(), 0)

    def saved(self) -> None:
        """The script has saved. Not every rank may know, so a count of steps goes on."""
        if not self.schedule.by_steps:
            self.started()

    def is_step_due(self) -> bool:
        """Whether a count of steps asks for a save. Call it once in each step; it is alike on all ranks."""
        if self._steps_to_rehearsal is None:
            return self.schedule.by_steps and bool(self.path) and self.schedule.is_due(self._step())
        self._steps_to_rehearsal -= 1
        return self._steps_to_rehearsal == 0 and not self.resumed

    def is_due(self) -> bool:
        """Whether the clock asks for a save. True on rank 0, once in each period."""
        due = bool(self.record) and not self.schedule.by_steps and self.schedule.is_due(0)
        if due:
            self.saved()
        return due

    def set_finished(self, finished: bool) -> None:
        if self.record:
            self.record.update(Stage.ENDED if finished else Stage.WORKING)
        launch.set_working(not finished)

    def close(self) -> None:
        """Later checkpoints are not the run's."""
        self.record = None
