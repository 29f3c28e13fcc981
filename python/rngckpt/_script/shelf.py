"""A run's snapshots on disk. docs/format.md has the layout.

Each is a directory with the manifest, a file for each rank, and large blocks under their digests. A rank's file is
written last, so a snapshot is complete when all ranks have theirs.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import stat
import struct
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from .._base import files, sums
from .._base.errors import Code, Error
from .._session.stores import MANIFEST_FILE
from .._state import blocks
from .._state.blocks import Block

VERSION = 1

_HEAD = struct.Struct("<16sI64s")  # the mark, the version, and the digest of the rest
_MARK = b"rng-ckpt snapshot"[:16]
_WITNESSED = "witnessed"


def names(folder: str) -> list[str]:
    """The snapshots, newest first."""
    return sorted((each.name for each in Path(folder).glob("step-*")), reverse=True)


def name_for(step: int) -> str:
    return f"step-{step:012}-{os.urandom(4).hex()}"


def step_of(name: str) -> int:
    return int(name.split("-")[1])


def prune(folder: str, keep: Iterable[str]) -> None:
    for name in set(names(folder)) - set(keep):
        shutil.rmtree(os.path.join(folder, name), ignore_errors=True)


def note_witness(directory: str) -> None:
    """A step after the snapshot has been fingerprinted, so a resume from it can be verified."""
    with contextlib.suppress(OSError):
        Path(directory, _WITNESSED).touch()


def has_witness(directory: str) -> bool:
    return os.path.exists(os.path.join(directory, _WITNESSED))


def _rank_file(directory: str, rank: int) -> str:
    return os.path.join(directory, f"rank-{rank}.snapshot")


def _write_private(path: str, pieces: Callable[[BinaryIO], object]) -> None:
    """A program's variables may hold secrets."""

    def fill(file: BinaryIO) -> None:
        os.fchmod(file.fileno(), stat.S_IRUSR | stat.S_IWUSR)
        pieces(file)

    files.replace(path, fill)


def write_blocks(directory: str, earlier: str | None, own: Iterable[Block], shared: Container[str]) -> dict[str, bytes]:
    """Return the small ones, which go into the rank's file. Another rank writes those that are `shared`."""
    small, first = dict[str, bytes](), dict[str, Block]()

    def write(block: Block) -> None:
        block.read_digest()
        if block.digest in shared or first.setdefault(block.digest, block) is not block:
            return
        if block.size < blocks.LARGE:
            small[block.digest] = block.copy()
            return
        path = os.path.join(directory, block.digest)
        with contextlib.suppress(OSError):
            if earlier:  # what has not changed since then gets a second name
                return os.link(os.path.join(earlier, block.digest), path)
        _write_private(path, lambda file: file.writelines(block.pieces()))

    blocks.side_by_side(write, own)
    return small


def write_rank(directory: str, rank: int, record: Mapping[str, object], small: Mapping[str, bytes]) -> None:
    data = blocks.dumps({**record, "blocks": small, "python": importlib.util.MAGIC_NUMBER})
    head = _HEAD.pack(_MARK, VERSION, sums.digest(data).encode())
    _write_private(_rank_file(directory, rank), lambda file: file.writelines([head, data]))


def is_complete(directory: str, world_size: int) -> bool:
    """False after a kill while it was written."""
    paths = [os.path.join(directory, MANIFEST_FILE), *(_rank_file(directory, rank) for rank in range(world_size))]
    return all(map(os.path.exists, paths))


def _read_rank(directory: str, rank: int) -> dict[str, Any]:
    """Loading it can run code."""
    path = _rank_file(directory, rank)
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise Error(f"{path} is another user's, or others can write to it")
        head, data = file.read(_HEAD.size), file.read()
    mark, version, digest = _HEAD.unpack(head.ljust(_HEAD.size))
    if mark == _MARK and version > VERSION:
        raise Error(f"{path} is of version {version}; upgrade rng-ckpt", Code.VERSION)
    if mark != _MARK or digest != sums.digest(data).encode():
        raise Error(f"{path} is damaged (checksum differs)", Code.DAMAGED)
    record: dict[str, Any] = blocks.loads(data)
    if record["python"] != importlib.util.MAGIC_NUMBER:
        raise Error(f"{path} was saved by another version of Python", Code.VERSION)
    return record


class Stored:
    """One rank's share of a snapshot. Making it verifies all of it, and raises Error or OSError."""

    def __init__(self, directory: str, rank: int, world_size: int) -> None:
        self.directory, self.record = directory, _read_rank(directory, rank)
        if self.record["world size"] != world_size:
            raise Error(f"it was saved by {self.record['world size']} ranks, but this job has {world_size}")
        self._small: dict[str, bytes] = (_read_rank(directory, 0)["blocks"] if rank else {}) | self.record["blocks"]
        self._stored = set(self.record["graph"]["digests"].values()) - set(self.record["given"])
        for digest in self._stored - self._small.keys():
            with open(os.path.join(directory, digest), "rb") as file:
                if sums.digest_of_pieces(iter(lambda: file.read(1 << 24), b"")) != digest:
                    raise Error(f"{file.name} is damaged (checksum differs)", Code.DAMAGED)

    def has(self, digest: str) -> bool:
        return digest in self._stored

    def read(self, digest: str) -> bytes:
        return self._small[digest] if digest in self._small else Path(self.directory, digest).read_bytes()
