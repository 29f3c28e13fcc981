"""A training loop that the script has written itself, as far as torch's own calls show it."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from .._base import tensors
from .._base.errors import Error, say
from .._base.risks import Reason
from .._base.versions import note_untested
from .._native import process
from .._native.run import policy
from .._session.part import Transaction
from .._session.session import AT_RESUME
from .._state import variables
from .._torch.checks import Checks
from .._torch.data.tracked import Position
from .._torch.ranks import default_group
from . import place, tokens
from .board import Board
from .loaders import Fetching, Followed
from .models import Replica
from .notes import Notes
from .resume import Resume
from .snapshots import Snapshots
from .tokens import Token
from .training import Modules, Training

_PASSES_WITHOUT_STEP = 4097  # more than anyone accumulates


class _Steps(Checks):
    """Tells the loop of each backward pass and step."""

    lasting = True

    def __init__(self, loop: Loop, batch: Callable[[], object]) -> None:
        super().__init__(loop, lambda: loop.models, batch)
        self._loop = loop

    def before_backward(self, loss: object) -> None:
        if self._loop.is_here():
            self._loop.before_backward()
            if self.following:
                super().before_backward(loss)
            if not self._loop.has_optimizer:
                self.flush()
                self.following = self.following and self._loop.end_step()
                self._loop.after_step(None)

    def before_step(self, optimizer: Optimizer) -> None:
        if self._loop.is_here() and optimizer in self.known:
            self._loop.before_step()
            if self.following or any(each.awaits_first_step for each in self._loop.models):
                super().before_step(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        if self._loop.is_here() and optimizer in self.known:
            if self._had_backward:
                super().after_step(optimizer)
            self._loop.after_step(optimizer)


class Loop(Training):
    notes: Notes
    snapshots: Snapshots

    def __init__(self) -> None:
        super().__init__()
        self.is_busy = False  # in code of ours, or in a loader's
        self.followed = Followed(self, self, Modules(self))
        self.checks = _Steps(self, self._batches)
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._resume: Resume | None = None
        self._resumes = 0
        self._awaits_snapshot: bool | None = None
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._in_round: set[int] = set()
        self._had_backward = self._has_fetched = self._is_closed = False
        self._fetched: Position | None = None
        with self.guard:
            self.policy = policy()
            self.snapshots = Snapshots(self, self, self.policy)
            self._join_group()
        atexit.register(self.leave_group)

    # ---- Being told.

    def is_here(self) -> bool:
        return not self.is_busy and threading.get_ident() == self._thread and process.this().loop is self

    def is_listening(self) -> bool:
        return self.guard.fault is None and self.is_here()

    def handle(self, event: Callable[[Loop], object], despite_fault: bool = False) -> Any:
        if self.guard.fault and not despite_fault:
            return None
        self.is_busy = True
        try:
            with self.guard:
                self._join_group()
                return event(self)
        finally:
            self.is_busy = False
        return None

    def release(self) -> None:
        self.is_busy = False

    def _join_group(self) -> None:
        if "board" not in vars(self) or self.board.group is not default_group():
            habits = self.notes.habits if "notes" in vars(self) else {}
            self.board = Board()
            self.notes = Notes(self)
            self.notes.habits = habits
            if self.board.size > 1:
                self.context()  # on every rank alike, since each counts its groups

    def leave_group(self) -> None:
        """Also at the program's end. torch's store must be able to close."""
        if process.this().loop is not self or "board" not in vars(self):
            return
        with self.guard:
            if self.board.group is default_group() and not self.guard.fault:
                if self._resume and self._resume.token and self.board.size == 1:
                    self._conclude(is_training=False)
                self.notes.finish()
                self._say_if_no_step()
        if self.board.size > 1:
            process.close()
            process.this().members = None
        del self.board, self.notes

    def close(self) -> None:
        """A framework, or the program itself, takes over."""
        self.checks.close()
        if "snapshots" in vars(self):
            self.snapshots.turn_off(None)
        for model in self.models:
            model.close()
        for replica in self.replicas:
            replica.buckets.close()
        self.models, self._resume, self._known = [], None, None
        vars(self).pop("board", None)
        vars(self).pop("notes", None)

    # ---- Models.

    def adopt(self, optimizer: Optimizer) -> None:
        super().adopt(optimizer)
        self.weights_loaded()

    def add_ddp(self, ddp: torch.nn.parallel.DistributedDataParallel) -> None:
        self.replicas.append(Replica(ddp, self.replicas.remove))
        if self._resume:
            self._resume.rebuild_buckets()

    # ---- Saves and loads.

    def token_for(self, thing: object) -> bytes | None:
        """If it is a checkpoint of this loop."""
        if not (self.has_trained or self._resume):
            return None
        ends = tuple(name.rpartition(".")[2] for each in self.models for name in list(each.parameters())[:1])
        parts = list(tokens.parts_of(thing))
        has_optimizer = any(tokens.is_optimizers(each) or isinstance(each, torch.optim.Optimizer) for each in parts)
        keys = (key for each in parts if isinstance(each, dict) for key, item in each.items() if torch.is_tensor(item))
        if not (has_optimizer or any(isinstance(key, str) and key.endswith(ends) for key in keys)):
            return None
        self.snapshots.wish()
        if self._resume:
            return self._resume.token and self._resume.token.text
        return self.notes.save(has_optimizer)

    def save_together(self, seconds: float, directory: str | None = None) -> None:
        """A rank with a fault says that it will not come."""
        is_able = not self.guard.fault
        self.snapshots.wish()
        if self.has_trained and not self._resume:
            self.handle(lambda _: self.notes.save_together(seconds, directory, is_able), despite_fault=True)

    def optimizer_loaded(self, optimizer: Optimizer | None, token: Token | None) -> None:
        """One that has made steps here goes back to a checkpoint, which is no resume."""
        is_new = (
            not self.has_trained
            if optimizer is None
            else optimizer in self.checks.known and optimizer not in self._stepped
        )
        if not is_new or (token is None and self.has_trained) or (token and self.has_trained and self._is_own(token)):
            return
        if self._resume and self._resume.token and token in (None, self._resume.token):
            self._resume.loaded()
        else:
            self._begin_resume(token or self._offered())

    def _is_own(self, token: Token) -> bool:
        return self.notes.has_made(token.text)

    def weights_loaded(self) -> None:
        """Weights alone are a resume only for the command that saved them."""
        token = tokens.take_of_weights() if self.models else None
        if (
            token
            and not (self.has_trained or self._resume)
            and Resume(self, self.notes, self.followed, token, 0).is_of_this_command()
        ):
            self._begin_resume(token)
        elif self._resume:
            self._resume.loaded()

    def _offered(self) -> Token | None:
        text = self.board.offered(self._resumes) if self.board.size > 1 else None
        return None if text is None else Token(text)

    def _begin_resume(self, token: Token | None) -> None:
        self._resume = Resume(self, self.notes, self.followed, token, self._resumes)
        if token:
            self.board.offer(self._resumes, token.text)
        self._resume.loaded()

    def _look_for_resume(self) -> None:
        """Rank 0 alone may have read the file."""
        if not (self.has_trained or (self._resume and self._resume.token)) and (token := self._offered()):
            self._begin_resume(token)

    def _conclude(self, is_training: bool) -> None:
        resume, self._resume = self._resume, None
        assert resume is not None
        self._resumes += 1
        resume.conclude(is_training)

    # ---- Loaders.

    def iterate(self, loader: DataLoader, kind: type[Position] | None) -> Fetching | None:
        whole, skipped = self.followed.skipped_from(loader)
        position = self.followed.position(whole, kind)
        self.epochs[position.label] = variables.loop_count()
        self._look_for_resume()
        position.leave()
        if self._resume and (fetching := self._resume.iterate(whole, position, skipped)):
            self._has_fetched = False
            return fetching
        if skipped:
            position = self.followed.position(whole := loader, kind)
        if position.label in self.due:
            self._restore_late(position)
        trains = position.label in self.training or not self.has_trained
        if self._resume or any(not each.used for each in self.open_training_loaders()):
            pass  # of several that are zipped, the first counts
        elif trains:
            self.notes.epoch_begins(position.label)
        else:
            self.notes.passed(place.begin(position.label))
        return Fetching(self, whole, position, position.iterate(goes_on=False))

    def _restore_late(self, position: Position) -> None:
        """A generator that it shares with the rest of the script has moved on since."""
        transaction, part = Transaction(), self.due.pop(position.label)
        others = (each.tracker.source.generators for each in self.loaders.values() if each is not position)
        with contextlib.ExitStack() as stack:
            for each in (self.generators(), *others):
                stack.enter_context(each.preserved())
            try:
                position.restore(part, transaction)
            except Error as error:
                self.warn(AT_RESUME, Reason.NOT_RESTORED(str(error)))

    def before_fetch(self, fetching: Fetching) -> None:
        is_first, self._fetched = not self._has_fetched, fetching.position
        if resume := self._resume:
            if resume.switches:
                self.handle(lambda _: resume.before_fetch(fetching))
        elif fetching.position.label in self.training:
            self._has_fetched = True
            if is_first and fetching.calls > 1 and self.notes.is_wanted():
                self.handle(lambda _: self.notes.fetches(fetching.position, fetching.calls - 1))
            if fetching.calls > 1 and fetching.position.is_collective and self.notes.looks_out:
                self.handle(lambda _: self.notes.fetches_ahead(is_first))

    def on_last_batch(self, position: Position) -> None:
        self.handle(lambda _: self._epoch_ended(position))

    def _epoch_ended(self, position: Position) -> None:
        self._fetched = None if self._fetched is position else self._fetched
        self._has_fetched &= position.label not in self.training
        if self._resume:
            self._resume.epoch_ended(position)
        elif self.has_trained:
            self.notes.passed(place.end(position.label))

    # ---- Steps.

    def before_backward(self) -> None:
        if self.models and (self._resume or not self.has_trained):
            self.handle(lambda _: self._begin_training(), despite_fault=True)
        if self._fetched is not None and not self.training.issuperset(self.loaders):
            self.training.update(
                label
                for label, each in self.loaders.items()
                if each is self._fetched or (each.is_open and each.ahead.current() is not None)
            )
        self._had_backward, self._has_fetched, self._fetched = True, False, None
        self.passes += 1
        if self.passes == _PASSES_WITHOUT_STEP:
            self._say_if_no_step()

    def _say_if_no_step(self) -> None:
        """One backward pass is a test of the model, and not yet training."""
        if self.passes > 1 and self.has_optimizer and not self.step:
            self.snapshots.turn_off("no optimizer has been seen to make a step, so nothing has been saved")

    def _begin_training(self) -> None:
        self._look_for_resume()
        is_first, self.has_trained = not self.has_trained, True
        if is_first and self.ranks.is_first():
            note_untested()
        self.epoch_begins()
        if self._goes_on_from_snapshot():
            self._resume = None
        if self._resume:
            self._conclude(is_training=True)
            return
        for meeting in (f"check/{self._resumes}", *(f"buckets/{self._resumes}/{n}" for n in range(len(self.replicas)))):
            self.board.abstain(meeting)
        if (
            os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
            and self.ranks.is_first()
            and self.policy.asked
            and not self._awaits_snapshot
        ):
            say("this job was requeued and is starting from nothing: it has no snapshot, and loaded no checkpoint")

    def _goes_on_from_snapshot(self) -> bool:
        """Only as the process's first training begins."""
        if self._awaits_snapshot is not None:
            return False
        self._awaits_snapshot = False
        self._awaits_snapshot = self.snapshots.prepare(self._resume.step() if self._resume else None)
        return self._awaits_snapshot

    def before_step(self) -> None:
        if self._had_backward and self.guard.fault is None and "notes" in vars(self) and self.notes.is_poll_due():
            self.handle(lambda _: self.notes.poll())

    def after_step(self, optimizer: Optimizer | None) -> None:
        """torch.distributed.checkpoint makes a step with a rate of 0, only to have the optimizer create its state."""
        if optimizer is None:
            self.handle(lambda _: self._goes_on_from_snapshot(), despite_fault=True)
            self.step += 1
            self._tell_snapshots()
            return
        if not self._had_backward and not any(group.get("lr", 1) for group in optimizer.param_groups):
            return
        if not self.has_trained or self._resume:  # the gradients come from torch.autograd.grad
            self.handle(lambda _: self._begin_training(), despite_fault=True)
        if optimizer not in self._stepped:
            if len(self.models) > 1 and self._stepped and self.may_search():
                gc.collect()  # an earlier model must not be in the next checkpoint only because it is in a cycle
            self._stepped.add(optimizer)
        if not self._in_round or id(optimizer) in self._in_round:
            self.step, self._in_round = self.step + 1, set()
        self._in_round.add(id(optimizer))
        self.steps_done, self.passes = (
            (self.steps_done + 1, 0) if self._had_backward else (self.steps_done, self.passes + 1)
        )
        self._had_backward = self._has_fetched = False
        for replica in self.replicas:
            replica.buckets.poll()
        if not self.training and self.guard.fault is None and "notes" in vars(self) and self.notes.looks_out:
            self.handle(lambda _: self.notes.remember())
        self._tell_snapshots()

    # ---- Snapshots.

    def _tell_snapshots(self) -> None:
        if self.guard.fault is None and self.snapshots.is_on and "board" in vars(self):
            self.handle(lambda _: None if tensors.is_capturing() else self.snapshots.after_step())

    def belongings(self) -> dict[str, Any]:
        return super().belongings() | {
            "loaders": self.followed.positions(),
            "stepped": [(each, id(each) in self._in_round) for each in self._stepped],
            "saves": (dict(self.notes.habits), list(self.notes.made)),
            "has fetched": self._has_fetched,
        }

    def take_back(self, belongings: dict[str, Any]) -> None:
        super().take_back(belongings)
        self._stepped = weakref.WeakSet(each for each, _ in belongings["stepped"])
        self._in_round = {id(each) for each, is_in_round in belongings["stepped"] if is_in_round}
        self.notes, self._fetched, self._has_fetched = Notes(self), None, belongings["has fetched"]
        self.notes.habits = belongings["saves"][0]
        self.notes.made.extend(belongings["saves"][1])
