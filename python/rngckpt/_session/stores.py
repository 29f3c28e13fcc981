"""Where a manifest is kept. Only the session calls these methods, and `write` and `fetch` are collective."""

from __future__ import annotations

import operator
import os
from typing import Any, Union

from .._base import files, tensors
from .._base.errors import Code, Error
from .._native.context import Context, Entry
from .._native.run import Run

MANIFEST = "rng_ckpt"
RANK_DATA = "rng_ckpt_data"


def checked_step(step: Any) -> int:
    if not isinstance(step, bool) and hasattr(step, "__index__") and 0 <= operator.index(step) <= 2**53:
        return operator.index(step)
    raise Error(f"a step is an integer from 0 to 2**53, not {step!r:.80}")


class Beside:
    """Beside a checkpoint file, in a checkpoint's directory, or with None in the job's directory."""

    holds_data = False  # so each rank's goes into its entry
    room = 128 << 20  # for the data of all ranks together

    def __init__(self, path: Any) -> None:
        self._path, self._encoded = path, b""

    def check(self) -> None:
        if self._path is not None:
            if not isinstance(self._path, (str, bytes, os.PathLike)) or b"\0" in os.fsencode(self._path):
                raise Error(f"a checkpoint is a path or None, not {self._path!r:.80}")
            self._encoded = os.fsencode(self._path)

    def write(self, context: Context, step: int) -> None:
        context.save(self._encoded, step)

    def finish(self, context: Context, values: dict[str, bytes]) -> None:
        pass

    def mark_failed(self, context: Context, reason: str) -> None:
        pass

    def fetch(self, context: Context, step: int) -> Entry:
        return context.fetch(self._encoded, step)

    def value(self, digest: str) -> bytes:
        return b""


class Inside:
    """Under two keys of a dictionary that torch.save is about to write to `path`, or that was loaded from there."""

    holds_data = True
    room = 16 << 30  # rank 0 holds it in memory

    def __init__(self, checkpoint: dict[str, Any], path: Any, run: Run | None = None) -> None:
        self._checkpoint, self._path, self._run = checkpoint, path, run

    def check(self) -> None:
        pass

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

    def value(self, digest: str) -> bytes:
        values = self._checkpoint.get(RANK_DATA)
        value = values.get(digest) if isinstance(values, dict) else None
        return tensors.to_bytes(value) if tensors.is_dense(value) else b""


Store = Union[Beside, Inside]
