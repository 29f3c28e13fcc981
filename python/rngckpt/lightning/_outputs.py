"""The files that the code after a fit may read. A finished fit returns at once only if they are still its own."""

from __future__ import annotations

import contextlib
import csv
import hashlib
import os
from typing import Any

import torch

from .._base import files
from .._session.stores import MANIFEST_FILE
from ._compat import Loops

KEY = "rng_ckpt_outputs"

_REST = "meta.pt"  # all but the weights and the optimizers, in a directory that is not DeepSpeed's
_TAIL = 1 << 16  # a zip file ends with its members' checksums


def _stamp(path: str) -> str | None:
    path = os.path.join(path, MANIFEST_FILE) if os.path.isdir(path) else path
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _TAIL, 0))
        return hashlib.sha256(file.read()).hexdigest()
    return None


def _tables(loops: Loops) -> list[Any]:
    return [each.experiment for each in loops.trainer.loggers if isinstance(each, loops.package.loggers.CSVLogger)]


def note(loops: Loops) -> dict[str, Any]:
    """On rank 0, as the fit ends."""
    trainer, best, final = loops.trainer, {}, {}
    for each in trainer.checkpoint_callbacks:
        path = files.local_path(each.best_model_path) if getattr(each, "best_model_path", None) else None
        if path and (stamp := _stamp(path)):
            if not getattr(each, "monitor", True) and loops.step_last_saved(each) == trainer.global_step:
                final[each.state_key] = path, stamp
            else:
                best[path] = stamp
    logged = [table.metrics or os.path.exists(table.metrics_file_path) for table in _tables(loops)]
    return {
        "best": best,
        "final": final,  # best only by being the last, so the fit's own checkpoint can stand in
        "tables": [files.local_path(t.metrics_file_path) if has else None for t, has in zip(_tables(loops), logged)],
    }


def lost_finals(checkpoint: dict[str, Any]) -> list[str]:
    """On rank 0: the keys of the callbacks whose last file a later fit has rotated out or overwritten."""
    return [key for key, (path, stamp) in checkpoint.get(KEY, {}).get("final", {}).items() if _stamp(path) != stamp]


def bring(loops: Loops, checkpoint: str) -> str | None:
    """On rank 0: put a finished fit's tables where this start's loggers have theirs. Return a file that is lost."""
    rest = os.path.join(checkpoint, _REST) if os.path.isdir(checkpoint) else checkpoint
    outputs = torch.load(rest, "cpu", weights_only=False, mmap=True).get(KEY, {}) if os.path.exists(rest) else {}
    for path, stamp in outputs.get("best", {}).items():
        if _stamp(path) != stamp:
            return str(path)
    tables = [(old, table) for old, table in zip(outputs.get("tables", ()), _tables(loops)) if old]
    if lost := [old for old, _ in tables if not os.path.exists(old)]:
        return str(lost[0])
    for old, table in tables:
        if not os.path.exists(table.metrics_file_path):
            files.copy(old, table.metrics_file_path)
            with open(old, newline="") as file:
                table.metrics_keys = next(csv.reader(file), [])
    return None
