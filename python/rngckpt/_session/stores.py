"""Where a manifest is kept. Only the session calls these methods, and `write` and `fetch` are collective."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, SupportsIndex

from .._base import files, tensors, tree
from .._base.errors import Code, Error, failing_to
from .._native.context import Context, Entry
from .._native.run import Run

MANIFEST = "rng_ckpt"
RANK_DATA = "rng_ckpt_data"
MANIFEST_FILE = "rng.json"

_DATA_FILE = "rng-rank-%d.data"


def checked_step(step: object) -> int:
    if not isinstance(step, bool) and isinstance(step, SupportsIndex) and 0 <= operator.index(step) <= 2**53:
        return operator.index(step)
    raise Error(f"a step is an integer from 0 to 2**53, not {step!r:.80}")


class Store:
    """A rank's data goes into its entry, unless the store `holds_data` for all ranks, or has a `directory`."""

    holds_data = False
    directory: str | None = None  # of a checkpoint, where each rank writes a file of its own
    room = 128 << 20  # for the data of all ranks together, except in a directory

    def check(self) -> None:
        pass

    def write(self, context: Context, step: int) -> None:
        raise NotImplementedError

    def finish(self, context: Context, values: dict[str, bytes]) -> None:
        """On rank 0, which has every rank's data if the store holds it."""

    def mark_failed(self, context: Context, reason: str) -> None:
        pass

    def fetch(self, context: Context, step: int) -> Entry:
        raise NotImplementedError

    def keep(self, rank: int, values: dict[str, bytes]) -> None:
        """Write a rank's file in the directory."""
        with failing_to(f"write into {self.directory}"):
            files.replace(
                os.path.join(str(self.directory), _DATA_FILE % rank), lambda file: file.write(tree.encode(values))
            )

    def values(self, rank: int) -> Callable[[str], bytes]:
        """Reads a rank's data by its digest. What is missing is empty."""
        with contextlib.suppress(OSError, TypeError):
            found = tree.decode(Path(self.directory, _DATA_FILE % rank).read_bytes())  # type: ignore[arg-type]
            return lambda digest: found.get(digest, b"")
        return lambda _digest: b""


class InText(Store):
    """After a save, `text` is the manifest on rank 0."""

    text = ""

    def write(self, context: Context, step: int) -> None:
        self.text = context.save_memory(step, None)


class Beside(Store):
    """Beside a checkpoint file, in a checkpoint's directory, or with None in the job's directory."""

    def __init__(self, path: object) -> None:
        self._path, self._encoded = path, b""

    def check(self) -> None:
        if self._path is not None:
            if not isinstance(self._path, (str, bytes, os.PathLike)) or b"\0" in os.fsencode(self._path):
                raise Error(f"a checkpoint is a path or None, not {self._path!r:.80}")
            self._encoded = os.fsencode(self._path)
            self.directory = os.fsdecode(self._path) if os.path.isdir(self._path) else None

    def write(self, context: Context, step: int) -> None:
        context.save(self._encoded, step)

    def fetch(self, context: Context, step: int) -> Entry:
        return context.fetch(self._encoded, step)


class InDirectory(Beside):
    """In the directory of a run's checkpoint, which is on that run's record from then on.

    If the checkpoint `is_unfinished`, the manifest is written only by `Session.complete`.
    """

    def __init__(self, path: str, run: Run | None, is_unfinished: bool = False) -> None:
        super().__init__(path)
        self._run, self.text, self._is_unfinished = run, "", is_unfinished

    def write(self, context: Context, step: int) -> None:
        self.text = context.save_memory(step, self._run)

    def finish(self, context: Context, values: dict[str, bytes]) -> None:
        if not self._is_unfinished:
            self.complete(context)

    def complete(self, context: Context) -> None:
        with failing_to(f"write into {self._path}"):
            write_manifest(os.fsdecode(self._encoded), self.text)
        context.record(self._encoded, self._run)


def write_manifest(directory: str, text: str) -> None:
    files.replace(os.path.join(directory, MANIFEST_FILE), lambda file: file.write(text.encode()))


class Inside(Store):
    """Under two keys of a dictionary that is about to be written to `path`, or that was loaded from there."""

    holds_data = True
    room = 16 << 30  # rank 0 holds it in memory

    def __init__(self, checkpoint: dict[str, Any], path: object, run: Run | None = None) -> None:
        self._checkpoint, self._path, self._run = checkpoint, path, run

    def write(self, context: Context, step: int) -> None:
        self._checkpoint[MANIFEST] = context.save_memory(step, self._run)

    def finish(self, context: Context, values: dict[str, bytes]) -> None:
        """On rank 0: add every rank's data, and put the checkpoint on the job's record."""
        if values:
            self._checkpoint[RANK_DATA] = {digest: tensors.from_bytes(value) for digest, value in values.items()}
        if isinstance(self._path, (str, os.PathLike)) and (local := files.local_path(self._path)):
            context.record(os.fsencode(local), self._run)

    def mark_failed(self, context: Context, reason: str) -> None:
        self._checkpoint[MANIFEST] = context.placeholder(reason)

    def fetch(self, context: Context, step: int) -> Entry:
        manifest = self._checkpoint.get(MANIFEST)
        if manifest is None:
            raise Error(f"{self._path} was saved without rng-ckpt", Code.NONE)
        try:
            return context.fetch_memory(manifest if isinstance(manifest, str) else "", step)
        except Error as error:
            raise Error(f"{self._path}: {error}", error.code, error.rank) from None

    def values(self, rank: int) -> Callable[[str], bytes]:
        found = self._checkpoint.get(RANK_DATA)
        if not isinstance(found, dict):
            return super().values(rank)
        return lambda digest: tensors.to_bytes(found[digest]) if tensors.is_dense(found.get(digest)) else b""


class InShards(Inside):
    """The dictionary is written as a directory, into which each rank puts its own data.

    The directory gets a copy of the manifest last, and is complete while it has one.
    """

    holds_data = False
    directory: str

    def __init__(self, checkpoint: dict[str, Any], directory: str, run: Run | None = None) -> None:
        super().__init__(checkpoint, directory, run)
        self.directory = directory
        self._is_new = False

    def finish(self, context: Context, values: dict[str, bytes]) -> None:
        self._is_new = True

    def take_over(self, entries: dict[str, Any], source: str, rank: int) -> None:
        """The states of the checkpoint `source`."""
        self._checkpoint.update(entries)
        with contextlib.suppress(FileNotFoundError):
            files.copy(os.path.join(source, _DATA_FILE % rank), os.path.join(self.directory, _DATA_FILE % rank))

    def complete(self, context: Context) -> None:
        """On rank 0, once the framework has written its files."""
        with failing_to(f"write into {self.directory}"):
            write_manifest(self.directory, self._checkpoint[MANIFEST])
        if self._is_new:
            context.record(os.fsencode(self.directory), self._run)
