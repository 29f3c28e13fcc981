"""What a run's processes have done to files. Each appends to a file of its own, and reads those of all starts.

A record is written before its deed, so a kill can leave a record without the deed, but never the reverse.
"""

from __future__ import annotations

import contextlib
import enum
import json
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

FOLDER = "/"  # in place of a copy
WRITING_NS = 500_000_000  # a file that changed later than this after its record was changed by someone else
_RECENT = 8

_local = threading.local()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """What this thread does meanwhile is not journaled, and it sees the files as they are."""
    before, _local.unobserved = is_unobserved(), True
    try:
        yield
    finally:
        _local.unobserved = before


def is_unobserved() -> bool:
    return getattr(_local, "unobserved", False)


def lineage(path: str) -> Iterator[str]:
    """The path and the folders above it."""
    while len(path) > 1:
        yield path
        path = path.rpartition("/")[0]


class Author(NamedTuple):
    """A process. It is the name of that process's file."""

    began: int  # or when its parent did, if that belongs to the run
    host: int
    pid: int
    parent: int
    step: int  # 0 outside a Slurm step
    task: int

    @classmethod
    def this(cls, began: int) -> Author:
        def code(*names: str) -> int:
            return zlib.crc32(ascii([os.environ.get(name) for name in names]).encode())

        step = code("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "TORCHELASTIC_RESTART_COUNT")
        host = zlib.crc32(os.fsencode(os.uname().nodename))
        return cls(began, host, os.getpid(), os.getppid(), step * ("SLURM_STEP_ID" in os.environ), code("SLURM_PROCID"))

    def __str__(self) -> str:
        return "-".join(map(str, self))

    def is_parent_of(self, other: Author) -> bool:
        return (self.began, self.host, self.pid) == (other.began, other.host, other.parent)


class Kind(str, enum.Enum):
    MADE = "made"  # a file or a link
    MKDIR = "mkdir"
    MOVED_IN = "moved in"
    OPENED = "opened"  # for writing, with no loss; or a folder was made again
    CUT = "cut"  # truncated or replaced
    PUT_BACK = "put back"
    REMOVED = "removed"
    VANISHED = "vanished"  # it is gone, and is not to come back
    NAMED = "named"  # in another program's command, so it may be lost
    INPUT = "input"  # a folder from which the set-up read
    LINKED = "linked"  # a dated path now leads to the first start's
    TRAINS = "trains"  # the author is a rank, and its set-up is over

    @property
    def is_birth(self) -> bool:
        return self in (Kind.MADE, Kind.MKDIR, Kind.MOVED_IN)

    @property
    def is_write(self) -> bool:
        return self.is_birth or self in (Kind.OPENED, Kind.CUT)


CHANGES = (Kind.MADE, Kind.MKDIR, Kind.MOVED_IN, Kind.CUT, Kind.PUT_BACK, Kind.REMOVED, Kind.NAMED)
_FATES = (*CHANGES[:-1], Kind.OPENED, Kind.VANISHED)


class Record(NamedTuple):
    author: Author
    time: int
    kind: Kind
    path: str
    in_set_up: bool
    copy: str  # what a loss destroyed, relative to the journal's folder


class Journal:
    def __init__(self, folder: str, began: int, on_record: Callable[[Record], None]) -> None:
        self.folder, self.me, self.on_record = folder, Author.this(began), on_record
        self.history: dict[str, list[Record]] = {}
        self.authors: set[Author] = set()
        self.trainers: set[Author] = set()
        self.trained = 0  # the time of the last record from outside a set-up
        self.is_brief = False  # no resume is to come, so old records need not stay in memory
        self._born: set[str] = set()
        self._time = 0
        self._offsets: dict[str, int] = {}

    def now(self) -> int:
        """Later than all that is known, even if another node's clock was ahead."""
        self._time = max(time.time_ns(), self._time + 1)
        return self._time

    def add(self, kind: Kind, path: str, in_set_up: bool, copy: str = "") -> None:
        record = Record(self.me, self.now(), kind, path, in_set_up, copy)
        with contextlib.suppress(OSError):
            if self.me not in self.authors:
                os.makedirs(f"{self.folder}/journal", exist_ok=True)
            with open(f"{self.folder}/journal/{self.me}", "ab", buffering=0) as file:
                file.write(json.dumps(record[1:]).encode() + b"\n")
        self._take(record)

    def refresh(self) -> None:
        """Read what the other processes have added."""
        records: list[Record] = []
        with contextlib.suppress(OSError):
            for name in set(os.listdir(f"{self.folder}/journal")) - {str(self.me)}:
                with contextlib.suppress(OSError, ValueError, TypeError):
                    records += self._read(name)
        for record in sorted(records, key=lambda each: each.time):
            self._take(record)

    def _read(self, name: str) -> Iterator[Record]:
        author = Author(*map(int, name.split("-")))
        with open(f"{self.folder}/journal/{name}", "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid():  # it would choose which of our files are written
                return
            file.seek(self._offsets.get(name, 0))
            for line in file:
                if line.endswith(b"\n"):
                    self._offsets[name] = self._offsets.get(name, 0) + len(line)
                    with contextlib.suppress(ValueError, TypeError):
                        when, kind, *rest = json.loads(line)
                        yield Record(author, when, Kind(kind), *rest)

    def forked(self) -> None:
        self._offsets[str(self.me)] = 0
        with contextlib.suppress(OSError):
            self._offsets[str(self.me)] = os.path.getsize(f"{self.folder}/journal/{self.me}")
        self.me = Author.this(self.me.began)

    def _take(self, record: Record) -> None:
        self._time = max(self._time, record.time)
        self.authors.add(record.author)
        if not record.in_set_up:
            self.trained = max(self.trained, record.time)
        if record.kind is Kind.TRAINS:
            self.trainers.add(record.author)
        else:
            records = self.history.setdefault(record.path, [])
            records.append(record)
            if len(records) > 1 and records[-2].time > record.time:
                records.sort(key=lambda each: each.time)
            if self.is_brief:
                del records[1:-_RECENT]
            if record.kind.is_birth:
                self._born.add(record.path)
        self.on_record(record)

    def is_current(self, record: Record) -> bool:
        """Whether it comes from this start of the run, and not from one that was killed."""
        author, me = record.author, self.me
        is_other_task = me.step != 0 and author.step == me.step and author.task != me.task
        return is_other_task or record.time > me.began

    def last(self, path: str, kinds: tuple[Kind, ...]) -> Record | None:
        return next((each for each in reversed(self.history.get(path, ())) if each.kind in kinds), None)

    def since(self, path: str, time: int) -> list[Record]:
        return [each for each in self.history[path] if each.time > time and each.kind in CHANGES]

    def alive(self, path: str) -> Record | None:
        """How the run last wrote or made it, unless it has been removed since."""
        last = self.last(path, _FATES)
        return None if last is None or last.kind in (Kind.REMOVED, Kind.VANISHED) else last

    def is_left(self, path: str) -> bool:
        """Also if a kill came between the record of its removal and the deed."""
        last = self.last(path, _FATES)
        with contextlib.suppress(OSError):
            return last is not None and (bool(self.alive(path)) or os.lstat(path).st_mtime_ns < last.time + WRITING_NS)
        return False

    def has_made(self, path: str) -> bool:
        return path in self._born

    def is_within_run(self, path: str) -> bool:
        """Also true of what C code has written into a folder that the run made."""
        return path in self.history or not self._born.isdisjoint(lineage(path))
