"""Lets a script make a file or folder again that an earlier start of it had made, and hides it until then."""

from __future__ import annotations

import errno
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..._base.patches import pickled_as
from .journal import is_unobserved, lineage, unobserved

if TYPE_CHECKING:
    from typing_extensions import Self


class _StandIn:
    """Like the built-in function, it does not bind as a method, and it is found in the sets `os.supports_*`."""

    def __init__(self, original: Callable[..., object], wrapper: Callable[..., object]) -> None:
        self.__wrapped__, self._wrapper = original, wrapper

    def __call__(self, *args: object, **kwargs: object) -> object:
        path = args[0] if args else kwargs.get("path", ".")
        if is_unobserved() or kwargs.get("dir_fd") is not None or not isinstance(path, (str, bytes, os.PathLike)):
            return self.__wrapped__(*args, **kwargs)
        return self._wrapper(lambda: self.__wrapped__(*args, **kwargs), os.fsdecode(path))

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as(self.__wrapped__)


class _Entries:
    """What `os.scandir` returns, less some entries."""

    def __init__(self, entries: Any, is_listed: Callable[[str | bytes], bool]) -> None:
        self._entries: Iterator[os.DirEntry[str]] = (each for each in entries if is_listed(each.name))
        self.close = entries.close

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def resolved(path: str) -> str:
    """The real path of a folder's entry, which may itself be a link."""
    folder, name = os.path.split(path.rstrip("/") or "/")
    return os.path.realpath(path) if name in ("", ".", "..") else os.path.join(os.path.realpath(folder), name)


class View:
    """The functions of `os` are replaced only while there is something to hide or to make again."""

    def __init__(self, refresh: Callable[[], None], on_mkdir: Callable[[str], None]) -> None:
        """`refresh` learns what other processes have made again."""
        self._refresh, self._on_mkdir = refresh, on_mkdir
        self.has_hidden = False
        self._again: set[str] = set()
        self._hidden: set[str] = set()
        self._unlisted: set[str] = set()
        self._names: set[str] = set()  # spares most calls a search for the real path
        self._replaced: list[tuple[object, str, _StandIn]] = []

    def show(self, again: set[str], hidden: set[str], unlisted: set[str]) -> None:
        self._again, self._hidden, self._unlisted = again, hidden, unlisted
        self._names = {os.path.basename(each) for each in hidden | unlisted}
        if not (again or hidden or unlisted):
            while self._replaced:
                home, name, stand_in = self._replaced.pop()
                if getattr(home, name) is stand_in:
                    setattr(home, name, stand_in.__wrapped__)
        elif not self._replaced:
            wrappers: dict[str, Callable[..., object]] = {"stat": self._stat, "lstat": self._stat}
            wrappers |= {"mkdir": self._mkdir, "listdir": self._listdir, "scandir": self._scandir}
            for name, wrapper in wrappers.items():
                stand_in = _StandIn(getattr(os, name), wrapper)
                for home in (getattr(pathlib, "_NormalAccessor", None), os):  # before 3.11, pathlib has its own copies
                    if getattr(home, name, None) is stand_in.__wrapped__:
                        setattr(home, name, stand_in)
                        self._replaced.append((home, name, stand_in))

    def clear(self) -> None:
        self.show(set(), set(), set())

    def reveal(self, path: str) -> None:
        self._hidden.difference_update(lineage(path))

    def made(self, path: str) -> None:
        self._again.discard(path)
        self.reveal(path)
        if not (self._again or self._hidden or self._unlisted):
            self.clear()

    def may_make_again(self, path: str) -> bool:
        if path in self._again:
            self._refresh()
        return path in self._again

    def _is_hidden(self, path: str, listing: bool = False) -> bool:
        if path.rstrip("/").rpartition("/")[2] not in self._names:
            return False
        with unobserved():
            path = resolved(path)
            if path in self._hidden:
                self._refresh()
        self.has_hidden |= path in self._hidden
        return path in self._hidden or (listing and path in self._unlisted)

    def _stat(self, call: Callable[[], object], path: str) -> object:
        result = call()
        if self._is_hidden(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return result

    def _mkdir(self, call: Callable[[], object], path: str) -> None:
        try:
            call()
        except FileExistsError:
            with unobserved():
                path = resolved(path)
                if not (os.path.isdir(path) and self.may_make_again(path)):
                    raise
                self._on_mkdir(path)

    def _is_listed(self, folder: str, name: str | bytes) -> bool:
        return not self._is_hidden(os.path.join(folder, os.fsdecode(name)), listing=True)

    def _listdir(self, call: Callable[[], list[str]], path: str) -> object:
        return [name for name in call() if self._is_listed(path, name)]

    def _scandir(self, call: Callable[[], object], path: str) -> object:
        return _Entries(call(), lambda name: self._is_listed(path, name))
