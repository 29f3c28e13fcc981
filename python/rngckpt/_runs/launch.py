"""This process as an outer run. It is known by its inputs, and its id seeds the generators."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from .._base import sums
from .._base.errors import Error
from .._base.patches import wrap_class
from .._generators import start
from .._native import process
from .._native.run import Run, Runs, Stage, policy
from .._state.process import mask
from .inputs import Inputs, Outputs, arguments

_VARIABLE = "RNGCKPT_LAUNCH"  # for the children of multiprocessing
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


class Launch(NamedTuple):
    directory: str
    top: str  # the working directory at its start
    handle: str
    seeded: bool  # so what the script draws is the same at every start
    changed: str
    passed_over: str
    folder: str  # for this run's snapshots; not created. Each rank that a launcher starts is a launch of its own
    outputs: str
    known: bool  # it was on record
    requeued: bool  # this same Slurm job has run it in an earlier start
    finished: bool  # it had ended normally when it was last run
    edited: bool  # it is requeued, and its source or configuration has changed meanwhile


class _Claim:
    """In the process that has made it."""

    def __init__(self, seeded: bool) -> None:
        self.pid, self.seeded, self.inputs = os.getpid(), seeded, Inputs()
        self.run = Run(Runs(place=place()), self.inputs.first, self.inputs.probe)
        self.is_settled = False
        self.is_working = False  # a training run has begun, and has not finished

    def publish(self, edited: bool = False) -> None:
        run = self.run
        _State.launch = Launch(
            *(_directory(), self.inputs.top, run.handle, self.seeded, run.changed, run.passed_over),
            *(run.checkpoint, run.outputs, run.known, run.requeued, run.finished, edited),
        )
        os.environ[_VARIABLE] = json.dumps(_State.launch)

    def settle(self) -> None:
        run, read = self.run, self.inputs.read()
        if self.is_settled:
            run.update(run.stage, read)
            return
        run.settle([*self.inputs.first, *read], functools.partial(self.inputs.probe, is_set_up=True))
        self.is_settled = True
        self.publish(run.requeued and bool(run.changed) and any(each.made > run.since for each in read))
        if _State.outputs:
            _State.outputs.keep_in(run.outputs)


class _State:
    lock = threading.RLock()
    launch: Launch | None = None
    claim: _Claim | None = None
    outputs: Outputs | None = None


def _directory() -> str:
    return f"{os.path.abspath(os.environ['RNGCKPT_DIR'])} {os.environ.get('RNGCKPT_NAME', '')}"


def place() -> str:
    """Lightning's own subprocesses share their task's rank."""
    name = next((each for each in _RANKS if os.environ.get(each, "").isdecimal()), "")
    local = os.environ.get("LOCAL_RANK", "0")
    return os.environ.get(name, "0") + (f".{local}" if name != "RANK" and local.isdecimal() and int(local) else "")


def command() -> str:
    """Stands for this command in this directory, at every start."""
    return sums.digest(ascii([_directory(), *map(mask, arguments())]).encode())[:32]


def _on_write(path: str) -> None:
    if _State.outputs:
        _State.outputs.add(path)


def _before_child(start_child: Callable[..., None], *args: object) -> None:
    """The child may be the one that trains, and only its parent can settle which run they are."""
    with contextlib.suppress(Error), _State.lock:
        if (claim := _own()) and not claim.is_settled and "RNGCKPT_DIR" in os.environ:
            claim.settle()
    start_child(*args)


@functools.cache
def _watch() -> None:
    getattr(sys.modules.get("rngckpt_start"), "on_write", []).append(_on_write)
    wrap_class(multiprocessing.process.BaseProcess, "start", _before_child)


def _claim(seeded: bool) -> Run:
    os.environ["RNGCKPT_DIR"] = os.path.abspath(os.environ["RNGCKPT_DIR"])  # the script may change directory
    claim = _State.claim = _Claim(seeded)
    claim.publish()
    _State.outputs = Outputs(claim.inputs.top)
    _watch()
    return claim.run


def _inherit() -> None:
    if not _State.launch and _VARIABLE in os.environ:
        _State.launch = Launch(*json.loads(os.environ[_VARIABLE]))
        _State.outputs = Outputs(_State.launch.top)
        _State.outputs.keep_in(_State.launch.outputs)
        _watch()


def _is_child() -> bool:
    """A spawned one does not know its parent while it imports the script."""
    return process.is_child() or b"from multiprocessing." in Path("/proc/self/cmdline").read_bytes()


def begin(at_import: Mapping[str, object]) -> None:
    """The shim calls this as torch's import ends."""
    if _is_child():
        _inherit()
    elif not _State.launch and policy().asked:
        start.seed_unseeded(_claim(seeded=True).id, at_import)


def current() -> Launch:
    """A child of multiprocessing belongs to its parent's launch."""
    with _State.lock:
        if not _State.launch and _is_child():
            _inherit()
        if not _State.launch or _State.launch.directory != _directory():
            _claim(seeded=False)
        assert _State.launch is not None
        return _State.launch


def difference() -> str:
    """Call it as each training begins, when the set-up has read its files. Why this launch is not the run on record; ""
    if it is, or if there is no record. After the first call, `current()` may be another run than before."""
    with _State.lock:
        current()
        if claim := _own():
            claim.settle()
        return current().passed_over


def _own() -> _Claim | None:
    return _State.claim if _State.claim and _State.claim.pid == os.getpid() else None


def set_working(working: bool) -> None:
    with _State.lock:
        if claim := _own():
            claim.run.update(Stage.WORKING if working else Stage.IDLE)
            claim.is_working = working


@atexit.register
def _end() -> None:
    if (claim := _own()) and not (claim.is_working or hasattr(sys, "last_value")):
        claim.run.update(Stage.ENDED)
