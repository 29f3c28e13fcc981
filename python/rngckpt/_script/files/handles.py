"""Open files: where they stand, and how they go on from there in another process."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import io
import os
import stat
import weakref
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from .journal import unobserved

_LAYERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_TAIL = 4096

_writers: weakref.WeakSet[io.IOBase] = weakref.WeakSet()


class Place(NamedTuple):
    """Of a descriptor that is open for writing."""

    path: str
    offset: int
    size: int  # -1 if it appends
    tail: int


class Description(NamedTuple):
    name: str
    path: str
    mode: str
    buffering: int
    encoding: str | None
    errors: str | None
    newline: str | None
    position: int | None  # None if it is closed
    size: int  # of a file that is being written, and not by appending


def _raw(file: object) -> io.FileIO | None:
    with contextlib.suppress(ValueError):  # it was detached
        file = file.buffer if isinstance(file, io.TextIOWrapper) else file
        file = file.raw if isinstance(file, (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)) else file
    return file if isinstance(file, io.FileIO) else None


def _path(descriptor: int) -> str:
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    return path if os.path.lexists(path) else path.removesuffix(" (deleted)")


def _flags(descriptor: int) -> int:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)


def written() -> dict[int, str]:
    """The regular files that this process has open for writing."""
    found = {}
    for descriptor in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and _flags(descriptor) & os.O_ACCMODE:
                found[descriptor] = _path(descriptor)
    return found


def _layers(descriptor: int) -> Iterator[io.IOBase]:
    """Text comes before its buffer."""
    for file in sorted(_writers, key=lambda each: not isinstance(each, io.TextIOBase)):
        if (raw := _raw(file)) and not raw.closed and raw.fileno() == descriptor and raw.writable():
            yield file


def flush(descriptors: list[int]) -> None:
    """Nothing leads from a descriptor to its Python objects, so those of a new one are searched for."""
    if not all(any(_layers(each)) for each in descriptors):
        _writers.update(each for each in gc.get_objects() if issubclass(type(each), _LAYERS) and _raw(each))
    for descriptor in descriptors:
        for file in _layers(descriptor):
            with contextlib.suppress(OSError, ValueError):
                _position(file)
                file.flush()


def _tail(path: str, size: int) -> int:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, size - _TAIL))
        return zlib.crc32(file.read(min(size, _TAIL)))
    return -1


def place(descriptor: int, path: str) -> Place:
    if _appends(descriptor):
        return Place(path, 0, -1, 0)
    size = os.fstat(descriptor).st_size
    return Place(path, os.lseek(descriptor, 0, os.SEEK_CUR), size, _tail(path, size))


def cut(saved: Place) -> None:
    """Only if the file still begins as it did."""
    if _tail(saved.path, saved.size) == saved.tail != -1 and os.path.getsize(saved.path) > saved.size:
        os.truncate(saved.path, saved.size)


def _appends(descriptor: int) -> bool:
    return bool(_flags(descriptor) & os.O_APPEND)


def _point(descriptor: int, path: str) -> None:
    new = _open(path, _flags(descriptor))
    if not os.path.sameopenfile(new, descriptor):
        os.dup2(new, descriptor, os.get_inheritable(descriptor))
    os.close(new)


def _open(path: str, flags: int) -> int:
    if flags & os.O_ACCMODE:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        flags |= os.O_CREAT
    return os.open(path, flags & ~(os.O_TRUNC | os.O_EXCL), 0o666)


def go_on(descriptor: int, saved: Place) -> None:
    """A file that has another size than it had is continued at its end, so that nothing is overwritten."""
    _point(descriptor, saved.path)
    size = os.fstat(descriptor).st_size
    offset = saved.offset if size == saved.size else size
    for file in _layers(descriptor):
        _seek(file, offset)
    os.lseek(descriptor, offset, os.SEEK_SET)


def _seek(file: io.IOBase, position: int) -> None:
    file.seek(0, os.SEEK_END)  # drops what it has buffered
    file.seek(position)


def _position(file: io.IOBase) -> int:
    """A text file under a `for` loop does not tell, until it has been flushed and has read another chunk."""
    try:
        return file.tell()
    except OSError:
        if not isinstance(file, io.TextIOWrapper):
            raise
    file.flush()
    lines, chunk = [], file.buffer.tell()
    while file.buffer.tell() == chunk and (line := file.readline()):
        lines.append(line)
    text, end = "".join(lines), file.tell()
    size = len(text.encode(file.encoding, file.errors or "strict")) - len("".encode(file.encoding))
    for returns in (0, len(lines), *range(1, len(lines))):  # those that reading has dropped
        with contextlib.suppress(ValueError, OverflowError, OSError):
            file.seek(start := end - size - returns)
            if file.read(len(text)) == text and file.tell() == end:
                return file.seek(start)
    file.seek(0)
    starts = [0]
    while starts[-1] != end and file.readline():
        starts = [*starts[-len(lines) - 1 :], file.tell()]
    return file.seek(starts[-len(lines) - 1])


def _newline(file: io.TextIOWrapper) -> str | None:
    """No attribute has the argument of `open`, but the file refers to it."""
    if file.closed:
        return None
    if file.readable():
        file.seek(file.tell())  # drops the decoded text, to which it refers too
    held = gc.get_referents(file)
    after = held[next((index for index, each in enumerate(held) if each is file.encoding), 0) + 1 :]
    first = next((each for each in after if type(each) is str), None)
    return first if first in ("", "\n", "\r", "\r\n") else None


def describe(file: io.IOBase) -> tuple[object, ...] | None:
    """Plain values for `reopen`. None for a pipe, a device, a standard stream, or a file that has no name."""
    raw = _raw(file)
    if raw is None or (raw.closed and isinstance(raw.name, int)):
        return None
    mode, name = str(getattr(file, "mode", raw.mode)), "" if isinstance(raw.name, int) else os.fsdecode(raw.name)
    path, position, size = "", None, 0
    if not raw.closed:
        status = os.fstat(raw.fileno())
        if raw.fileno() <= 2 or not stat.S_ISREG(status.st_mode) or not status.st_nlink:
            return None
        with unobserved():
            path, position = _path(raw.fileno()), 0
        if raw.readable() or not _appends(raw.fileno()):
            position = _position(file)
        if raw.writable() and not _appends(raw.fileno()):
            file.flush()
            size = os.fstat(raw.fileno()).st_size
    if isinstance(file, io.TextIOWrapper):
        text = file.encoding, file.errors, _newline(file)
        return name, path, mode.replace("b", ""), 1 if file.line_buffering else -1, *text, position, size
    return name, path, mode, 0 if file is raw else -1, None, None, None, position, size


def reopen(old: io.IOBase | None, description: tuple[object, ...]) -> io.IOBase:
    """`old` itself if it can serve, since others may hold it. No file is cut."""
    saved = Description._make(description)
    present = describe(old) if old is not None else None
    now = Description._make(present) if present else None
    with unobserved():
        if old is None or now is None or now[2:7] != saved[2:7] or (now.position is None) != (saved.position is None):
            file = _opened(saved)
        elif saved.position is None:
            return old if now.name == saved.name else _opened(saved)
        elif old.writable() or (now.name != saved.name and os.path.exists(saved.path)):
            _point((file := old).fileno(), saved.path)
            setattr(_raw(file), "name", saved.name or saved.path)  # noqa: B010
        else:
            file = old
    if saved.position is not None:
        size = os.fstat(file.fileno()).st_size
        _seek(file, saved.position if file.readable() or (size == saved.size and "a" not in saved.mode) else size)
    return file


def _opened(saved: Description) -> io.IOBase:
    def opener(_name: str, flags: int) -> int:
        return os.open(os.devnull, os.O_RDWR) if saved.position is None else _open(saved.path, flags)

    file = open(saved.name or saved.path, *saved[2:7], opener=opener)  # noqa: SIM115
    if saved.position is None:
        file.close()
    assert isinstance(file, io.IOBase)
    return file
