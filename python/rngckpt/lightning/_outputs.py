"""A finished fit's best checkpoints, which the code after it may read.

A later fit may overwrite or remove them, so each gets a second name in the job's directory. When the finished fit
comes up again, its file is put back, and the later fit's file waits beside it until the next fit begins.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
from pathlib import Path

import torch

from .._base import files, sums
from .._native import process
from .._runs import launch
from .._session.stores import MANIFEST_FILE
from ._compat import Loops

KEY = "rng_ckpt_outputs"

_REST = "meta.pt"  # all but the weights and the optimizers, in a directory that is not DeepSpeed's
_TAIL = 1 << 16  # a zip file ends with its members' checksums


def _stamp(path: str | Path) -> str | None:
    path = os.path.join(path, MANIFEST_FILE) if os.path.isdir(path) else path
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _TAIL, 0))
        return sums.digest(file.read())
    return None


def _kept(stamp: str) -> Path:
    return Path(launch.current().folder, "best", stamp)


def _aside(path: Path) -> Path:
    return path.with_name(f".rng-ckpt-aside-{path.name}")


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def note(loops: Loops) -> dict[str, dict[str, str]]:
    """On rank 0, as the fit ends."""
    paths = (getattr(each, "best_model_path", None) for each in loops.trainer.checkpoint_callbacks)
    best = {path: stamp for each in paths if each and (path := files.local_path(each)) and (stamp := _stamp(path))}
    for path, stamp in best.items():
        files.duplicate(path, str(_kept(stamp)))
    return {"best": best}


def give_back() -> None:
    """On rank 0, before a fit looks for its checkpoints."""
    for loan in _kept("").glob("*.lent"):
        with contextlib.suppress(OSError):
            path = Path(os.readlink(loan))
            if _aside(path).exists() and _stamp(path) in (None, loan.stem):
                _remove(path)
                _aside(path).rename(path)
            _remove(_aside(path))
            loan.unlink()


def _put_back(path: Path, stamp: str) -> bool:
    with contextlib.suppress(OSError):
        if path.exists():
            _kept(f"{stamp}.lent").symlink_to(path)
            path.rename(_aside(path))
            if not process.is_child():
                atexit.register(give_back)
        return files.duplicate(str(_kept(stamp)), str(path))
    return False


def bring(checkpoint: str) -> str | None:
    """On rank 0, for a fit that may have finished. Return a file that cannot be put back."""
    rest = os.path.join(checkpoint, _REST) if os.path.isdir(checkpoint) else checkpoint
    outputs = torch.load(rest, "cpu", weights_only=False, mmap=True).get(KEY, {}) if os.path.exists(rest) else {}
    for path, stamp in [*outputs.get("best", {}).items(), *outputs.get("final", {}).values()]:
        if _stamp(path) != stamp and not (_stamp(_kept(stamp)) == stamp and _put_back(Path(path), stamp)):
            return str(path)
    return None
