"""When a plain loop gets a snapshot, and how the same command goes on from it.

A snapshot is taken at the next turn of a loop after a step. The ranks never wait for each other without a limit before
they have met on the board, since nothing says that they make their steps together.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

from .. import _logs
from .._base import tensors
from .._base.errors import Error, RestoreError, describe, say, warn
from .._base.risks import Reason
from .._generators.group import Generators
from .._native import process
from .._native.run import Policy
from .._runs import launch
from .._runs.schedule import Schedule
from .._script import ambient, files, home, program, shelf
from .._script.loaders import Followed
from .._script.program import Image, Program, Revival, Stack
from .._script.writer import Job, Writer
from .._session import background
from .._session.session import Session
from .._session.snapshot import Snapshot
from .._session.stores import Beside, InDirectory
from .._state import borders, frames
from .._torch import compiling
from .board import Board
from .ending import Ending
from .meetings import SECONDS_TO_MEET, Meetings

_TURNS_FOR_A_GRAPH = 8  # to be used by a backward pass, before it is taken for one that never will be
_REHEARSAL_STEP = 3
_SECONDS_FOR_A_VERDICT = 30.0  # of work that is repeated so that a resume can be verified
_SECONDS_BEHIND = 300.0  # by which a snapshot may be older than the script's own checkpoint
_OWN_START = "no snapshot can be used, so the script starts as it would by itself"
_CHANGED = "; changed since then: {}. The code and the values in the snapshot win over that change"


class Host(Protocol):
    """The loop."""

    step: int
    board: Board

    @property
    def followed(self) -> Followed: ...

    def handle(self, event: Callable[[Any], Any], despite_fault: bool = False) -> Any: ...

    def release(self) -> None:
        """The call of `handle` that is under way may never return."""

    def belongings(self) -> dict[str, Any]:
        """What it needs back after a restore."""

    def take_back(self, belongings: dict[str, Any]) -> None: ...


class _Saving(InDirectory):
    """Tasks without a process group are runs of their own, of which one writes the job's record."""

    def finish(self, context: Any, values: dict[str, bytes]) -> None:
        try:
            super().finish(context, values)
        except Error:
            if not os.path.exists(os.path.join(str(self.directory), "rng.json")):
                raise


def _put_files_back(mark: files.Mark) -> bool:
    files.resume(mark)
    return True


class Snapshots:
    def __init__(self, session: Session, host: Host, policy: Policy) -> None:
        self.is_on = policy.resumes
        process.this().postpones |= self.is_on  # so a loader's workers outlast SIGTERM
        self._session, self._host, self._policy = session, host, policy
        self._schedule, self._writer = Schedule(policy), Writer()
        self._ending = Ending(session)
        self._program: Program | None = None
        self._packages: set[str] = set()
        self._first_settings: dict[str, object] = {}
        self._candidates: list[shelf.Stored] = []
        self._is_finished = self._is_wished = self._has_resumed = self._has_room = False
        self._meetings = Meetings()
        self._own_step: int | None = None
        self._folder = ""
        self._kept: list[str] = []  # the names of the latest snapshots, oldest first
        self._unwitnessed: str | None = None
        self._turns = self._last_step = 0
        self._stepped_at = time.monotonic()
        self._step_seconds = math.inf

    def _say(self, text: str) -> None:
        if self._session.ranks.is_first():
            say(text)

    def turn_off(self, why: str | None) -> None:
        if self.is_on and why and self._session.ranks.is_first():
            warn(f"no snapshot of this run is taken, so it goes on only from a checkpoint of its own: {why}")
        self.is_on, self._candidates = False, []
        self._ending.close()
        files.abandon()
        files.stop()

    # ---- The start.

    def _usable(self, folder: str, own_step: int | None) -> list[shelf.Stored]:
        """Collective. The newest two at most, best first."""
        context, found = self._session.ranks.context(), []
        names = self._session.decide(
            lambda _: [n for n in shelf.names(folder) if shelf.is_complete(f"{folder}/{n}", 1)]
        )
        for name in names or ():
            directory, saved = os.path.join(folder, name), None
            try:
                saved = shelf.Stored(directory, context.rank, context.world_size)
            except (Error, OSError) as error:
                if shelf.is_complete(directory, context.world_size) or not isinstance(error, FileNotFoundError):
                    warn(f"the snapshot of step {shelf.step_of(name)} is passed over: {describe(error)}")
            if self._session.all(saved is not None) and saved:
                found.append(saved)
        if names and not found:
            self._start_by_itself()
        behind = ((own_step or 0) - found[0].record["step"]) * found[0].record["step seconds"] if found else 0
        if not self._session.all(behind < _SECONDS_BEHIND):
            return []
        is_near = len(found) > 1 and found[0].record["time"] - found[1].record["time"] < _SECONDS_FOR_A_VERDICT
        if self._session.all(is_near and not shelf.has_witness(found[0].directory)):
            found[:2] = found[1::-1]
        return found

    def _start_by_itself(self) -> None:
        """Collective. Another Python, or another number of ranks, may yet be able to use the snapshots."""
        if self._policy.strict and self._own_step is None:
            raise RestoreError("no snapshot can be used, and RNGCKPT_STRICT forbids starting again")
        aside = self._session.decide(lambda _: home.put_aside(self._folder))
        self._say(_OWN_START + f"; they are kept in {aside} until it has finished" * bool(aside))

    def prepare(self, own_step: int | None) -> bool:
        """As training begins. Whether a snapshot takes the place of the script's own resume from `own_step`."""
        if self.is_on and (why := frames.problem() or home.problem(self._host.board.size)):
            self.turn_off(why)
        self._own_step = own_step
        difference = launch.difference() if self.is_on else ""
        if difference and own_step is None:
            self._say(f"starting afresh: {difference}")
        folder, board = home.settle() if self.is_on else "", self._host.board
        self._folder, self._is_finished = folder, bool(folder) and own_step is None and home.had_finished()
        is_edited = own_step is not None and launch.current().changed and not launch.current().requeued
        if is_edited or not (folder and (self._is_finished or shelf.names(folder))):
            board.abstain("snapshots")
            self._is_finished = False
        elif not board.meet("snapshots", SECONDS_TO_MEET, "finished" if self._is_finished else folder):
            self._is_finished = False
            warn("the ranks do not all find the same snapshots, so the script starts as it would by itself")
        elif not self._is_finished:
            self._candidates = self._usable(folder, own_step)
        if not (self._candidates or self._is_finished):
            files.abandon()
        return bool(self._candidates or self._is_finished)

    def _first_turn(self, stack: Stack) -> None:
        host, self._first_settings = self._host, ambient.read()
        self._program = Program(self._session, host.followed, self._packages, host.belongings)
        if self._is_finished:
            self._say("this program had finished before the job was requeued, so it does not train again")
            home.leave_as_finished(lambda: self._session.all(True))
        candidates, self._candidates, had_any = self._candidates, [], bool(self._candidates)
        while candidates:
            if self._resume(stack, candidates.pop(0), candidates):
                return
        if had_any:
            self._start_by_itself()
            if self._own_step is not None:
                self._session.give_up(self._own_step, Reason.NOT_RESTORED("a snapshot was tried in its place"))
            files.abandon()
        files.training_begins()
        self._schedule.saved(self._host.step - 1, 0)
        if why := self._program.note_set_up(stack, {} if had_any else None):
            self.turn_off(why)

    def _try(self, step: int, action: Callable[[], Any]) -> Any:
        """Collective. None if it fails on any rank."""
        result = None
        try:
            result = action()
        except Exception as error:
            warn(f"the snapshot of step {step} is passed over: {describe(error)}")
        return result if self._session.all(result is not None) else None

    def _resume(self, stack: Stack, saved: shelf.Stored, others: list[shelf.Stored]) -> bool:
        assert self._program is not None
        session, record, step = self._session, saved.record, saved.record["step"]
        revival: Revival | None = self._try(step, functools.partial(self._program.revival, stack, saved))
        try:
            manifest = revival and session.load(Beside(saved.directory), step)
        except RestoreError as error:
            self._say(f"the snapshot of step {step} is passed over: {error}")
            return False
        if not (revival and manifest and self._try(step, functools.partial(_put_files_back, record["files"]))):
            return False
        self._program.note_set_up(stack, record["set-up"])
        with contextlib.ExitStack() as undo:
            if not (restored := self._try(step, functools.partial(revival.restore, undo))):
                return False
            undo.pop_all()
        changed = launch.current().changed
        self._say(f"resuming from {saved.directory} (step {step})" + _CHANGED.format(changed) * bool(changed))
        self._kept, settings, shapes = [os.path.basename(saved.directory)], record["ambient"], record["shapes"]
        others.clear()
        del saved, record

        def ready() -> None:
            with session.guard:
                belongings, risks = restored
                ambient.write(settings)
                compiling.write(shapes)
                self._host.take_back(belongings)
                self._schedule.saved(step, 0)
                self._has_resumed, self._last_step, self._stepped_at = True, step, time.monotonic()
                home.note_main_frame()
                with self._only_global_generators():
                    session.apply(manifest._replace(parts=None, risks=[*manifest.risks, *risks]))
            gc.collect()  # the restore has left cycles, which hold the set-up's objects and the data that was read
            self._host.release()

        revival.go_on(ready)
        return True

    @contextlib.contextmanager
    def _only_global_generators(self) -> Any:
        """The walk has the others."""
        usual, self._session.generators = self._session.generators, lambda: Generators({})
        try:
            yield
        finally:
            self._session.generators = usual

    # ---- Steps.

    def wish(self) -> None:
        """The script has saved. A snapshot soon after keeps a resume from falling behind its own checkpoint."""
        schedule = self._schedule
        self._is_wished |= (
            not (schedule.is_off or schedule.by_steps or self._policy.rehearsal) and schedule.can_afford()
        )

    def _is_due(self, step: int) -> bool:
        if self._policy.rehearsal:
            return step >= _REHEARSAL_STEP and not (self._kept or self._has_resumed)
        return self._schedule.is_due(step)

    def _plan(self, step: int) -> None:
        is_signalled, is_due = self._ending.is_wanted(), self._is_due(step)
        if is_due and (self._schedule.by_steps or self._policy.rehearsal):
            self._meetings.plan_counted(step)
        else:
            wants = is_signalled or ((is_due or self._is_wished) and not background.is_busy())
            self._meetings.plan(self._host.board, step, self._step_seconds, wants, is_signalled)

    def after_step(self) -> None:
        """It is called for each optimizer."""
        step, now = self._host.step, time.monotonic()
        if step != self._last_step and self._program:
            self._step_seconds = (
                (self._step_seconds + now - self._stepped_at) / 2
                if self._step_seconds < math.inf
                else now - self._stepped_at
            )
        is_new, self._last_step, self._stepped_at = step != self._last_step, step, now
        if self._unwitnessed:
            shelf.note_witness(self._unwitnessed)
            self._unwitnessed = None
        if self._ending.is_under_way:
            self._ending.stepped(is_new)
            return
        if is_new:
            self._meetings.miss(self._host.board)
        if self._program and is_new and not self._ending.has_told_script():
            self._plan(step)
        if self._meetings.planned or not self._program:
            self._arm()

    def _arm(self) -> None:
        """The loops inside torch are part of the step."""
        stack = frames.running(sys._getframe(1))  # with its own frame, the list would be in a cycle
        outside = [
            each for each in stack if borders.package(each.f_globals.get("__name__")) not in ("torch", "rngckpt")
        ]
        if not self._program and outside and not borders.is_standard(outside[-1].f_globals):
            self._packages = {borders.package(outside[-1].f_globals.get("__name__"))} - borders.FRAMEWORKS
        frames.at_next_turn(outside, lambda stack: self._host.handle(lambda _: self._at_turn(stack), True) is not False)

    def _at_turn(self, stack: Stack) -> bool:
        if not self.is_on or self._session.guard.off or tensors.is_capturing():
            return True
        if not self._program:
            self._ending.watch()
            self._first_turn(stack)
            self._last_step, self._stepped_at = self._host.step, time.monotonic()
            if not self._has_resumed:
                self._plan(self._host.step)
        if not self._meetings.planned:
            return True
        if self._turns < _TURNS_FOR_A_GRAPH and program.awaits_backward(stack):
            self._turns += 1
            return False
        self._turns = 0 if self._turns < _TURNS_FOR_A_GRAPH else self._turns
        if self._meetings.meet(self._host.board, self._host.step):
            self._take(stack)
        elif self._meetings.are_hopeless:
            self.turn_off("the ranks do not make their steps together")
        return True

    # ---- Saving.

    def _take(self, stack: Stack) -> None:
        """Collective."""
        session, began = self._session, time.monotonic()
        with self._ending.saving() as is_ending:
            background.wait()
            self._forget_failed()
            is_saved = self._save(stack, blocking=is_ending or self._policy.rehearsal)
            if is_ending:
                is_saved = self._forget_failed() and is_saved
                self._ending.begin(is_saved and session.is_checking(), self._step_seconds, is_saved)
        self._is_wished, self._stepped_at = False, time.monotonic()
        self._schedule.saved(self._host.step, time.monotonic() - began)

    def _forget_failed(self) -> bool:
        """Collective. Whether the last snapshot is durable on all ranks."""
        failure, self._writer.failure = self._writer.failure, None
        if failure:
            self._session.warn("a snapshot could not be stored", failure.partition(": '")[0], once=True, any_rank=True)
        is_durable = self._session.all(failure is None)
        self._kept = self._kept if is_durable else self._kept[:-1]
        return is_durable

    def _image(self, stack: Stack) -> Image | None:
        assert self._program is not None
        try:
            _logs.flush()
            mark = files.mark()
            image = self._program.capture(stack)
        except Exception as error:
            self._session.warn("no snapshot can be taken at present", describe(error), once=True, any_rank=True)
            return None
        image.record.update(
            {
                "files": mark,
                "ambient": ambient.to_save(self._first_settings),
                "shapes": compiling.read(),
                "time": time.time(),
            }
        )
        image.record.update({"step": self._host.step, "step seconds": min(self._step_seconds, 1e9)})
        return image

    def _save(self, stack: Stack, blocking: bool) -> bool:
        session, step, board = self._session, self._host.step, self._host.board
        image = self._image(stack)
        if not session.all(image is not None) or image is None:
            return False

        def make_room(_context: object) -> str | None:
            if not self._has_room:  # otherwise that is left to the background
                shelf.prune(self._folder, self._kept[-1:])
            self._has_room = False
            directory = os.path.join(self._folder, shelf.name_for(step))
            with contextlib.suppress(OSError):
                os.makedirs(directory, 0o700)
                return directory
            return None

        def manifest() -> Snapshot:
            session.searched = Generators({})  # the walk has the others
            snapshot = Snapshot(session.searched, {})
            snapshot.risks = list(image.risks)
            return snapshot

        if not (directory := session.decide(make_room)):
            session.warn("a snapshot could not be stored", f"{self._folder} cannot be written", once=True)
            return False
        try:
            session.save(_Saving(directory, None), step, manifest)
        except Error as error:
            session.warn("a snapshot could not be stored", str(error), once=True)
            return False
        self._folder, self._has_room = home.share(os.path.dirname(directory)), True
        earlier = os.path.join(self._folder, self._kept[-1]) if self._kept else None
        self._kept, self._unwitnessed = [*self._kept[-1:], os.path.basename(directory)], directory
        image.record["world size"], rank = board.size, session.ranks.context().rank
        done = functools.partial(files.settled, image.record["files"])
        self._writer.write(
            Job(directory, earlier, rank, image.record, board if board.size > 1 else None, done), image.blocks, blocking
        )
        return True
