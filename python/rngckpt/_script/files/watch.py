"""Turns Python's audit events into records. An event comes before its deed, so there is time to keep a file."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from ..._base import files
from ..._base.errors import warn
from ..._base.guard import Guard
from . import kept
from .journal import CHANGES, FOLDER, Journal, Kind, Record, is_unobserved, lineage, unobserved
from .view import View, resolved

_RECORD_EVERY_NS = 100_000_000  # for a file that is rewritten again and again


def _entry(path: str | bytes, folder: int | None = None) -> str:
    name = os.fsdecode(path)
    return resolved(name if folder is None or folder < 0 else os.path.join(f"/proc/self/fd/{folder}", name))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _tree(path: str) -> Iterator[str]:
    yield path
    for name in os.listdir(path) if _is_folder(path) else ():
        yield from _tree(os.path.join(path, name))


def _yield_to(old: str, new: str) -> None:
    """Clear the way for a folder that takes the place of its earlier self. What only that had is taken along."""
    for name in os.listdir(old):
        entry, successor = os.path.join(old, name), os.path.join(new, name)
        if not os.path.lexists(successor):
            os.rename(entry, successor)
        elif _is_folder(entry):
            _yield_to(entry, successor)
            os.rmdir(entry)
        else:
            os.unlink(entry)


def _is_worker() -> bool:
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return bool(worker_info and worker_info())


class Watch:
    def __init__(self, folder: str, began: int) -> None:
        self.lock = threading.RLock()
        self.journal = Journal(folder, began, self._on_record)
        self.view = View(self.refresh, lambda path: self.add(Kind.OPENED, path))
        self.in_set_up = True
        self.resuming = False
        self.trains = False  # the journal says so only once this process has written something
        self.marked = 0  # the time of the newest snapshot
        self._ignored = {folder, os.path.realpath(os.environ.get("RNGCKPT_DIR") or folder), "/proc", "/sys"}
        self.pointer: str | None = None  # where the shim will look for the folder at the next start
        self._guard = Guard(self._on_fault)
        self._opened: set[str] = set()
        self._first: dict[str, Kind] = {}  # each path's first change since that snapshot, or in this set-up
        self._copied: set[str] = set()

    def _on_fault(self) -> None:
        warn(f"a resume may not leave the run's files as they were: {self._guard.fault}")

    def begin_period(self, time: int) -> None:
        self.marked, self._first, self._copied = time, {}, set()

    def catch_up(self, changes: Sequence[tuple[str, str, bool]]) -> None:
        """The shim has seen these: an event, a path, and whether that existed."""
        for event, path, existed in changes:
            path = os.path.realpath(path) if event in ("open", "truncate") else resolved(path)
            if event.startswith("tempfile."):
                self._ignored.add(path)
            elif self.is_watched(path) and (os.path.isfile(path) or os.path.isdir(path)):
                if event == "os.rmdir":
                    self.add(Kind.REMOVED, path, FOLDER)
                elif not existed:
                    self.add({"os.mkdir": Kind.MKDIR, "os.rename": Kind.MOVED_IN}.get(event, Kind.MADE), path)
                elif not os.path.isdir(path):
                    self.add(Kind.OPENED if event == "open" else Kind.CUT, path)

    def forked(self) -> None:
        self.lock, self.trains = threading.RLock(), False
        self.journal.forked()

    def refresh(self) -> None:
        with self.lock, unobserved():
            self.journal.refresh()

    def add(self, kind: Kind, path: str, copy: str = "") -> None:
        with self.lock:
            if self.trains and self.journal.me not in self.journal.trainers and kind is not Kind.TRAINS:
                self.journal.add(Kind.TRAINS, "", False)
            self.journal.add(kind, path, self.in_set_up, copy)
            if pointer := self.pointer:
                self.pointer = None
                with contextlib.suppress(OSError):
                    os.makedirs(os.path.dirname(pointer), exist_ok=True)
                    files.point(pointer, self.journal.folder)

    def _on_record(self, record: Record) -> None:
        me, author = self.journal.me, record.author
        if not self.journal.is_current(record):
            return
        if record.kind is Kind.TRAINS and self.resuming and (me.is_parent_of(author) or author.is_parent_of(me)):
            self.in_set_up = self.resuming = False  # this process only spawns the ranks, or serves one
            self.view.clear()
        if record.kind.is_write and (self.in_set_up or not record.in_set_up):
            self.view.made(record.path)
        if record.kind in CHANGES and record.time > self.marked:
            self._first.setdefault(record.path, record.kind)

    def on_event(self, event: str, arguments: Sequence[Any]) -> None:
        if is_unobserved() or _is_worker():
            return
        bad_call = contextlib.suppress(OSError, TypeError, ValueError)  # it is about to fail by itself
        with self.lock, unobserved(), self._guard, bad_call:
            if event == "open":
                self._opens(os.path.realpath(os.fsdecode(arguments[0])), arguments[2])
            elif event == "os.truncate" and not isinstance(arguments[0], int):
                self._opens(os.path.realpath(os.fsdecode(arguments[0])), os.O_TRUNC)
            elif event == "os.mkdir":
                self._makes(Kind.MKDIR, _entry(arguments[0], arguments[2]))
            elif event in ("os.symlink", "os.link"):
                self._opens(_entry(arguments[1], arguments[-1]), os.O_CREAT | os.O_EXCL)
            elif event in ("os.remove", "os.rmdir"):
                path = _entry(*arguments)
                if _is_folder(path) == (event == "os.rmdir") and not (_is_folder(path) and os.listdir(path)):
                    self._removes(path)
            elif event == "os.rename":
                self._renames(_entry(arguments[0], arguments[2]), _entry(arguments[1], arguments[3]))
            elif event.startswith("tempfile."):
                self._ignored.add(_entry(arguments[0]))
            elif event in ("os.system", "subprocess.Popen"):
                command = arguments[event != "os.system"]
                self._runs([command] if isinstance(command, (str, bytes, os.PathLike)) else command)

    def is_watched(self, path: str) -> bool:
        return self._ignored.isdisjoint(lineage(path)) and "/__pycache__" not in path

    def _makes(self, kind: Kind, path: str) -> None:
        if self.is_watched(path) and not os.path.lexists(path) and os.access(os.path.dirname(path), os.W_OK):
            self.add(kind, path)
            self._opened.add(path)

    def _opens(self, path: str, flags: int) -> None:
        if not self.is_watched(path):
            return
        if flags & os.O_EXCL and os.path.lexists(path) and self.view.may_make_again(path) and not _is_folder(path):
            self._removes(path)
            os.unlink(path)
        if not os.path.lexists(path):
            if flags & os.O_CREAT:
                self._makes(Kind.MADE, path)
        elif stat.S_ISREG(os.lstat(path).st_mode) and not flags & os.O_EXCL:
            if flags & os.O_TRUNC or (flags & (os.O_RDWR | os.O_APPEND) == os.O_RDWR and kept.is_small(path)):
                self._loses(Kind.CUT, path, in_place=True)
            elif path not in self._opened:
                self.add(Kind.OPENED, path)
            self._opened.add(path)
            self.view.made(path)

    def _removes(self, path: str) -> None:
        if path in self._ignored:
            self._ignored.discard(path)
        elif self.is_watched(path) and os.path.lexists(path) and self.journal.is_within_run(path):
            self.add(Kind.REMOVED, path, FOLDER) if _is_folder(path) else self._loses(Kind.REMOVED, path)

    def _renames(self, source: str, target: str) -> None:
        if source == target or os.lstat(source).st_dev != os.stat(os.path.dirname(target)).st_dev:
            return
        if _is_folder(source) and _is_folder(target) and self.view.may_make_again(target):
            for path in list(_tree(target)):
                self._removes(path)
            _yield_to(target, source)
        if _is_folder(target) and (os.listdir(target) or not _is_folder(source)):
            return
        paths = list(_tree(source)) if self.journal.is_within_run(source) else [source]
        for path in paths:
            moved = target + path[len(source) :]
            is_known = path == source or path in self.journal.history
            self._removes(path)
            if is_known and self.is_watched(moved):
                replaces = os.path.lexists(moved) and not _is_folder(moved)
                self._loses(Kind.CUT, moved) if replaces else self.add(Kind.MOVED_IN, moved)

    def _runs(self, command: Sequence[str | bytes | os.PathLike[str]]) -> None:
        """Another program's deeds are not seen. What its command names is taken as lost."""
        for word in {word for each in command for word in re.split(r"[\s;&|<>'\"]+", os.fsdecode(each)) if word}:
            path = os.path.realpath(os.path.dirname(word) if "*" in word else word)
            if os.path.lexists(path) and self.is_watched(path) and self.journal.is_within_run(path):
                self.view.reveal(path)
                for each in _tree(path) if self.resuming else ():
                    with contextlib.suppress(OSError):
                        self.view.reveal(each)
                        self.add(Kind.NAMED, each, FOLDER if _is_folder(each) else self._keep(each, in_place=False))

    def _loses(self, kind: Kind, path: str, in_place: bool = False) -> None:
        journal, copy = self.journal, ""
        last = journal.last(path, CHANGES)
        is_new = any(self._first[each].is_birth for each in lineage(path) if each in self._first)
        if journal.is_within_run(path) and not is_new and (self.resuming or self._is_wanted_back(kind, path, last)):
            copy = self._keep(path, in_place)
            self._copied.add(path)
        is_repeat = last and (last.kind, last.author) == (kind, journal.me) and path in self._first
        if copy or not (last and is_repeat and journal.now() - last.time < _RECORD_EVERY_NS):
            self.add(kind, path, copy)

    def _is_wanted_back(self, kind: Kind, path: str, last: Record | None) -> bool:
        """In training. A large file that is rewritten will be rewritten again, and is not worth a copy."""
        if not self.marked or (last and path in self._copied and not kept.has_changed_since(last, path)):
            return False
        return kind is Kind.REMOVED or (self.journal.has_made(path) and kept.is_small(path))

    def _keep(self, path: str, in_place: bool) -> str:
        journal = self.journal
        if not (os.path.isfile(path) or os.path.islink(path)):
            return ""
        period = f"{journal.trained}-set-up/" if self.resuming else f"{self.marked}-{journal.me}/{journal.now()}-"
        return kept.keep(journal, path, period, in_place)
