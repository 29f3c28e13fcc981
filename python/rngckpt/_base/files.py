"""Writes a local file or link so that a kill or a power cut leaves the old one or the new one."""

from __future__ import annotations

import contextlib
import errno
import filecmp
import fnmatch
import functools
import glob
import os
import shutil
import stat
import time
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

_ABANDONED_SECONDS = 86400
_TEMPORARIES = ".rng-ckpt-*-*-*.tmp"


def local_path(path: Any) -> str | None:
    """The absolute path, or None for a URL."""
    text = os.fspath(path).removeprefix("file://")
    return None if "://" in text or "::" in text else os.path.abspath(os.path.expanduser(text))


def is_replaceable(path: str) -> bool:
    """Whether a rename can put a file there, which is not so for /dev/null or in a read-only directory."""
    path = os.path.realpath(path)
    return not os.path.exists(path) or (os.path.isfile(path) and os.access(os.path.dirname(path), os.W_OK))


@functools.cache
def _machine() -> str:
    """A name for the space in which our process ids are valid."""
    space = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(space.encode()):08x}"


@functools.cache
def _sweep(directory: str, _pid: int) -> None:
    """Remove what killed writers left. Another machine's may be at work, so its files go only after a day."""
    for path in glob.glob(os.path.join(glob.escape(directory), _TEMPORARIES)):
        machine, pid = path.split("-")[-3:-1]
        with contextlib.suppress(OSError):
            dead = machine == _machine() and not os.path.exists(f"/proc/{pid}")
            if dead or time.time() - os.lstat(path).st_mtime > _ABANDONED_SECONDS:
                os.unlink(path)


def temporary_in(directory: str) -> str:
    """A name that no other writer has, with no lock: on many cluster file systems a lock is local to its node.

    It must not look like a checkpoint's, since Lightning looks for those by pattern.
    """
    _sweep(directory, os.getpid())
    return os.path.join(directory, f".rng-ckpt-{_machine()}-{os.getpid()}-{os.urandom(6).hex()}.tmp")


def is_temporary(path: str) -> bool:
    return fnmatch.fnmatchcase(os.path.basename(path), _TEMPORARIES)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def _sync_directory(directory: str) -> None:
    with contextlib.suppress(PermissionError):  # a directory that may be written but not read
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def replace(path: str, fill: Callable[[BinaryIO], object]) -> None:
    """A link is written through."""
    path = os.path.realpath(path)
    directory = os.path.dirname(path)
    os.makedirs(directory, exist_ok=True)
    temporary = temporary_in(directory)
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        with open(descriptor, "wb", closefd=False) as file:
            fill(file)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, stat.S_IMODE(os.stat(path).st_mode))
        _sync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        discard(temporary)
        raise
    finally:
        os.close(descriptor)
    _sync_directory(directory)


def copy(source: str, target: str) -> None:
    if os.path.isdir(source):
        shutil.copytree(source, target, copy_function=copy, dirs_exist_ok=True)
        return
    with open(source, "rb") as file:
        replace(target, lambda into: shutil.copyfileobj(file, into))


def duplicate(source: str, target: str) -> bool:
    """Give a file a second name, or else copy it. False if that fails, or if another file has the name."""
    try:
        if os.path.lexists(target):
            return filecmp.cmp(source, target)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            os.link(source, target)
        except OSError:
            copy(source, target)
    except OSError:
        return False
    return True


def is_intact(path: str) -> bool:
    """Whether a file from torch.save matches its checksums, which torch.load does not check, or each in a directory."""
    if os.path.isdir(path):
        archives = (each for each in Path(path).iterdir() if each.suffix in (".pt", ".pth", ".bin"))
        return all(is_intact(str(each)) for each in archives)
    try:
        with zipfile.ZipFile(path) as archive:
            for member in (each for each in archive.infolist() if each.CRC):  # torch can be told to write none
                with archive.open(member) as file:
                    while file.read(1 << 22):
                        pass
    except Exception:  # zipfile has no one exception for damage
        return False
    return True


def point(link: object, target: object) -> bool:
    """Make `link` lead to `target` by a rename. False if that cannot be done there."""
    link, target = local_path(link), local_path(target)
    if link is None or target is None or link == target:
        return False
    directory = os.path.dirname(link)
    temporary = temporary_in(directory)
    try:
        os.symlink(os.path.relpath(target, directory), temporary)
        os.replace(temporary, link)
    except OSError:
        discard(temporary)
        return False
    _sync_directory(directory)
    return True
