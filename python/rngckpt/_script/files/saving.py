"""Makes `torch.save` to a path atomic, so that a kill cannot tear the script's own checkpoint."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import BinaryIO

from ..._base import files
from ..._base.patches import wrap_class
from . import names_kept
from .journal import unobserved


def _is_replaceable(path: str) -> bool:
    """Whether a new file in its place would be the same to everyone."""
    if not os.access(os.path.dirname(path), os.W_OK):
        return False
    try:
        status = os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    is_own = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and os.access(path, os.W_OK)
    return is_own and status.st_nlink == 1 + names_kept(path)


@contextlib.contextmanager
def _under_name(name: str, temporary: str) -> Iterator[str | BinaryIO]:
    """torch names the archive's members after the file, unless the path is not ASCII."""
    if not name.isascii():
        with open(temporary, "wb") as file:
            yield file
        return
    with tempfile.TemporaryDirectory(prefix="rng-ckpt-") as folder:
        link = os.path.join(folder, os.path.basename(name))
        link.encode("ascii")
        os.symlink(temporary, link)
        yield link


def _is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) or (isinstance(error, RuntimeError) and "inline_container" in str(error))


def _save_beside(save: Callable[[str | BinaryIO], object], name: str, path: str) -> bool:
    """False if that fails for a reason that a save in place may not meet, such as a quota too small for two files."""
    temporary, is_saving = files.temporary_in(os.path.dirname(path)), False
    try:
        os.close(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        if os.path.exists(path):
            os.chown(temporary, -1, os.stat(path).st_gid)
            shutil.copystat(path, temporary)
        with _under_name(name, temporary) as target:
            is_saving = True
            save(target)
            is_saving = False
        os.replace(temporary, path)
    except Exception as error:
        if is_saving and not _is_disk_full(error):
            raise
        return False
    finally:
        files.discard(temporary)
    return True


def _save(original: Callable[..., object], /, obj: object, f: object, *args: object, **kwargs: object) -> object:
    name = os.fspath(f) if isinstance(f, (str, os.PathLike)) else None
    if isinstance(name, str) and not name.endswith("/") and not name.startswith(("/dev/fd/", "/dev/std", "/proc/")):
        with unobserved():
            path = os.path.realpath(name)
            is_replaceable = _is_replaceable(path)
        if is_replaceable and _save_beside(lambda target: original(obj, target, *args, **kwargs), name, path):
            return None
        sys.audit("open", name, "w", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)  # torch opens it in C++
    return original(obj, f, *args, **kwargs)


def install(torch: ModuleType) -> None:
    wrap_class(torch.serialization, "save", _save)
    vars(torch)["save"] = torch.serialization.save
