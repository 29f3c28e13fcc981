"""Keeps a run's files through its second set-up, which may empty a folder, truncate a log or refuse a folder.

The set-up does to the files what it would do without us. But what it destroys is kept first, as is what training
destroys after a snapshot, and `resume` puts that back. Nothing kept is dropped before a newer snapshot is durable, so
a kill at any point loses nothing. This package does not import torch: the shim may load it as Python starts.
"""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Iterator

from ..._base import files
from . import kept
from .handles import describe, reopen
from .journal import Journal, unobserved
from .run import MARKED, Mark, Run

__all__ = [
    "Mark",
    "abandon",
    "are_intact",
    "begin",
    "describe",
    "has_hidden",
    "mark",
    "names_kept",
    "release",
    "reopen",
    "resume",
    "settled",
    "stop",
    "training_begins",
    "unobserved",
]

_run: Run | None = None
_has_hidden = False


@contextlib.contextmanager
def _locked(run: Run) -> Iterator[Run]:
    with run.lock, unobserved():
        yield run


def begin(folder: str, resuming: bool) -> None:
    """All processes of a run give the same folder. The shim may have guessed it, and called this already."""
    import rngckpt_start as shim

    global _run
    with unobserved():
        folder = os.path.realpath(folder)
        if _run is None or _run.journal.folder != folder:
            stop()
            _run = Run(folder, shim.began)
            _run.pointer = shim.pointer()
            _run.expect(resuming)
            _run.catch_up(shim.changes)
            shim.listener = _run.on_event
        elif _run.resuming != resuming:
            _run.expect(resuming)


def training_begins() -> None:
    """At the first step of a start that does not resume. Only what was made before it is hidden from a set-up."""
    import rngckpt_start as shim

    if _run and not _run.trains:
        with _locked(_run) as run:
            run.begin_training(list(shim.files_read))


def mark() -> Mark:
    """At a snapshot. It flushes the run's open files."""
    import rngckpt_start as shim

    shim.keep_source()
    if _run is None:
        return Mark(time=0, authors=[], open=[], dated=[])
    training_begins()
    with _locked(_run) as run:
        return run.mark()


def settled(mark: Mark) -> None:
    """That snapshot is durable. The one before it can still be resumed from. Any thread may call this."""
    if run := _run:
        with unobserved():
            run.settle(mark["time"])


def resume(mark: Mark) -> None:
    """No rank may call this before all have ended their set-up, or go on before all have returned."""
    if _run and mark["time"]:
        with _locked(_run) as run:
            run.resume(mark)


def abandon() -> None:
    """There is no resume after all. What was kept stays, for a later start that does resume."""
    if _run and _run.resuming:
        with _locked(_run) as run:
            run.expect(resume=False)


def stop() -> None:
    """Journal no more."""
    import rngckpt_start as shim

    global _run, _has_hidden
    if _run:
        _run.view.clear()
        _has_hidden, _run, shim.listener = has_hidden(), None, None


def has_hidden() -> bool:
    """Whether the script was told that something is absent which is there."""
    return _has_hidden or bool(_run and _run.view.has_hidden)


def names_kept(path: str) -> int:
    """How many of a file's hard links are ours."""
    return len(kept.names_of(_run.journal, path)) if _run else 0


def release(folder: str) -> None:
    """The run has finished, so no snapshot of it will be resumed from."""
    with unobserved():
        files.discard(os.path.join(folder, MARKED))
        kept.forget(folder, lambda *_: True)


def are_intact(folder: str) -> bool:
    """Whether all files that a finished run wrote are still there."""
    with unobserved():
        journal = Journal(folder, 0, lambda _: None)
        journal.refresh()
        return all(map(os.path.lexists, filter(journal.alive, journal.history)))


@atexit.register
def _end() -> None:
    if _run:
        with _locked(_run) as run:
            run.end()


def _forked() -> None:
    if _run:
        _run.forked()


os.register_at_fork(after_in_child=_forked)
