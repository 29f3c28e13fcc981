"""A set-up that names a file or folder by the time makes another at each start. The run stays in the first one."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time

from .journal import Journal, Kind, Record, lineage

_MOST_MINUTES = 600


def _shape(path: str) -> str:
    return re.sub(r"\d+", "0", path)


def _is_dated(record: Record) -> bool:
    """Whether the name holds a time of day from its maker's life. Other jobs may share a folder with only a date."""
    digits = re.sub(r"\D", "", os.path.basename(record.path))
    end = record.time // 10**9
    begin = max(record.author.began // 10**9 - 60, end - 60 * _MOST_MINUTES)  # the batch script may have chosen it
    for second in (*range(begin, end, 60), end) if len(digits) >= 6 else ():
        times = (time.strftime("%H%M", each(second)) for each in (time.localtime, time.gmtime))
        if any(each in digits for each in (*times, str(second)[:7])):
            return True
    return False


def _made_in_set_ups(journal: Journal) -> list[Record]:
    births = (journal.last(path, (Kind.MADE, Kind.MKDIR)) for path in journal.history if journal.alive(path))
    dated = {each.path: each for each in births if each and each.in_set_up and _is_dated(each)}
    tops = (each for path, each in dated.items() if dated.keys().isdisjoint(lineage(os.path.dirname(path))))
    return sorted(tops, key=lambda each: each.time)


def _is_mine(journal: Journal, record: Record) -> bool:
    return record.author == journal.me or record.author.is_parent_of(journal.me)


def mine(journal: Journal) -> list[str]:
    """What this process's set-up has made, or that of the process that spawned it."""
    return [each.path for each in _made_in_set_ups(journal) if _is_mine(journal, each)]


def is_renamed(journal: Journal, path: str, first: str) -> bool:
    """Whether this set-up's file is the one that the first set-up called `first`."""
    births = filter(None, (journal.last(each, (Kind.MADE, Kind.MKDIR)) for each in lineage(path)))
    dated = [each.path for each in births if journal.is_current(each) and _is_dated(each)]
    ends = [each.split("/")[dated[0].count("/") + 1 :] for each in (path, first)] if dated else None
    return ends is not None and ends[0] == ends[1] and _shape(path) == _shape(first)


def _remove(journal: Journal, top: str) -> None:
    """Unless it holds something that a set-up of this run did not make."""
    inside = [os.path.join(root, name) for root, *names in os.walk(top) for name in (*names[0], *names[1])]
    for records in (journal.history.get(path, []) for path in (top, *inside)):
        if not records or any(each.kind is Kind.MOVED_IN or not each.in_set_up for each in records):
            return
    if os.path.isdir(top):
        shutil.rmtree(top)  # it refuses a link, which another rank may have put there by now
    elif not os.path.islink(top):
        os.unlink(top)
    for path in inside:
        journal.add(Kind.VANISHED, path, True)


def pair(journal: Journal, firsts: list[str]) -> set[str]:
    """Replace this set-up's paths by links to the first set-up's, for whatever still has the new name. Returns them."""
    links, unpaired = set(), [each for each in firsts if os.path.lexists(each)]
    for record in _made_in_set_ups(journal):
        path = record.path
        if path in firsts or _shape(path) not in map(_shape, firsts):
            continue
        with contextlib.suppress(OSError):
            if _is_mine(journal, record):
                if first := next((each for each in unpaired if _shape(each) == _shape(path)), None):
                    unpaired.remove(first)
                    if not os.path.islink(path):
                        journal.add(Kind.LINKED, path, True)
                        _remove(journal, path)
                        os.symlink(first, path)
            elif not journal.is_current(record):
                if not unlink(journal, path) and record.author not in journal.trainers:
                    _remove(journal, path)
                if not os.path.lexists(path):
                    journal.add(Kind.VANISHED, path, True)
        if os.path.islink(path):
            links.add(path)
    return links


def unlink(journal: Journal, path: str) -> bool:
    """Remove the path if it is one of those links."""
    if not (journal.last(path, (Kind.LINKED,)) and os.path.islink(path)):
        return False
    os.unlink(path)
    return True
