"""A training loop that the script has written itself, as far as torch's own calls show it."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._base.errors import Error, say
from .._base.risks import Reason
from .._base.versions import note_untested
from .._generators import registry
from .._generators.group import Generators
from .._native import process
from .._native.context import Context
from .._native.run import policy
from .._session.part import Captured, Part, Transaction
from .._session.session import AT_RESUME
from .._session.snapshot import Snapshot
from .._state import variables
from .._state.changes import Reach
from .._torch.checks import Checks
from .._torch.data.tracked import Position
from .._torch.ranks import Ranks, default_group
from .._torch.tracking import Tracking
from . import models, place, script, tokens
from .board import Board
from .loaders import Fetching, Followed
from .models import FoundModel, Replica
from .notes import Notes
from .resume import Resume
from .tokens import Token

_SEARCHES = 64  # for the models of new optimizers; a script may make one in each step


class _Carried:
    """The saved position of a loader that this process has yet to iterate."""

    def __init__(self, saved: Captured[Any]) -> None:
        self._saved = saved

    def capture(self) -> Captured[Any]:
        return self._saved

    def restore(self, saved: Captured[Any], transaction: Transaction) -> None:
        self._saved = saved


class _Modules:
    """The loop's modules at the time of asking."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def __iter__(self) -> Iterator[Any]:
        return (each.module for each in self._loop.models)


class _Steps(Checks):
    """Tells the loop of each backward pass and step."""

    lasting = True

    def __init__(self, loop: Loop, batch: Callable[[], Any]) -> None:
        super().__init__(loop, lambda: loop.models, batch)
        self._loop = loop

    def join_step(self) -> None:
        """Fingerprints have come to be wanted after this step's backward pass."""
        self._had_backward = self.following

    def before_backward(self, loss: Any) -> None:
        if self._loop.is_here():
            self._loop.before_backward()
            super().before_backward(loss)

    def before_step(self, optimizer: Any) -> None:
        if self._loop.is_here() and optimizer in self.known:
            self._loop.before_step()
            if self.following or any(each.awaits_first_step for each in self._loop.models):
                super().before_step(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if self._loop.is_here() and optimizer in self.known:
            super().after_step(optimizer)
            self._loop.after_step(optimizer)


class Loop(Tracking):
    checks: _Steps
    models: list[FoundModel]  # type: ignore[assignment]
    board: Board
    notes: Notes

    def __init__(self) -> None:
        super().__init__("rngckpt.pytorch.track", ranks=Ranks(tasks=False))
        self.reach = Reach.OBJECTS
        self.is_busy = False  # in code of ours, or in a loader's
        self.step = 0  # as the script would count, through resumes too
        self.steps_done = 0  # by any optimizer, in this process
        self.passes = 0  # backward, since the last of those
        self.has_trained = False
        self.first_seed = torch.initial_seed()
        self.replicas: list[Replica] = []
        self.training: set[str] = set()  # the labels of the loaders that steps are made on
        self.due: dict[str, Captured[Any]] = {}  # restored positions, by label, until their loaders are iterated
        self.epochs: dict[str, int | None] = {}  # the script's own number, as it last began each loader
        self.followed = Followed(self, _Modules(self))
        self.checks = _Steps(self, self._batches)
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._resume: Resume | None = None
        self._resumes = self._searches = 0
        self._known: Generators | None = None
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._in_round: set[int] = set()
        self._had_backward = self._has_fetched = self._is_closed = False
        self._fetched: Position | None = None
        with self.guard:
            self.policy = policy()
            self._join_group()
        atexit.register(self.leave_group)

    # ---- Being told.

    def is_here(self) -> bool:
        return not self.is_busy and threading.get_ident() == self._thread and process.this().loop is self

    def is_listening(self) -> bool:
        return self.guard.fault is None and self.is_here()

    def handle(self, event: Callable[[Loop], Any], despite_fault: bool = False) -> Any:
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

    def _join_group(self) -> None:
        if "board" not in vars(self) or self.board.group is not default_group():
            habits = self.notes.habits if "notes" in vars(self) else {}
            self.board = Board()
            self.notes = Notes(self)
            self.notes.habits = habits
            if self.board.size > 1:
                self.context()  # on every rank alike, since each counts its groups

    def context(self) -> Context:
        return self.ranks.context()

    def leave_group(self) -> None:
        """Also at the program's end. torch's store must be able to close."""
        if process.this().loop is not self or "board" not in vars(self):
            return
        with self.guard:
            if self.board.group is default_group() and not self.guard.fault:
                if self._resume and self._resume.token and self.board.size == 1:
                    self._conclude(is_training=False)
                self.notes.finish()
        if self.board.size > 1:
            process.close()
            process.this().members = None
        del self.board, self.notes

    def close(self) -> None:
        """A framework, or the program itself, takes over."""
        self.checks.close()
        for model in self.models:
            model.close()
        for replica in self.replicas:
            replica.buckets.close()
        self.models, self._resume, self._known = [], None, None
        vars(self).pop("board", None)
        vars(self).pop("notes", None)

    # ---- Models.

    def adopt(self, optimizer: Any) -> None:
        parameters = models.parameters_of(optimizer)
        if not self.models:
            self.first_seed = self.first_seed if self.has_trained else torch.initial_seed()
        held = {id(each) for model in self.models for each in model.parameters().values()}
        new = [each for each in parameters if id(each) not in held]
        is_model = any(isinstance(each, torch.nn.Parameter) for each in new)
        if new and (is_model or not self.has_trained) and self._searches < _SEARCHES:
            self._searches += 1
            roots = models.outermost(new) if is_model else []
            held = {id(each) for root in roots for each in root.parameters()}
            if (loose := [each for each in new if id(each) not in held]) and (roots or not self.has_trained):
                roots.append(models.holder_of(loose))
            self.models = [*self.models, *(FoundModel(root, self.replicas) for root in roots)]
            if roots:
                self.note_start()
        own = set(map(id, parameters))
        for model in (each for each in self.models if not own.isdisjoint(map(id, each.parameters().values()))):
            model.users.add(optimizer)
            self.checks.known.add(optimizer)
            self.checks.watch()
            self._known = None
            weakref.finalize(optimizer, self._drop_unused).atexit = False  # type: ignore[misc]
        self.weights_loaded()

    def _drop_unused(self) -> None:
        for model in (each for each in self.models if not list(each.users)):
            model.close()
        self.models = [each for each in self.models if list(each.users)]
        self._known = None
        self.hand_out_objects()
        self.checks.forget_generators()

    def add_ddp(self, ddp: Any) -> None:
        self.replicas.append(Replica(ddp, self.replicas.remove))
        if self._resume:
            self._resume.rebuild_buckets()

    def named_models(self) -> dict[str, FoundModel]:
        return {f"model {index}": each for index, each in enumerate(self.models)}

    def _generators(self) -> Generators:
        roots = {f"model{index or ''}": each.module for index, each in enumerate(self.models)}
        self._known = Generators(roots | script.generators(), list(registry.registered.values()))
        return self._known

    def known_generators(self) -> Generators:
        """Without a new search."""
        return self._known or self.generators()

    def snapshot(self, with_modes: bool) -> Snapshot:
        for model in self.models:
            model.with_modes = with_modes
        if self.objects:  # a loop without a loader is met again only at its load, before it has made all its objects
            self.objects.reach = Reach.OBJECTS if self.training or self.loaders else Reach.NOTHING
        parts: dict[str, Part] = {**self.named_models(), **self.loaders}
        snapshot = Snapshot(self.generators(), parts | {label: _Carried(each) for label, each in self.due.items()})
        snapshot.risks += [risk for each in self.replicas for risk in each.buckets.risks]
        return snapshot

    # ---- Saves and loads.

    def token_for(self, thing: Any) -> bytes | None:
        """If it is a checkpoint of this loop."""
        if not (self.has_trained or self._resume):
            return None
        ends = tuple(name.rpartition(".")[2] for each in self.models for name in list(each.parameters())[:1])
        parts = list(tokens.parts_of(thing))
        has_optimizer = any(tokens.is_optimizers(each) or isinstance(each, torch.optim.Optimizer) for each in parts)
        keys = (key for each in parts if isinstance(each, dict) for key, item in each.items() if torch.is_tensor(item))
        if not (has_optimizer or any(isinstance(key, str) and key.endswith(ends) for key in keys)):
            return None
        if self._resume:
            return self._resume.token and self._resume.token.text
        return self.notes.save(has_optimizer)

    def save_together(self, seconds: float, directory: str | None = None) -> None:
        """A rank with a fault says that it will not come."""
        is_able = not self.guard.fault
        if self.has_trained and not self._resume:
            self.handle(lambda _: self.notes.save_together(seconds, directory, is_able), despite_fault=True)

    def optimizer_loaded(self, optimizer: Any, token: Token | None) -> None:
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
        if token and not (self.has_trained or self._resume) and Resume(self, token, 0).is_of_this_command():
            self._begin_resume(token)
        elif self._resume:
            self._resume.loaded()

    def _offered(self) -> Token | None:
        text = self.board.offered(self._resumes) if self.board.size > 1 else None
        return None if text is None else Token(text)

    def _begin_resume(self, token: Token | None) -> None:
        self._resume = Resume(self, token, self._resumes)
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

    def open_training_loaders(self) -> list[Position]:
        return [
            each
            for label, each in self.loaders.items()
            if each.is_open and (label in self.training or not self.has_trained)
        ]

    def iterate(self, loader: Any, kind: Any) -> Fetching | None:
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

    def epoch_ended(self, position: Position) -> None:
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
        if self._fetched is not None:
            self.training.update(
                label
                for label, each in self.loaders.items()
                if each is self._fetched or (each.is_open and each.ahead.current() is not None)
            )
        self._had_backward, self._has_fetched, self._fetched = True, False, None
        self.passes += 1

    def _begin_training(self) -> None:
        self._look_for_resume()
        is_first, self.has_trained = not self.has_trained, True
        if is_first and self.ranks.is_first():
            note_untested()
        self.epoch_begins()
        if self._resume:
            self._conclude(is_training=True)
            return
        for meeting in (f"check/{self._resumes}", *(f"buckets/{self._resumes}/{n}" for n in range(len(self.replicas)))):
            self.board.abstain(meeting)
        if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" and self.ranks.is_first() and self.policy.asked:
            say(
                "this job was requeued and is starting from nothing: the script has loaded no checkpoint; "
                "make it load its last one"
            )

    def before_step(self) -> None:
        if self._had_backward and self.guard.fault is None and "notes" in vars(self) and self.notes.is_poll_due():
            self.handle(lambda _: self.notes.poll())

    def after_step(self, optimizer: Any) -> None:
        """torch.distributed.checkpoint makes a step with a rate of 0, only to have the optimizer create its state."""
        if not self._had_backward and not any(group.get("lr", 1) for group in optimizer.param_groups):
            return
        if not self.has_trained or self._resume:  # the gradients come from torch.autograd.grad
            self.handle(lambda _: self._begin_training(), despite_fault=True)
        if optimizer not in self._stepped:
            if len(self.models) > 1 and self._stepped and self._searches < _SEARCHES:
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
