"""Puts a rank's states back into a plain loop, at the point where the script meets the saved run.

Each rank does so by itself. They meet for DDP's buckets, and for the check, which begins with the first backward pass.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._base import tree
from .._base.errors import Error, say
from .._base.guard import theirs
from .._base.risks import Reason, Risk
from .._generators import kinds
from .._generators.group import COUNTER
from .._native.context import Context, Digest, States
from .._runs import launch
from .._session import apart, restoring
from .._session.part import Captured, Transaction
from .._session.snapshot import Saved
from .._torch import objects
from .._torch.data.source import length
from .._torch.data.tracked import Position
from . import place, script
from .loaders import Fetching, Followed
from .notes import Notes
from .place import Place
from .tokens import Token
from .training import Training

_SECONDS_WITH_DDP = 300.0  # where the ranks are bound to wait for each other anyway
_SECONDS_WITHOUT = 10.0

_ADVICE = {
    None: (
        "For a resume that is exact from any step, add `model, loader = rngckpt.pytorch.track(model, loader)` before "
        "the loop, `rngckpt.save(path, step)` on every rank before the save, and `rngckpt.restore(path)` after the load"
    ),
    "PreparedPosition": (
        "For a resume that is exact from any step, add `model, loader = rngckpt.accelerate.track(accelerator, model, "
        "loader)` after `prepare`, and call `save_state` on every rank"
    ),
    "FabricPosition": (
        "For a resume that is exact from any step, add `model, loader = rngckpt.fabric.track(fabric, model, loader)` "
        "after the set-up"
    ),
}


class Resume:
    """`token` is None for a checkpoint that has none. `number` counts this process's resumes."""

    def __init__(self, loop: Training, notes: Notes, followed: Followed, token: Token | None, number: int) -> None:
        self.token = token
        self.switches: dict[str, tuple[int, Callable[[Fetching], None]]] = {}  # by label: at which call, and what
        self._loop, self._notes, self._followed, self._number = loop, notes, followed, number
        self._context: Context | None = None
        self._saved: Saved | None = None
        self._place: Place | None = None
        self._step: int | None = None
        self._risks: list[Risk] = []  # of reading it
        self._found: list[Risk] = []  # and of putting it back
        self._buckets: dict[int, list[Risk]] = {}
        self._digests: list[Digest] | None = None  # of the models and optimizers
        self._restored: list[Digest] = []  # and of what this has put back into them
        self._buffers: list[Digest] = []  # as they were loaded
        self._at_load: States = {}
        self._seed_at_load = 0
        self._counters: dict[str, States] = {}  # as each loader's last epoch ended
        self._arrived = self._is_done = self._has_agreed = self._is_another_run = False

    # ---- Reading.

    def _refuse(self, risk: Risk) -> None:
        self._saved, self._place, self._risks = None, None, [risk]

    def _read(self) -> None:
        """Again if the script has started its process group since."""
        loop, context = self._loop, self._loop.context()
        if context is self._context:
            return
        self._context, self._risks = context, []
        try:
            if not (self.token and self.token.text):
                raise Error("it was saved without rng-ckpt, or has been rewritten")
            saved = self._saved = apart.read(context, *self.token)
            self._step = saved.entry.step
            if place.NAME not in saved.entry.states:
                raise Error("it was saved by a script that calls rng-ckpt itself")
        except Error as error:
            self._step = self._step if error.step is None else error.step
            self._refuse(Reason.NO_STATES(str(error)))
            return
        where = self._place = tree.decode(saved.entry.states[place.NAME][1])
        if loop.policy.site_default and not (saved.entry.same_job or where["first_seed"] == loop.first_seed):
            self._refuse(Reason.NEW_STAGE("another job saved it, from another seed"))
        elif self._is_seeded_anew(where, where["first_seed"], loop.first_seed):
            pass
        elif context.world_size == 1 and where["task"] != launch.place():
            self._refuse(Reason.OTHER_TASK(f"task {where['task']}"))
        else:
            self._set_early(saved, where)
        if where["later"]:
            self._notes.expect_saves()

    def _is_seeded_anew(self, where: Place, then: int, now: int) -> bool:
        """Another command with a seed of its own is another run. torch's own seeds are longer than people's."""
        if where["command"] != launch.command() and then != now and now < 2**32:
            self._saved, self._place, self._risks, self._is_another_run = None, None, [], True
        return self._is_another_run

    def is_of_this_command(self) -> bool:
        self._context = None
        with contextlib.suppress(Error, KeyError):
            assert self.token is not None
            states = apart.read(self._loop.context(), *self.token).entry.states
            return bool(tree.decode(states[place.NAME][1])["command"] == launch.command())
        return False

    def _set_early(self, saved: Saved, where: Place) -> None:
        """Only what the script draws from on its way into the loop. Its set-up, such as a split, must stay as it is."""
        generators, moved = self._loop.generators(), where["habits"].get(where["event"], ())
        early = (
            where["before"]
            if where["entry"]
            else {name: saved.entry.states[name] for name in moved if name in saved.entry.states}
        )
        generators.write(early)
        self._at_load, self._seed_at_load = generators.read(), torch.initial_seed()

    def step(self) -> int:
        self._read()
        return self._step or 0

    def loaded(self) -> None:
        """The script has loaded a model or an optimizer."""
        self._read()
        if self._saved and self._place:
            self._digests, self._buffers = self._loop.checks.state(buffers=False), self._loop.checks.buffers()
            if not self._place["training"]:
                self._arrive()
        self.rebuild_buckets(is_due=bool(self._place and not self._place["training"]))

    # ---- Putting back.

    def rebuild_buckets(self, is_due: bool | None = None) -> None:
        """A rank without its states says so at once, so that the others do not wait for it."""
        board, where = self._loop.board, self._place
        is_due = bool(where and not where["training"]) if is_due is None else is_due
        if not where:
            board.abstain(f"loader/{self._number}")
        for index, replica in enumerate(self._loop.replicas):
            meeting = f"buckets/{self._number}/{index}"
            if not where or index >= len(where["buckets"]):
                board.abstain(meeting)
            elif is_due and index not in self._buckets:
                transaction = Transaction()
                replica.buckets.restore(where["buckets"][index], transaction)
                if transaction.risks:
                    board.abstain(meeting)
                if transaction.on_commit and not board.meet(meeting, _SECONDS_WITH_DDP):
                    transaction = Transaction(risks=[Reason.BUCKETS()])
                self._buckets[index] = [*transaction.risks, *replica.buckets.risks]
                for finish in transaction.on_commit:
                    finish()

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[Transaction]:
        """If the script has changed too much for that, it goes on as it would without us."""
        transaction = Transaction()
        try:
            with transaction.undo:
                yield transaction
                for finish in transaction.on_commit:
                    finish()
                transaction.undo.pop_all()
        except Error as error:
            transaction.risks, transaction.digests = [Reason.NOT_RESTORED(str(error))], []
        self._found += transaction.risks

    def _arrive(self, keep: States | None = None) -> None:
        """The models and the generators. `keep` are those which the script has set as it should."""
        assert self._saved is not None
        loop, saved = self._loop, self._saved
        with self._restoring() as transaction:
            for name, model in loop.named_models().items():
                if saved.parts and name in saved.parts:
                    model.restore(saved.parts[name], transaction)
        self._restored = [digest for each in transaction.digests for digest in each()]
        self._restored += loop.checks.buffers()
        with self._restoring() as transaction:
            entry = saved.entry._replace(states=saved.entry.states | (keep or {}))
            risks = restoring.set_generators(saved._replace(entry=entry), loop.generators())
            transaction.risks += [each for each in risks if script.PREFIX not in each]
        loop.due = {label: part for label, part in (saved.parts or {}).items() if label not in loop.named_models()}
        loop.due = {label: part for label, part in loop.due.items() if "tracker" in part.state}
        self._arrived = True

    def _set_position(self, position: Position, part: Captured[Any], told: States) -> None:
        """`told` are the epochs that the script has set, which stand."""
        with self._restoring() as transaction:
            position.restore(part, transaction)
            position.tracker.source.generators.write(told)
            if not (self._place and self._place["entry"]):  # the script is an epoch further than these states
                transaction.risks = [
                    each for each in transaction.risks if not each.startswith(f"[{Reason.CHANGED.code}")
                ]

    def _read_counters(self, position: Position) -> States:
        generators = position.tracker.source.generators
        found = generators.read(generators.found())
        return {name: state for name, state in found.items() if name in generators.epochs}

    def _told(self, position: Position) -> States:
        seen = self._counters.get(position.label, {})
        return {n: state for n, state in self._read_counters(position).items() if state != seen.get(n, (COUNTER, b"0"))}

    def epoch_ended(self, position: Position) -> None:
        self._counters[position.label] = self._read_counters(position)

    def _as_the_script_has_set(self, where: Place, saved: Saved) -> tuple[States, list[Risk]]:
        """The saved run ended before this epoch. Earlier epochs tell what it would have done on the way."""
        now, habit = self._loop.generators().read(), where["habits"].get(where["event"])
        moved = {name: state for name, state in now.items() if state != self._at_load.get(name)}
        if habit is None:
            return moved if torch.initial_seed() not in (self._seed_at_load, where["seed"]) else {}, []
        missed = [name for name in habit if name in now and name not in moved and name in kinds.GLOBAL_NAMES]
        return {name: state for name, state in moved.items() if name in habit}, [
            Reason.AFTER_SAVE(", ".join(missed))
        ] * bool(missed)

    def _other_epoch(self, position: Position) -> list[Risk]:
        """A script that is bounded by steps may count its epochs anew at each start, from 0 or from 1."""
        assert self._place is not None
        now, then = self._loop.epochs.get(position.label), self._place["epoch"]
        if now is None or then is None or now == then:
            return []
        is_off_by_one = abs(now - then) == 1 and bool(now or self._place["entry"])
        return [Reason.OTHER_EPOCH(f"{now}, and the saved run went on with epoch {then}")] * (now > 1 or is_off_by_one)

    def _enter(self, position: Position, part: Captured[Any] | None, told: States) -> None:
        """At the beginning of an epoch."""
        assert self._place is not None and self._saved is not None
        where, self._found = self._place, []
        keep, risks = ({}, []) if where["entry"] else self._as_the_script_has_set(where, self._saved)
        if where["entry"]:
            self._digests = self._loop.checks.state(buffers=False)
            risks = self._other_epoch(position)
        if part:
            self._set_position(position, part, told)
        self._arrive(keep)
        self._loop.due.pop(position.label, None)
        self._found += risks
        self._notes.resumed_at(position.label)

    def _take_up(self, part: Captured[Any], told: States, fetching: Fetching) -> None:
        """Within an epoch. The first loader to get there brings the models and the generators."""
        position = fetching.position
        position.abandon()
        fetching.source = iter(())  # its workers end
        is_first = not self._is_done
        if is_first:
            self._found, self._is_done = self._other_epoch(position), True
        with contextlib.nullcontext() if is_first else self._loop.generators().preserved():
            self._set_position(position, part, told)
        if is_first:
            self._arrive()
        self._loop.due.pop(position.label, None)
        fetching.source = position.iterate(goes_on=True)

    def _catch_up(self, _fetching: Fetching) -> None:
        later = self._place and self._place["later"]
        assert later
        for label in later["loaders"].keys() & self._loop.loaders.keys():
            self._loop.loaders[label].tracker.source.generators.write(later["loaders"][label])
        self._loop.generators().write(later["generators"])

    def _agree(self, where: Place) -> bool:
        """Ranks that enter such a loader in different ways would mix up each other's messages."""
        if not self._has_agreed:
            plan = repr([where["entry"], where["later"] and where["later"]["calls"]])
            self._has_agreed = self._loop.board.meet(f"loader/{self._number}", _SECONDS_WITH_DDP, plan)
        if not self._has_agreed:
            self._refuse(Reason.NOT_RESTORED("the ranks' states are missing, or from different points of the loop"))
            self.rebuild_buckets()
        return self._has_agreed

    def iterate(self, loader: DataLoader, position: Position, skipped: int | None) -> Fetching | None:
        """None leaves the epoch to the loop. `skipped` is how many batches the script has asked to leave out."""
        self._read()
        where, loop, label = self._place, self._loop, position.label
        takes_up = self._followed.takes_up_own_state(position)
        had_ended = where and not where["entry"] and where["seed"] == where["first_seed"]  # and never seeded again
        if where and had_ended and torch.initial_seed() != self._seed_at_load:
            self._is_seeded_anew(where, where["seed"], torch.initial_seed())
        if not (where and self._saved) or (label != where["entry"] and label not in where["training"]):
            self.rebuild_buckets()
            return None
        if position.is_collective and not self._agree(where):
            return None
        self.rebuild_buckets(is_due=True)
        part, told = (self._saved.parts or {}).get(label), self._told(position)
        state = part.state if part and not part.state["ended"] else None
        used: int = state["used"] - position.held_in(part) if state and part else 0
        if label == where["entry"]:
            calls = where["later"]["calls"] if where["later"] else 0
            if (takes_up and not calls) or skipped not in (None, 0, calls):
                return self._unrestored(loader, position, skipped)
            self._enter(position, part, told)
            fetching = self._followed.fetching(loader, position, position.iterate(goes_on=False))
            if where["later"]:
                if takes_up or skipped is not None:
                    self._skip(fetching, calls, where["later"]["ahead"])
                self.switches[label] = calls + 1, self._catch_up
            return fetching
        if where["entry"] or not (part and state and used) or (self._is_done and label not in loop.due):
            if where["entry"] or self._is_done or (self._arrived and loop.open_training_loaders()):
                return None
            self._enter(position, part, told)
            return self._followed.fetching(loader, position, position.iterate(goes_on=False))
        take_up = functools.partial(self._take_up, part, told)
        if takes_up or skipped == used:
            take_up(fetching := self._followed.fetching(loader, position, iter(())))
            fetching.calls = used
            return fetching
        if skipped:
            return self._unrestored(loader, position, skipped)
        if used == length(position.loader):  # the script may go through this epoch once more, or begin the next
            self._enter(position, part, told)
        fetching = self._followed.fetching(loader, position, position.iterate(goes_on=False))
        self.switches[label] = used + 1, take_up
        return fetching

    def _unrestored(self, loader: DataLoader, position: Position, skipped: int | None) -> Fetching | None:
        """The script goes through the rest of an epoch which the saved run had left behind."""
        return None if skipped else self._followed.fetching(loader, position, position.iterate())

    def _skip(self, fetching: Fetching, calls: int, ahead: States) -> None:
        fetching.calls = theirs(sum, (1 for _ in itertools.islice(fetching.source, max(calls - 1, 0))))
        if calls > 1:
            self._loop.generators().write(ahead)
        fetching.calls += theirs(sum, (1 for _ in itertools.islice(fetching.source, min(calls, 1))))

    def before_fetch(self, fetching: Fetching) -> None:
        label = fetching.position.label
        if label in self.switches and self.switches[label][0] == fetching.calls:
            self.switches.pop(label)[1](fetching)

    # ---- The verdict.

    def _missed(self, where: Place) -> list[Risk]:
        """Training begins, and the script has not come to where the states were taken."""
        for label, (call, _) in self.switches.items():
            if label in self._loop.loaders and call - 1 != length(self._loop.loaders[label].loader):
                return [Reason.EPOCH_RESTARTED(f"it was saved after batch {call - 1} of {label}")]
        if self._arrived:
            return []
        return [Reason.EPOCH_RESTARTED(f"it was saved with {' and '.join(where['training'])}")]

    def conclude(self, is_training: bool) -> None:
        """Collective, if the ranks can meet."""
        loop, board, meeting = self._loop, self._loop.board, f"check/{self._number}"
        with loop.guard:
            self._read()
            self.rebuild_buckets(is_due=False)
        if self._is_another_run:
            board.abstain(meeting)
            if loop.ranks.is_first():
                say(f"this is a new run from the checkpoint of step {self._step}: the script has a seed of its own")
            return
        where, saved = self._place, self._saved
        risks = [*self._risks, *(saved.risks if saved else ()), *self._found]
        risks += [risk for each in self._buckets.values() for risk in each]
        risks += [Reason.INTERNAL(loop.guard.fault)] if loop.guard.fault else []
        if where and is_training:
            risks += self._missed(where)
            with loop.guard:
                first = saved and saved.parts and saved.parts.get("model 0")
                risks += objects.forgotten(loop.objects, first) if first and loop.objects else []
            self._notes.habits, loop.training = where["habits"], loop.training | set(where["training"])
        if is_training and not board.meet(meeting, _SECONDS_WITH_DDP if loop.replicas else _SECONDS_WITHOUT):
            if loop.ranks.is_first():
                say(f"resumed from step {self._step or 0}: unchecked (the ranks did not begin training together)")
            loop.step = self._step or 0
            return
        kinds_of_loader = {type(each).__name__ for each in loop.loaders.values()} & _ADVICE.keys()
        at_entry = where and where["entry"] and not where["later"]
        Context.advice = "" if at_entry or not self.token else _ADVICE[min(kinds_of_loader, default=None)]
        self._restored = self._restored if self._arrived else self._buffers
        digests = [*self._restored, *(self._digests or loop.checks.state(buffers=False))] if saved else []
        loop.step = loop.check_apart(self._step, digests, risks)
        loop.follow()
