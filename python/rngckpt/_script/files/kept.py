"""Keeps what the script is about to destroy, and puts it back. `kept/TIME-*` has what was lost from TIME on."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from collections.abc import Callable

from ..._base import files, sums
from .journal import FOLDER, WRITING_NS, Journal, Kind, Record

_SMALL = 4 << 20


def is_small(path: str) -> bool:
    return os.lstat(path).st_size <= _SMALL


def _link(source: str, target: str) -> bool:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        return False
    return True


def _by_temporary(target: str, make: Callable[[str], object], replace: bool, temporary: str = "") -> None:
    temporary = temporary or files.temporary_in(os.path.dirname(target))
    try:
        make(temporary)
        if replace or not (_link(temporary, target) or os.path.lexists(target)):
            os.replace(temporary, target)
    finally:
        files.discard(temporary)


def _duplicate(source: str, target: str, may_share: bool) -> None:
    """A small file is always copied, so that no later write to one name can reach the other."""
    if not (may_share and not is_small(source) and _link(source, target)):
        shutil.copy2(source, target, follow_symlinks=False)


def keep(journal: Journal, path: str, period: str, in_place: bool) -> str:
    """The name of a copy, or "" if none can be made. Where several ranks keep a path in one period, the first wins."""
    name = f"kept/{period}{sums.digest(os.fsencode(path))[:32]}"
    target = f"{journal.folder}/{name}"
    try:
        for copy in names_of(journal, path) if in_place else ():
            _by_temporary(copy, lambda temporary: shutil.copy2(path, temporary), replace=True)
        if not os.path.lexists(target):
            os.makedirs(f"{journal.folder}/kept", mode=0o700, exist_ok=True)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            _by_temporary(target, lambda temporary: _duplicate(path, temporary, not in_place), replace=False)
    except OSError:
        return name if os.path.lexists(target) else ""
    return name


def names_of(journal: Journal, path: str) -> set[str]:
    """The copies that are only other names of the file."""
    if os.lstat(path).st_nlink == 1:
        return set()
    copies = {f"{journal.folder}/{each.copy}" for each in journal.history.get(path, ()) if each.copy}
    return {each for each in copies if os.path.exists(each) and os.path.samefile(each, path)}


def forget(folder: str, is_old: Callable[[int, str], bool]) -> None:
    """`is_old` gets a period's beginning and its author."""
    with contextlib.suppress(OSError):
        for name in os.listdir(f"{folder}/kept"):
            began, _, author = name.partition("-")
            if began.isdecimal() and is_old(int(began), author):
                shutil.rmtree(f"{folder}/kept/{name}", ignore_errors=True)


def has_changed_since(record: Record, file: str) -> bool:
    return not record.in_set_up and os.path.lexists(file) and os.lstat(file).st_mtime_ns > record.time + WRITING_NS


def copy_to_put_back(journal: Journal, records: list[Record], was_open: bool) -> str | None:
    """`records` are one path's since the snapshot. What another job has written there since is newer, and wins."""
    chosen = None
    for before, record in zip([None, *records], records):
        copy = f"{journal.folder}/{record.copy}"
        if record.copy not in ("", FOLDER) and os.path.lexists(copy):
            is_newer = before is not None and not was_open and has_changed_since(before, copy)
            chosen = copy if chosen is None or is_newer else chosen
    return None if chosen and not was_open and has_changed_since(records[-1], records[-1].path) else chosen


def put_back(journal: Journal, copy: str, path: str, in_place: bool) -> None:
    """`in_place` is for a file that some process may have open."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    exists = os.path.isfile(path) and not os.path.islink(copy)
    if exists and (os.path.samefile(copy, path) or filecmp.cmp(copy, path, shallow=False)):
        return
    if not (in_place and exists):
        temporary = files.temporary_in(os.path.dirname(path))
        journal.add(Kind.MADE, temporary, True)  # the next start removes it, if a kill leaves it
        _by_temporary(path, lambda each: _duplicate(copy, each, True), not in_place, temporary)
        journal.add(Kind.VANISHED, temporary, True)
        return
    with open(copy, "rb") as source, open(path, "r+b") as target:
        shutil.copyfileobj(source, target)
        target.truncate()
    with contextlib.suppress(OSError):
        shutil.copystat(copy, path)
