"""This process as an outer run. It is known by its arguments and variables, and its id seeds the generators."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import json
import os
import re
import sys
import threading
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._generators import start
from .._native import process
from .._native.run import Run, Stage, Trait, Weight, policy
from .traits import literal, mask, trait

_VARIABLE = "RNGCKPT_LAUNCH"  # for the children of multiprocessing
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_PLACEMENT = ("SLURM_STEP_ID", "SLURM_PROCID", "CUDA_VISIBLE_DEVICES")
_IGNORED = re.compile(  # they say where a run is and not which it is, or are secret
    r"(SLURM(?!_ARRAY_TASK_ID)|SBATCH_|SRUN_|SALLOC_|PMI|OMPI_|TORCHELASTIC_|RNGCKPT_|SSH_|XDG_).*"
    r"|(.*_)?(PORT|ADDR|HOST|HOSTNAME|IP|TMPDIR|VISIBLE_DEVICES|WORLD_SIZE)|.*(SECRET|PASSW|API_KEY|ACCESS_KEY).*"
    r"|((LOCAL|NODE|GROUP|ROLE)_)?RANK|_|(OLD)?PWD|SHLVL|PYTHONHASHSEED"
)


class Launch(NamedTuple):
    directory: str
    handle: str
    seeded: bool  # so what the script draws is the same at every start
    changed: str
    passed_over: str
    folder: str  # for this run's snapshots; not created. Each rank that a launcher starts is a launch of its own
    known: bool  # it was on record
    requeued: bool  # this same Slurm job has run it in an earlier start
    finished: bool  # it had ended normally when it was last run


class _State:
    lock = threading.RLock()
    launch: Launch | None = None
    run: Run | None = None  # in the process that has claimed it
    pid = 0
    traits: tuple[Trait, ...] = ()
    announced = False
    working = False  # a training run has begun, and has not finished


def _directory() -> str:
    return f"{os.path.abspath(os.environ['RNGCKPT_DIR'])} {os.environ.get('RNGCKPT_NAME', '')}"


def place() -> str:
    """Lightning's own subprocesses share their task's rank."""
    name = next((each for each in _RANKS if os.environ.get(each, "").isdecimal()), "")
    local = os.environ.get("LOCAL_RANK", "0")
    return os.environ.get(name, "0") + (f".{local}" if name != "RANK" and local.isdecimal() and int(local) else "")


def _arguments() -> list[str]:
    """sys.argv lacks the code of -c, and the module of -m while its package is imported."""
    if sys.argv[:1] in (["-m"], ["-c"]):
        return os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[1:-1]
    return sys.argv


def command() -> str:
    """Stands for this command in this directory, at every start."""
    return hashlib.sha256(ascii([_directory(), *map(mask, _arguments())]).encode()).hexdigest()[:32]


def _own_traits() -> Iterator[Trait]:
    for index, argument in enumerate(_arguments()):
        yield trait(f"argument {index}", argument, Weight.DECISIVE)
    yield trait("the working directory", os.path.relpath(".", os.environ["RNGCKPT_DIR"]), Weight.DETAIL)
    yield Trait("the step", repr([os.environ.get(name) for name in _PLACEMENT]), "", Weight.HINT)
    yield from (
        trait(f"${name}", value, Weight.HINT) for name, value in os.environ.items() if not _IGNORED.fullmatch(name)
    )


def _read(paths: Iterable[str]) -> Iterator[bytes]:
    for path in sorted(paths):
        with contextlib.suppress(OSError):
            yield Path(path).read_bytes() if os.path.isfile(path) else b""


def _weighed(traits: Iterable[Trait], sources: Collection[str]) -> tuple[Trait, ...]:
    """Sites set many variables that change from start to start. Only one that the user's code names is a setting."""
    named = {"$" + word.decode() for text in _read(sources) for word in re.findall(rb"[\"'](\w+)[\"']", text)}
    named.add("$SLURM_ARRAY_TASK_ID")
    return tuple(each._replace(weight=Weight.SETTING) if each.name in named else each for each in traits)


def _users_sources() -> set[str]:
    """The files of the loaded modules and of the running code, without Python's own and installed ones."""
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
    files |= {vars(each).get("__file__") or "" for each in list(sys.modules.values()) if type(each) is type(sys)}
    foreign = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))
    return {
        each for each in files if each.endswith(".py") and "-packages/" not in each and not each.startswith(foreign)
    }


def source_of(things: Iterable[Any]) -> Trait:
    """The script, and the files that define these objects."""
    modules = (sys.modules.get(name) for name in ("__main__", *(type(each).__module__ for each in things)))
    texts = _read({getattr(module, "__file__", None) or "" for module in modules})
    return literal("the source", sorted(hashlib.sha256(text).hexdigest() for text in texts), Weight.HINT)


def _claim(seeded: bool) -> Run:
    os.environ["RNGCKPT_DIR"] = os.path.abspath(os.environ["RNGCKPT_DIR"])  # the script may change directory
    traits = _weighed(_own_traits(), sys.argv[:1])
    run = Run(traits, place=place())
    _State.run, _State.pid, _State.traits, _State.announced = run, os.getpid(), traits, False
    _State.launch = Launch(
        _directory(),
        run.handle,
        seeded,
        run.changed,
        run.passed_over,
        run.checkpoint,
        run.known,
        run.requeued,
        run.finished,
    )
    os.environ[_VARIABLE] = json.dumps(_State.launch)
    return run


def _is_child() -> bool:
    """A spawned one does not know its parent while it imports the script."""
    return process.is_child() or b"from multiprocessing." in Path("/proc/self/cmdline").read_bytes()


def begin(at_import: Mapping[str, Any]) -> None:
    """The shim calls this as torch's import ends."""
    if not (_is_child() or _State.launch) and policy().asked:
        start.seed_unseeded(_claim(seeded=True).id, at_import)


def current() -> Launch:
    """For a process that is about to train. A child of multiprocessing belongs to its parent's launch."""
    with _State.lock:
        if not _State.launch and _is_child() and _VARIABLE in os.environ:
            _State.launch = Launch(*json.loads(os.environ[_VARIABLE]))
        if not _State.launch or _State.launch.directory != _directory():
            _claim(seeded=False)
        if (run := _own()) and not _State.announced:
            _State.announced = True
            run.update(run.stage, _weighed(_State.traits, _users_sources()))
        assert _State.launch is not None
        return _State.launch


def difference() -> str:
    """Call it at the first step. What sets this launch apart from the run on record; "" if nothing does, or if there is
    no record. After a difference, `current()` is a new run."""
    return current().passed_over


def _own() -> Run | None:
    return _State.run if _State.pid == os.getpid() else None


def set_working(working: bool) -> None:
    with _State.lock:
        if run := _own():
            run.update(Stage.WORKING if working else Stage.IDLE)
            _State.working = working


@atexit.register
def _end() -> None:
    if (run := _own()) and not (_State.working or hasattr(sys, "last_value")):
        run.update(Stage.ENDED)
