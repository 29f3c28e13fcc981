"""Keeps this rank's states for the checkpoints that the script writes.

A resumed script enters its loop at the beginning of an epoch, and that is where it should meet the saved run. So the
states are noted at a save, and noted again at each event that follows, until the next step begins.

Another rank may be the one that saves. So where there are several, each notes its states between two epochs in any
case, and remembers its generators before each of the last few steps. It learns of a save from the board.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import os
import time
from typing import NamedTuple

import torch

from .._base import tensors, tree
from .._base.errors import Error
from .._base.risks import Reason
from .._native.context import Digest, States, Subject
from .._runs import launch
from .._session import apart
from .._session.session import AT_SAVE
from .._session.snapshot import Snapshot
from .._session.stores import InDirectory, InText, write_manifest
from .._torch.data.tracked import Position
from . import place
from .place import Habits, Later, Place
from .training import Training

_LAG = 12  # steps by which a rank may be ahead of the one that saves
_POLL_STEPS, _POLL_SECONDS = 4, 0.04
_FREE_SECONDS, _SHARE = 5.0, 0.01  # of the time that may go into notes which no save may need
_HEAD = 8192  # bytes of a manifest, which have its id
_REMEMBERED = 4096
_MOST_NAMES = 4  # manifests of one step that are kept up to date


@dataclasses.dataclass
class Record:
    """The save that may be made between two steps."""

    name: str
    step: int
    steps_done: int
    manifests: list[str] = dataclasses.field(default_factory=list)  # the ids of those that checkpoints hold
    has_share: bool = False
    is_saved: bool = False
    token: bytes | None = None  # of a save in which all ranks took part, until anything else happens


class Moment(NamedTuple):
    name: str
    step: int
    steps_done: int
    later: Later
    epoch: tuple[Snapshot, Place] | None


class Notes:
    def __init__(self, loop: Training) -> None:
        self.habits: Habits = {}
        self.looks_out = loop.board.size > 1  # for saves that other ranks make alone
        self._loop, self._board = loop, loop.board
        self._records: dict[str, Record] = {}
        self._moments: collections.deque[Moment] = collections.deque(maxlen=_LAG)
        self._epoch: tuple[Snapshot, Place] | None = None  # as it began
        self._ahead: States = {}
        self._gap_name = ""
        self._gap: dict[str, tuple[States, int]] = {}  # the events since the last step, each with torch's seed
        self._began, self._spent = time.monotonic(), 0.0
        self._polled = 0, 0.0
        self._is_eager = loop.policy.rehearsal
        self._meetings = collections.Counter[str]()
        self._meets = True
        self.made: collections.deque[str] = collections.deque(maxlen=_REMEMBERED)  # the ids of this run's saves

    # ---- Taking the states.

    def _name(self) -> str:
        return f"{self._board.nonce}-{self._loop.steps_done}-{self._loop.passes}"

    def _record(self) -> Record:
        name = self._name()
        return self._records.setdefault(name, Record(name, self._loop.step, self._loop.steps_done))

    def _place(self, event: str, entry: str | None = None, before: States | None = None) -> Place:
        loop = self._loop
        return Place(
            event=event,
            entry=entry,
            later=None,
            training=sorted(loop.training),
            before=before or {},
            habits=dict(self.habits),
            epoch=loop.epochs.get(entry or next((each.label for each in loop.open_training_loaders()), "")),
            buckets=[each.buckets.order() for each in loop.replicas],
            seed=torch.initial_seed(),
            first_seed=loop.first_seed,
            command=launch.command(),
            task=launch.place(),
        )

    def _snapshot(self, where: Place) -> Snapshot:
        snapshot = self._loop.snapshot(with_modes=bool(where["entry"]) or where["event"] == place.FETCH)
        snapshot.states[place.NAME] = tree.KIND, tree.encode(where)
        return snapshot

    def _take(self, event: str, entry: str | None, before: States | None, share: bool) -> tuple[Snapshot, Place]:
        """Other ranks may have to look back, and all must enter a loader that is collective in the same way."""
        position = self._loop.loaders.get(str(self._epoch[1]["entry"])) if self._epoch and share and not entry else None
        if position and position.is_collective and position.is_open and self.looks_out:
            self.remember(position.used, position)
            return self._as_of(self._moments[-1])
        where = self._place(event, entry, before)
        return self._snapshot(where), where

    def _digests(self, snapshot: Snapshot, where: Place) -> list[Digest]:
        """A script may set its rates between the load and the step, at any point but an entry."""
        loop = self._loop
        loop.checks.flush()
        keeps_rates = bool(where["entry"] and not where["later"]) or where["event"] == place.SAVE
        return [*snapshot.checked, *(d for d in loop.checks.state() if keeps_rates or d.subject != Subject.RATES)]

    def _write(self, record: Record, snapshot: Snapshot, digests: list[Digest], share: bool) -> bool:
        """With `share`, under the record's own name. Otherwise for the manifests that have been made of it."""
        loop, late = self._loop, self._loop.steps_done - record.steps_done
        try:
            for name in [record.name] if share else record.manifests[-_MOST_NAMES:]:
                risks = apart.write(loop.context(), name, record.step, late, snapshot, digests)
                loop.warn(AT_SAVE, *(risks if record.is_saved else ()), once=True)
        except Error as error:
            loop.warn(AT_SAVE, Reason.NO_STATES(str(error)), once=True)
            self.looks_out = False
            return False
        record.has_share |= share
        loop.follow()
        return True

    def _may_spend(self) -> bool:
        return self.looks_out and self._spent < _FREE_SECONDS + _SHARE * (time.monotonic() - self._began)

    def _note(self, event: str, entry: str | None = None, before: States | None = None) -> None:
        record, start = self._records.get(self._name()), time.monotonic()
        if not ((record and record.is_saved) or self._may_spend()):
            self._epoch = None if entry else self._epoch
            return
        snapshot, where = self._take(event, entry, before, share=not (record and record.manifests))
        self._epoch = (snapshot, where) if entry and self.looks_out else self._epoch
        if self._loop.step and (self._loop.has_trained or record):
            record = self._record()
            record.token = None
            digests = self._digests(snapshot, where) if record.is_saved else []
            self._write(record, snapshot, digests, share=not record.manifests)
        self._spent += 0 if record and record.is_saved else time.monotonic() - start

    # ---- The events between two steps.

    def _enter(self, event: str) -> bool:
        """Whether it is on the way to the next epoch, unlike a test after the last."""
        if self._gap_name != self._name():
            self._gap_name, self._gap = self._name(), {}
        ends = {place.end(label) for label in self._loop.training}
        has_validated = any(each.startswith(place.end("")) and each not in ends for each in self._gap)
        if event != place.SAVE and (event in self._gap or (has_validated and event not in self.habits)):
            return False
        self._gap.pop(event, None)
        self._gap[event] = self._loop.known_generators().read(), torch.initial_seed()
        return True

    def passed(self, event: str) -> None:
        if self._enter(event):
            self._note(event)

    def epoch_begins(self, label: str) -> None:
        """Of a training loader, or of one that may turn out to be."""
        now, before = self._loop.known_generators().read(), {}
        for event, (states, seed) in self._gap.items() if self._gap_name == self._name() else ():
            self.habits[event] = [name for name in states if now.get(name) != states[name]]
            before = {name: states[name] for name in self.habits[event] if seed == torch.initial_seed()}
        self._gap = {}
        self._note(place.begin(label), label, before)

    def resumed_at(self, label: str) -> None:
        if self.looks_out:
            where = self._place(place.begin(label), label)
            self._epoch = self._snapshot(where), where

    def fetches(self, position: Position, calls: int) -> None:
        """The first batch since the last step is about to be taken, within an epoch."""
        record = self._records.get(self._name())
        if not record:
            self.remember(calls, position)
            return
        last = list(self._gap.values())[-1][0] if self._gap else None
        if list(self._gap)[-1:] != [place.SAVE] or last != self._loop.known_generators().read():
            self._note(place.FETCH)

    def fetches_ahead(self, is_first: bool) -> None:
        """Accelerate's loader is about to draw for the batch after the one that it yields."""
        is_noted = is_first and self._moments and self._moments[-1].name == self._name()
        self._ahead = self._moments[-1].later["generators"] if is_noted else self._loop.known_generators().read()

    def remember(self, calls: int = 0, position: Position | None = None) -> None:
        """Without a `position`, the loop has no loader."""
        loop = self._loop
        if self.looks_out and (position is None or self._epoch):
            epoch = self._epoch if position else None
            entry = loop.loaders.get(str(epoch[1]["entry"])) if epoch else None
            held = {each.label: each.tracker.source.generators for each in loop.open_training_loaders()}
            later = Later(
                calls=calls if entry is position or entry is None else entry.used,
                generators=loop.known_generators().read(),
                ahead=self._ahead if position and position.is_collective else {},
                loaders={label: each.read(each.found()) for label, each in held.items()},
            )
            self._moments.append(Moment(self._name(), loop.step, loop.steps_done, later, epoch))

    # ---- Saves.

    def save(self, has_optimizer: bool) -> bytes | None:
        """The token for a file that this rank is about to write."""
        record = self._record()
        if record.token is not None:
            return record.token or None
        if self._board.size == 1:
            return self._save_manifest(record, InText())
        context = self._loop.context()
        if has_optimizer or not record.is_saved or context.last_save() != record.name:
            self._enter(place.SAVE)
            record.is_saved, record.manifests = True, []
            snapshot, where = self._take(place.SAVE, None, None, share=True)
            if not self._write(record, snapshot, self._digests(snapshot, where), share=True):
                return None
        self._board.post_save(record.name)
        self.made.append(record.name)
        return context.confirm_apart().encode()

    def has_made(self, token: bytes) -> bool:
        return any(each.encode() in token[:_HEAD] for each in (self._board.nonce, *(f'"{made}"' for made in self.made)))

    def _save_manifest(self, record: Record, store: InText | InDirectory) -> bytes | None:
        self._enter(place.SAVE)
        if not self._loop.try_save(store, record.step, lambda: self._snapshot(self._place(place.SAVE))):
            return None
        if record.has_share and not record.is_saved:
            self._loop.context().settle_apart(record.name, False)
        record.manifests.append(self._loop.context().last_save())
        record.is_saved, record.has_share = True, False
        self.made.append(record.manifests[-1])
        return store.text.encode()

    def save_together(self, seconds: float, directory: str | None, is_able: bool) -> None:
        """Every rank is expected to call it. If one does not, the others note their shares."""
        self._meetings[self._name()] += 1
        meeting = f"save/{self._name()}/{self._meetings[self._name()]}"
        if not (is_able and self._meets):
            self._board.abstain(meeting)
        self._meets = self._board.meet(meeting, seconds)
        record = self._record()
        if self._meets:
            self.looks_out = False
            if directory:
                os.makedirs(directory, exist_ok=True)
            record.token = self._save_manifest(record, InDirectory(directory, None) if directory else InText())
            if record.token and directory:
                self._loop.context().place_apart(record.token, directory)
        elif is_able and (token := self.save(has_optimizer=True)) and directory:
            write_manifest(directory, token.decode())
            self._loop.context().place_apart(token, directory)

    # ---- Learning of the saves of other ranks.

    def is_wanted(self) -> bool:
        return self.looks_out or bool(self._records)

    def expect_saves(self) -> None:
        """Another rank has saved alone within an epoch. From now on this one looks before every step."""
        self._is_eager = True

    def is_poll_due(self) -> bool:
        steps, seconds = self._loop.steps_done - self._polled[0], time.monotonic() - self._polled[1]
        return self.is_wanted() and (self._is_eager or steps >= _POLL_STEPS or seconds > _POLL_SECONDS)

    def poll(self) -> None:
        """Call it before a step. The gradients have been reduced, so a rank that saved has posted that by now."""
        loop = self._loop
        if self.looks_out:
            tensors.wait_for_gpu()
        self._polled = loop.steps_done, time.monotonic()
        for name in self._board.saves() if self.looks_out else ():
            self._was_saved(name)
        self._settle(loop.steps_done - _LAG)

    def _was_saved(self, name: str) -> None:
        record = self._records.get(name)
        moment = next((each for each in reversed(self._moments) if each.name == name), None)
        if record is None and moment:
            record = self._look_back(moment)
            self.expect_saves()
        if record and not record.is_saved:
            record.is_saved = True
            self.made.append(name)
            if self._loop.context().last_save() == name:
                self._loop.context().confirm_apart()

    def _as_of(self, moment: Moment) -> tuple[Snapshot, Place]:
        """The parts are as the epoch began."""
        now = self._place(place.STEP)
        if moment.epoch:
            snapshot, where = copy.copy(moment.epoch[0]), moment.epoch[1].copy()
            where["later"], where["training"], where["buckets"] = moment.later, now["training"], now["buckets"]
        else:
            snapshot, where = Snapshot(self._loop.known_generators(), {}), now
            snapshot.states |= moment.later["generators"]
        snapshot.states = snapshot.states | {place.NAME: (tree.KIND, tree.encode(where))}
        return snapshot, where

    def _look_back(self, moment: Moment) -> Record:
        record = self._records[moment.name] = Record(moment.name, moment.step, moment.steps_done)
        if self._write(record, self._as_of(moment)[0], [], share=True):
            self._loop.checks.join_step()
        return record

    def _settle(self, steps_done: int) -> None:
        for record in [each for each in self._records.values() if each.steps_done < steps_done]:
            del self._records[record.name]
            if record.has_share:
                self._loop.context().settle_apart(record.name, record.is_saved)
            self._meetings.pop(record.name, None)
            self._moments = collections.deque((each for each in self._moments if each.name != record.name), _LAG)

    def finish(self) -> None:
        """The loop has ended. Another rank may yet save, and its store may be gone."""
        loop = self._loop
        if self.looks_out and loop.has_trained and self._name() not in self._records:
            position = loop.loaders.get(str(self._epoch[1]["entry"])) if self._epoch else None
            if position or not loop.training:
                self.remember(position.used if position else 0, position)
                self._look_back(self._moments[-1])
        for record in self._records.values():
            if record.has_share and record.is_saved:
                loop.context().settle_apart(record.name, True)
