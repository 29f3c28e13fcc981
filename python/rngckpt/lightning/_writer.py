"""Writes a Lightning checkpoint to a local path so that a kill or a power cut leaves the old file or the new one.

Lightning 2.2 writes in place, later releases copy from $TMPDIR, and none calls fsync. Under `save_last="link"` all of
them remove the link's old target, then the link, and only then make the new link.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import stat
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

import torch


def local_path(path: Any) -> str | None:
    """The absolute path, or None for a URL."""
    text = os.fspath(path).removeprefix("file://")
    return None if "://" in text or "::" in text else os.path.abspath(os.path.expanduser(text))


def is_replaceable(path: str) -> bool:
    """Whether a rename can put a file there, which is not so for /dev/null or in a read-only directory."""
    return not os.path.exists(path) or (os.path.isfile(path) and os.access(os.path.dirname(path), os.W_OK))


def _claim(directory: str) -> tuple[str, int]:
    """A temporary file that no live writer holds. Reusing names keeps kills from littering the directory.

    The name must not look like a checkpoint's: Lightning looks for those by pattern.
    """
    for number in itertools.count():
        path = os.path.join(directory, f".rng-ckpt-{number}.tmp")
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        except OSError:
            if os.path.lexists(path):  # another user's
                continue
            raise
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                os.ftruncate(descriptor, 0)
                return path, descriptor
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError:  # a file system without locks
            os.close(descriptor)
            break
        os.close(descriptor)
    path = os.path.join(directory, f".rng-ckpt-{os.urandom(8).hex()}.tmp")
    return path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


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


def _discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def replace(path: str, fill: Callable[[BinaryIO], None]) -> None:
    directory = os.path.dirname(path)
    os.makedirs(directory, exist_ok=True)
    temporary, descriptor = _claim(directory)
    try:
        with open(descriptor, "wb", closefd=False) as file:
            fill(file)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, stat.S_IMODE(os.stat(path).st_mode))
        _sync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        _discard(temporary)
        raise
    finally:
        os.close(descriptor)
    _sync_directory(directory)


def point(link: Any, target: Any) -> bool:
    """Make `link` lead to `target` by a rename. False if that cannot be done there."""
    link, target = local_path(link), local_path(target)
    if link is None or target is None or link == target:
        return False
    directory = os.path.dirname(link)
    temporary = os.path.join(directory, f".rng-ckpt-{zlib.crc32(os.fsencode(link)):08x}.link")
    _discard(temporary)
    try:
        os.symlink(os.path.relpath(target, directory), temporary)
        os.replace(temporary, link)
    except OSError:
        _discard(temporary)
        return False
    _sync_directory(directory)
    return True


class Writer:
    """Stands in for `save_checkpoint` of Lightning's own TorchCheckpointIO. It outlives a fit, so it can be pickled."""

    def __init__(self, plugin: Any) -> None:
        self._plugin = plugin

    def __call__(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        local = local_path(path)
        if local is None or storage_options is not None or not is_replaceable(local):
            type(self._plugin).save_checkpoint(self._plugin, checkpoint, path, storage_options=storage_options)
        else:
            replace(local, lambda file: torch.save(checkpoint, file))


def install(trainer: Any, package: Any) -> None:
    """A plugin of the user's own is left to write as it likes."""
    plugin = trainer.strategy.checkpoint_io
    while inner := getattr(plugin, "checkpoint_io", None):  # AsyncCheckpointIO wraps the one that writes
        plugin = inner
    if type(plugin).save_checkpoint is package.plugins.TorchCheckpointIO.save_checkpoint:
        vars(plugin).setdefault("save_checkpoint", Writer(plugin))
