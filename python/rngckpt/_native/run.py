"""An `rngckpt_run_t` as a Python object. rngckpt_private.h explains runs, traits and their weights."""

from __future__ import annotations

import enum
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from . import library

_RESUME_NEVER = 1


class Weight(enum.IntEnum):
    HINT = 0
    DETAIL = 1
    SETTING = 2
    DECISIVE = 3


class Stage(enum.IntEnum):
    WORKING = 0
    IDLE = 1
    ENDED = 2


class Trait(NamedTuple):
    name: str
    value: str
    masked: str
    weight: Weight


class Policy(NamedTuple):
    site_default: bool
    asked: bool
    resumes: bool  # by itself
    every: library.Every
    rehearsal: bool


def policy() -> Policy:
    found, failure = library.Policy(), library.Failure()
    if library.load().rngckpt_policy(found, failure):
        raise failure.error()
    asked = bool(found.asked)
    resumes = asked and found.resume != _RESUME_NEVER
    return Policy(bool(found.site_default), asked, resumes, found.every, bool(found.rehearsal))


def has_run(checkpoint: str) -> bool:
    return bool(library.load().rngckpt_has_run(os.fsencode(checkpoint)))


def _array(traits: Iterable[Trait]) -> tuple[Any, int]:
    items = [library.Trait(*map(library.text, each[:3]), each.weight) for each in traits]
    return (library.Trait * len(items))(*items), len(items)


class Run:
    """It is given up when this object is freed."""

    pointer = None

    def __init__(self, traits: Iterable[Trait], outer: str | None = None, place: str = "") -> None:
        self._lib, failure = library.load(), library.Failure()
        self.pointer = self._lib.rngckpt_run_claim(
            outer and os.fsencode(outer), place.encode(), *_array(traits), failure
        )
        if not self.pointer:
            raise failure.error()
        info = self._lib.rngckpt_run_info(self.pointer)[0]
        self.id, self.handle, self.checkpoint = map(os.fsdecode, (info.id, info.handle, info.checkpoint))
        self.changed, self.passed_over = (each.decode(errors="replace") for each in (info.changed, info.passed_over))
        self.known, self.stage = bool(info.known), Stage(info.stage)
        self.requeued, self.finished = bool(info.requeued), bool(info.finished)

    def retract(self, checkpoint: str) -> None:
        """If the record cannot be written now, the checkpoint's own item could not be a moment ago."""
        self._lib.rngckpt_run_retract(self.pointer, os.fsencode(checkpoint), None)

    def __del__(self) -> None:
        self._lib.rngckpt_run_close(self.pointer)

    def update(self, stage: Stage, traits: Iterable[Trait] | None = None) -> None:
        """A failure is not reported. The record then says less than it could, which makes no resume wrong."""
        self.stage = stage
        self._lib.rngckpt_run_update(self.pointer, stage, *(_array(traits) if traits else (None, 0)), None)
