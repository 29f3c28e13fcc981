"""The folder in DIR that has this run's snapshots, and the end of the run.

All ranks use the folder of rank 0. A rank that a launcher has started finds it through a link in its own.
"""

from __future__ import annotations

import atexit
import contextlib
import dis
import json
import multiprocessing
import os
import shutil
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from .._base import files as plain_files
from .._base.patches import Function, wrap_class
from .._native import process
from .._native.run import policy
from .._runs import launch
from .._state import frames
from . import files, shelf

_SHARED, _FINISHED, _SNAPSHOTS, _ASIDE = "first-rank", "finished.json", "snapshots", "passed-over"


class _State:
    main_frame: types.FrameType | None = None
    pid = 0
    status: object = None  # what the script has given to sys.exit, in a tuple
    has_trained = False
    was_signalled = False


def _run_folder() -> str:
    own = launch.current().folder
    shared = os.path.join(own, _SHARED)
    return os.path.realpath(shared) if os.path.isdir(shared) else own


def _has_snapshots(folder: str) -> bool:
    return any(shelf.names(str(each)) for each in Path(folder).glob(f"{_SNAPSHOTS}*"))


def _finished() -> Path:
    return Path(launch.current().folder, _FINISHED)


def had_finished() -> bool:
    """In an earlier start of this job, and all that it wrote is still there."""
    return (
        launch.current().requeued
        and not process.is_child()
        and _finished().exists()
        and files.are_intact(_run_folder())
    )


def note_main_frame() -> None:
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    _State.main_frame = frame if frames.problem() else frames.running(sys._getframe())[0]


def note_signal() -> None:
    """A script that ends after its handler has run may only have been interrupted."""
    _State.was_signalled = True


def _exit(original: Function, *status: object) -> None:
    _State.status = status[:1] or (0,)
    original(*status)


def begin() -> None:
    """As torch's import ends."""
    if policy().resumes:
        files.begin(_run_folder(), _has_snapshots(_run_folder()) or had_finished())
        _State.pid, frame = os.getpid(), sys._getframe()
        while frame.f_back:
            frame = frame.f_back
        _State.main_frame = frame
        wrap_class(sys, "exit", _exit)
        atexit.register(_end)
        process.on_claim.append(files.stop)


def problem(world_size: int) -> str | None:
    """A pool gives its workers other tasks at each start."""
    is_spawned = any(
        each.f_globals.get("__name__") == "torch.multiprocessing.spawn" for each in frames.running(sys._getframe())
    )
    return (
        "it trains in a child process that is no rank"
        if process.is_child() and world_size == 1 and not is_spawned
        else None
    )


def settle() -> str:
    """As training begins, once it is known which run this is. Return the folder of the snapshots.

    A parent may start ranks several times, and multiprocessing numbers its children.
    """
    folder, _State.has_trained = _run_folder(), True
    files.begin(folder, _has_snapshots(folder) or had_finished())
    if not process.is_child():
        return os.path.join(folder, _SNAPSHOTS)
    number, rank = multiprocessing.current_process().name.rpartition("-")[2], sys.modules["torch"].distributed
    offset = rank.get_rank() if rank.is_available() and rank.is_initialized() else 0
    return os.path.join(folder, f"{_SNAPSHOTS}-{int(number) - offset if number.isdecimal() else 0}")


def put_aside(snapshots: str) -> str | None:
    aside = os.path.join(os.path.dirname(snapshots), _ASIDE)
    shutil.rmtree(aside, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.rename(snapshots, aside)
        return aside
    return None


def share(snapshots: str) -> str:
    """Rank 0 has its snapshots there."""
    folder, own = os.path.dirname(snapshots), launch.current().folder
    if os.path.realpath(folder) != os.path.realpath(_run_folder()):
        with contextlib.suppress(OSError):
            os.makedirs(own, exist_ok=True)
            plain_files.point(os.path.join(own, _SHARED), folder)
        files.begin(folder, False)
    return snapshots


def leave_as_finished(meet: Callable[[], object]) -> NoReturn:
    """The files become what the finished run had left. The script's `finally` might overwrite them."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    meet()
    files.resume(json.loads(_finished().read_text()))
    meet()
    process.close()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)


def _has_returned() -> bool:
    frame = _State.main_frame
    return bool(frame and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"))


def _end() -> None:
    """A run that has finished needs no snapshot."""
    if os.getpid() != _State.pid or process.is_child() or "RNGCKPT_DIR" not in os.environ:
        return
    if not (_State.has_trained or _has_snapshots(_run_folder())):
        return
    is_whole = not hasattr(sys, "last_value") and (_has_returned() or _State.status in ((0,), (None,)))
    if _State.was_signalled or not is_whole:
        launch.set_working(True)
        return
    with contextlib.suppress(OSError):
        if _State.has_trained and "SLURM_JOB_ID" in os.environ:
            text = json.dumps(files.mark()).encode()
            plain_files.replace(str(_finished()), lambda file: file.write(text))
        else:
            files.release(_run_folder())
        folder = Path(launch.current().folder)
        for each in (*folder.glob(f"{_SNAPSHOTS}*"), folder / _ASIDE):
            shutil.rmtree(each, ignore_errors=True)
