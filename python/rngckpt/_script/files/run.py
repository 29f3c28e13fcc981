"""This process's part in the run's files: from the set-up, through a resume, to each snapshot."""

from __future__ import annotations

import contextlib
import errno
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from ..._base import files
from ..._base.errors import warn
from . import dated, handles, kept
from .handles import Place
from .journal import FOLDER, Kind, Record, lineage
from .watch import Watch

MARKED = "marked"  # the shim protects a start from its beginning while the folder has this file
_VARIABLE = "RNGCKPT_BEGAN"


class Mark(TypedDict):
    time: int
    authors: list[str]  # this rank's process in each start
    open: list[list[str | int]]  # each is a Place
    dated: list[str]


class Run(Watch):
    def __init__(self, folder: str, began: int) -> None:
        """The processes that this one starts belong to the same start, if they belong to the same run."""
        run, _, inherited = os.environ.get(_VARIABLE, "").partition(" ")
        this = str(zlib.crc32(ascii([folder, os.environ.get("TORCHELASTIC_RESTART_COUNT")]).encode()))
        began = int(inherited) if run == this and inherited.isdecimal() else began
        os.environ[_VARIABLE] = f"{this} {began}"
        super().__init__(folder, began)
        self._authors: list[str] = []
        self._dated: list[str] = []
        self._durable = [0, 0]  # the times of the last two durable snapshots
        self.journal.refresh()
        for path in list(filter(files.is_temporary, self._of_earlier_starts())):  # a kill in torch.save left it
            files.discard(path)
            self.add(Kind.VANISHED, path)

    def _of_earlier_starts(self) -> set[str]:
        journal = self.journal
        return {
            path
            for path, records in journal.history.items()
            if not any(each.kind.is_write and journal.is_current(each) for each in records) and journal.is_left(path)
        }

    def expect(self, resume: bool) -> None:
        """A requeued job that has no snapshot starts over, and so it too makes its folders again."""
        journal = self.journal
        self.resuming = resume = resume and not any(each.is_parent_of(journal.me) for each in journal.trainers)
        is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")
        again = self._of_earlier_starts() if resume or is_requeued else set()
        self.view.show(again, set(filter(self._was_absent, again)) if resume else set(), set())
        for path in journal.history:
            if journal.is_current(journal.history[path][-1]):
                self.view.reveal(path)

    def _was_absent(self, path: str) -> bool:
        """A folder from which the first set-up read is an input, such as data that it fetched, and need not be made."""
        first = self.journal.history[path][0]
        return first.kind is Kind.MKDIR and first.in_set_up and not self.journal.last(path, (Kind.INPUT,))

    def begin_training(self, read: Iterable[str]) -> None:
        if self.resuming:
            self.expect(resume=False)
        self.journal.refresh()
        if self.journal.history:
            folders = map(os.path.realpath, {os.path.dirname(path) for path in read if os.path.exists(path)})
            for path in {each for folder in folders for each in lineage(folder)} & self.journal.history.keys():
                if self._was_absent(path):
                    self.add(Kind.INPUT, path)
        self._dated = dated.mine(self.journal)
        self.in_set_up = False
        self._train()

    def _train(self) -> None:
        journal = self.journal
        self.trains = journal.is_brief = True
        self._authors.append(str(journal.me))
        if any(each == journal.me or each.is_parent_of(journal.me) for each in journal.authors):
            self.add(Kind.TRAINS, "")

    def _descriptors(self) -> dict[int, str]:
        found = {number: path for number, path in handles.written().items() if path in self.journal.history}
        handles.flush(list(found))
        return found

    def mark(self) -> Mark:
        places: list[list[str | int]] = [[*handles.place(*each)] for each in self._descriptors().items()]
        if not self.marked:
            with contextlib.suppress(OSError):
                os.makedirs(self.journal.folder, exist_ok=True)
                Path(self.journal.folder, MARKED).touch()
        self.begin_period(self.journal.now())
        return Mark(time=self.marked, authors=list(self._authors), open=places, dated=list(self._dated))

    def settle(self, time: int) -> None:
        """Another process's periods begin a moment before or after ours, so they are kept for one snapshot more."""
        older, previous = self._durable
        self._durable = [previous, time]
        me = self.journal.me
        others = max(older, me.began) if previous > me.began else 0
        kept.forget(self.journal.folder, lambda began, author: began < (previous if author == str(me) else others))

    def resume(self, mark: Mark) -> None:
        journal, places = self.journal, [Place._make(each) for each in mark["open"]]
        journal.refresh()
        descriptors, was_open = self._descriptors(), {each.path for each in places}
        self._authors, self._dated, self._durable = list(mark["authors"]), list(mark["dated"]), [0, mark["time"]]
        self.in_set_up = self.resuming = False
        self.view.clear()
        born, failures = {}, []
        for path in sorted(journal.history):
            records = journal.since(path, mark["time"])
            ranks = self._writers(path, mark["time"])
            if records and records[0].kind.is_birth:
                born[path] = records[0]
            elif records and not (ranks and ranks.isdisjoint(self._authors)) and born.keys().isdisjoint(lineage(path)):
                try:
                    self._put_back(path, records, path in was_open)
                except OSError as error:
                    failures.append(f"{path}: {error.strerror}")
        try:
            self._continue(descriptors, places, mark["time"])
        except OSError as error:
            failures.append(f"{error.filename}: {error.strerror}")
        if failures:
            warn(f"{len(failures)} of the run's files could not be put back as they were; the first is {failures[0]}")
        links = dated.pair(journal, self._dated)
        again = {path for path in born if journal.is_left(path)} - links
        again -= {path for path in again if journal.is_current(journal.history[path][-1]) and not os.path.isdir(path)}
        self.view.show(again, {path for path in again if not born[path].in_set_up}, links)
        self.begin_period(journal.now())
        self._train()

    def _writers(self, path: str, time: int) -> set[str]:
        """The ranks' processes that had written it by then."""
        records = (each for each in self.journal.history.get(path, ()) if each.time <= time and each.kind.is_write)
        return {str(each.author) for each in records if each.author in self.journal.trainers}

    def _put_back(self, path: str, records: list[Record], was_open: bool) -> None:
        """`records` are those since the snapshot. What is not known as the run's work is put back only if missing."""
        journal = self.journal
        is_known = any(each.kind.is_write and each.time < records[0].time for each in journal.history[path])
        if os.path.lexists(path) and not (is_known and any(each.kind is not Kind.NAMED for each in records)):
            return
        if records[0].copy == FOLDER:
            os.makedirs(path, exist_ok=True)
        elif copy := kept.copy_to_put_back(journal, records, was_open):
            is_opened = any(each.kind in (Kind.MADE, Kind.CUT) and journal.is_current(each) for each in records)
            kept.put_back(journal, copy, path, in_place=was_open or is_opened)
        elif is_known and records[0].in_set_up and not any(each.copy for each in records):
            raise OSError(errno.ENOSPC, "no copy of it could be written to the job's directory")
        else:
            return
        self.add(Kind.PUT_BACK, path)

    def _continue(self, descriptors: dict[int, str], places: list[Place], time: int) -> None:
        for saved in places:
            if saved.size >= 0 and self._writers(saved.path, time) <= set(self._authors):
                kinds = {each.kind for each in self.journal.history.get(saved.path, ())}
                if not kinds.isdisjoint((Kind.MADE, Kind.CUT)):
                    handles.cut(saved)
        unused = list(places)
        for descriptor, path in descriptors.items():
            found = [each for each in (*unused, *places) if each.path == path]
            found = found or [each for each in (*unused, *places) if dated.is_renamed(self.journal, path, each.path)]
            if found:
                handles.go_on(descriptor, found[0])
                unused = [each for each in unused if each is not found[0]]

    def end(self) -> None:
        """What is gone by now was not one of the run's results."""
        journal = self.journal
        if journal.me in journal.authors:
            journal.refresh()
            for path in list(journal.history):
                if (last := journal.alive(path)) and last.author == journal.me:
                    with contextlib.suppress(OSError):
                        if dated.unlink(journal, path) or not os.path.lexists(path):
                            self.add(Kind.VANISHED, path)
