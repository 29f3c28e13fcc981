"""What a launch remembers of the loggers that it has made.

A logger is known by the name that the script asked for, less dates and the like, and by its turn among those of that
name in its process.
"""

from __future__ import annotations

import collections
import contextlib
import json
import multiprocessing
import os
import re
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from .._base import files, sums
from .._base.errors import Error
from .._native.run import policy
from .._runs import launch
from .._script.files import unobserved
from .._session.logs import Record, Stream
from .._state.process import mask

Value = TypeVar("Value")

# A time of day, however long ago, also as in the folders that torch and Trainer make up.
_MOMENT = re.compile(rf"([A-Z][a-z]{{2}}\d\d_)?[0-2]\d[-_:][0-5]\d[-_:][0-5]\d(_{re.escape(socket.gethostname())})?")

_turns: collections.Counter[tuple[str, str]] = collections.Counter()


def is_on() -> bool:
    """Only a program that uses torch resumes by itself."""
    with contextlib.suppress(Error):  # a script that trains meets it again, and reports it
        is_wanted = os.environ.get("RNGCKPT_DISABLE", "0") in ("", "0") and "torch" in sys.modules
        return is_wanted and policy().resumes and bool(launch.current())
    return False


def absolute(path: str | os.PathLike[str]) -> str:
    return files.local_path(path) or os.fspath(path)


def is_gone(folder: str) -> bool:
    """As after the job's files have been moved. A second set-up is not shown the folders that the first has made."""
    with unobserved():
        return files.local_path(folder) is not None and not os.path.isdir(folder)


def _undated(moment: re.Match[str]) -> str:
    return "*" if moment[1] else moment[0]


class Entry(Generic[Value]):
    """`earlier` is what an earlier start has kept, or None. A `path` is the first start's already, and not masked."""

    def __init__(self, *names: object, path: str = "") -> None:
        self._folder = launch.current().folder
        masked = (_MOMENT.sub("*", mask(_MOMENT.sub(_undated, str(each)))) for each in names)
        key = ascii([multiprocessing.current_process().name, path, *masked])
        _turns[self._folder, key] += 1
        key += str(_turns[self._folder, key])
        self._path = os.path.join(self._folder, "logs", sums.digest(key.encode())[:32] + ".json")
        self._identifier = os.urandom(8).hex()
        self.earlier: Value | None = None
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._identifier, self.earlier = json.loads(Path(self._path).read_bytes())

    def keep(self, value: Value) -> None:
        """If that fails, the next start only logs as it would without us."""
        with contextlib.suppress(OSError):
            files.replace(self._path, lambda file: file.write(json.dumps([self._identifier, value]).encode()))

    def first(self, value: Value) -> Value:
        """The value that the first start had."""
        if self.earlier is None:
            self.keep(value)
        return value if self.earlier is None else self.earlier

    def stream(self, read: Callable[[], Iterable[Record]]) -> Stream:
        def read_if_same_run() -> Iterator[Record]:
            yield from read() if launch.current().folder == self._folder else ()

        return Stream(self._identifier, None if self.earlier is None else read_if_same_run)
