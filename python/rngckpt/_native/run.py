"""An `rngckpt_run_t` as a Python object. rngckpt_private.h explains runs, traits and their kinds."""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, Optional

from . import library

if TYPE_CHECKING:
    from ctypes import _Pointer as Pointer

_RESUME_NEVER = 1


class Kind(enum.IntEnum):
    BINDING = 0
    VARYING = 1
    DRAWN = 2


class Stage(enum.IntEnum):
    WORKING = 0
    IDLE = 1
    ENDED = 2


class Trait(NamedTuple):
    name: str
    value: str
    masked: str
    kind: Kind
    made: float = math.inf


Probe = Callable[[str], Optional[Trait]]


class Policy(NamedTuple):
    site_default: bool
    asked: bool
    resumes: bool  # by itself
    every: library.Every
    rehearsal: bool
    strict: bool


def policy() -> Policy:
    found, failure = library.Policy(), library.Failure()
    if library.load().rngckpt_policy(found, failure):
        raise failure.error()
    asked = bool(found.asked)
    resumes = asked and found.resume != _RESUME_NEVER
    return Policy(bool(found.site_default), asked, resumes, found.every, bool(found.rehearsal), bool(found.strict))


def has_run(checkpoint: str) -> bool:
    return bool(library.load().rngckpt_has_run(os.fsencode(checkpoint)))


def _packed(trait: Trait) -> library.Trait:
    return library.Trait(*map(library.text, trait[:3]), trait.kind, trait.made)


def _table(traits: Iterable[Trait], probe: Probe | None = None) -> library.Traits:
    items = list(map(_packed, traits))
    count = len(items)

    def answer(name: bytes, out: Pointer[library.Trait]) -> bool:
        if found := probe and probe(name.decode()):
            items.append(_packed(found))  # which keeps its texts alive
            out[0] = items[-1]
        return bool(found)

    return library.Traits((library.Trait * count)(*items), count, library.PROBE(answer) if probe else library.PROBE())


class Runs:
    """The runs on record inside the one whose handle is `outer`, or else the outer runs of a `place`."""

    pointer = None

    def __init__(self, outer: str | None = None, place: str = "") -> None:
        self._lib, failure = library.load(), library.Failure()
        self.pointer = self._lib.rngckpt_runs_open(outer and os.fsencode(outer), place.encode(), failure)
        if not self.pointer:
            raise failure.error()

    def __del__(self) -> None:
        if self.pointer:
            self._lib.rngckpt_runs_close(self.pointer)


class Run:
    """It is given up when this object is freed."""

    pointer = None

    def __init__(self, runs: Runs, traits: Iterable[Trait], probe: Probe | None = None) -> None:
        self._lib, self._runs, failure = library.load(), runs, library.Failure()
        self._become(self._lib.rngckpt_run_claim(runs.pointer, _table(traits, probe), failure), failure)

    def _become(self, pointer: int | None, failure: library.Failure) -> None:
        if not pointer:
            raise failure.error()
        self.pointer, info = pointer, self._lib.rngckpt_run_info(pointer)[0]
        self.id, self.handle = map(os.fsdecode, (info.id, info.handle))
        self.checkpoint, self.outputs = map(os.fsdecode, (info.checkpoint, info.outputs))
        self.changed, self.passed_over = (each.decode(errors="replace") for each in (info.changed, info.passed_over))
        self.known, self.requeued, self.finished = map(bool, (info.known, info.requeued, info.finished))
        self.stage, self.since = Stage(info.stage), float(info.since)

    def settle(self, traits: Iterable[Trait], probe: Probe) -> None:
        """With all its traits known, this may become another run."""
        table, failure = _table(traits, probe), library.Failure()
        self._become(self._lib.rngckpt_run_settle(self._runs.pointer, self.pointer, table, failure), failure)

    def retract(self, checkpoint: str) -> None:
        """If the record cannot be written now, the checkpoint's own item could not be a moment ago."""
        self._lib.rngckpt_run_retract(self.pointer, os.fsencode(checkpoint), None)

    def __del__(self) -> None:
        self._lib.rngckpt_run_close(self.pointer)

    def update(self, stage: Stage, more: Iterable[Trait] = ()) -> None:
        """A failure is not reported. The record then says less than it could, which makes no resume wrong."""
        self.stage = stage
        self._lib.rngckpt_run_update(self.pointer, stage, _table(more), None)
