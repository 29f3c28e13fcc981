"""Runs as Python starts, and waits for torch and the frameworks to be imported. Then it lets rngckpt in.

Every Python of a job loads this file, so it imports nothing until then, loads on any Python 3, and never raises.
"""

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_STATE_GETTERS = {"random": "getstate", "numpy.random": "get_state"}
_FOLLOWED = (
    "torch",
    "torch.distributed.checkpoint.state_dict_loader",
    "torch.distributed.checkpoint.state_dict_saver",
    "torchdata.stateful_dataloader.stateful_dataloader",
    "accelerate.data_loader",
    "accelerate.accelerator",
    "lightning.fabric.fabric",
    "lightning_fabric.fabric",
    "transformers.trainer",
)
_LOGGERS = (
    "torch.utils.tensorboard.writer",
    "lightning.fabric.loggers",
    "lightning.pytorch.loggers",
    "lightning_fabric.loggers",
    "pytorch_lightning.loggers",
    "wandb",
    "mlflow.tracking.client",
    "mlflow.store.tracking.file_store",
)

_EARLY_EVENTS = {"open", "os.mkdir", "os.rmdir", "os.rename", "tempfile.mkstemp", "tempfile.mkdtemp"}
_FILE_EVENTS = _EARLY_EVENTS | {"os.remove", "os.link", "os.symlink", "os.truncate", "os.system", "subprocess.Popen"}
_MOST_FILES = 20000
_NAMINGS = ("os.rename", "os.link", "os.symlink")  # the new name is their second argument

# The absolute paths that this process has tried to open, in order, without Python's compiled modules.
files_read: "dict[str, None]" = {}
files_written: "dict[str, None]" = {}
# Each is called with the absolute path of a file that is about to be written, or that another is renamed or linked to.
on_write: "list[Callable[[str], None]]" = []
# The variables that have been asked for by name, each with the name of the module that asked.
variables_read: "set[tuple[str, str]]" = set()
variables_set: "set[tuple[str, str]]" = set()

# For the journal of a run's files, which begins later. It takes the changes so far, and becomes the listener.
began = int(time.time() * 1e9)
changes: "list[tuple[str, str, bool]]" = []
listener: "Callable[[str, tuple[Any, ...]], None] | None" = None
_command = b""

_at_import: "dict[str, object]" = {}  # the states with which those modules began
_watching = _warned = False
_is_compiling: "Callable[[], bool]" = bool


def is_wanted() -> bool:
    return bool(os.environ.get("RNGCKPT_DIR")) and os.environ.get("RNGCKPT_DISABLE", "0") in ("", "0")


def load(name: str) -> "Any":
    """The user's own rngckpt comes first. The site's goes on sys.path, where spawned workers will find it too."""
    import importlib.util

    if "rngckpt" not in sys.modules:
        spec = importlib.util.find_spec("rngckpt")
        if spec is None or spec.origin is None:  # a directory that merely has the name has no origin
            sys.path.append(os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "python"))
    return importlib.import_module(name)


def _imported(name: str) -> None:
    global _is_compiling
    try:
        if name == "torch":
            _is_compiling = getattr(getattr(sys.modules[name], "compiler", None), "is_dynamo_compiling", bool)
        if name in _STATE_GETTERS:
            _at_import.setdefault(name, getattr(sys.modules[name], _STATE_GETTERS[name])())
        elif is_wanted() and name in _LOGGERS:
            load("rngckpt._logs").imported(name)
        elif is_wanted():
            load("rngckpt._auto").imported(name, _at_import)
            if name == "torch" and os.environ.get("RNGCKPT_SITE_DEFAULT") != "1":  # that job has no directory yet
                keep_source()
    except Exception as error:
        global _warned
        if not _warned and name in _FOLLOWED:
            _warned = True
            text = "a resume is not exact: random states will be neither saved nor restored"
            print("rng-ckpt: " + text + ": " + ascii(str(error))[1:-1], file=sys.stderr)


class _Finder:
    """Finds nothing itself, but learns when a module has been run."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _FOLLOWED and name not in _LOGGERS and name not in _STATE_GETTERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None or getattr(spec.loader, "name", None) != name:  # that loader serves other modules too
            return spec

        def exec_module(module: "Any") -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            _imported(name)

        spec.loader.exec_module = exec_module
        return spec


def _note(event: str, arguments: "tuple[Any, ...]") -> None:
    path = arguments[event in _NAMINGS]
    if event == "open":
        if isinstance(path, int) or "__pycache__" in os.fsdecode(path):
            return
        files = files_written if arguments[2] & (os.O_WRONLY | os.O_RDWR) else files_read
        if len(files) < _MOST_FILES:
            files[os.path.abspath(os.fsdecode(path))] = None
        if files is files_read:
            return
    for each in on_write if event == "open" or event in _NAMINGS else ():
        each(os.path.abspath(os.fsdecode(path)))
    if listener:
        listener(event, arguments)
    elif len(changes) < _MOST_FILES and event in _EARLY_EVENTS and (event != "os.rmdir" or arguments[1] < 0):
        path = os.path.abspath(os.fsdecode(path))
        event = "truncate" if event == "open" and arguments[2] & os.O_TRUNC else event
        changes.append((event, path, os.path.lexists(path)))


def _audit(event: str, arguments: "tuple[Any, ...]") -> None:
    """Python calls this for every audited event, even `id`. An exception would fail the caller."""
    if event in _FILE_EVENTS:
        try:  # noqa: SIM105
            _note(event, arguments)
        except Exception:
            pass


def _source_folder() -> str:
    job = os.environ.get("SLURM_JOB_ID", "")
    return os.path.join(os.environ["RNGCKPT_DIR"], ".source", job) if job.isdecimal() else ""


def keep_source() -> None:
    """For a later start of this job."""
    if is_wanted() and _source_folder():
        __import__("rngckpt_source").keep(_source_folder())


def _restore_source() -> None:
    try:
        if os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0") and os.path.isdir(_source_folder()):
            __import__("rngckpt_source").restore(_source_folder())
    except Exception:
        pass


def _watch_variables() -> None:
    """A copy of the whole environment asks for each name as it was listed, and tells nothing about the program."""
    environ: Any = type(os.environ)
    get, put, iterate = environ.__getitem__, environ.__setitem__, environ.__iter__
    listed: dict[object, object] = {}

    def caller() -> str:
        frame: Any = sys._getframe(1).f_back
        while frame and frame.f_globals.get("__name__") in ("os", "posixpath", "collections.abc"):
            frame = frame.f_back
        return str(frame and frame.f_globals.get("__name__"))

    def get_noted(self: object, name: object) -> object:
        if not _is_compiling() and type(name) is str and listed.get(name) is not name:
            variables_read.add((name, caller()))
        return get(self, name)

    def put_noted(self: object, name: object, value: object) -> None:
        put(self, name, value)
        if not _is_compiling() and type(name) is str:
            variables_set.add((name, caller()))

    def iterate_noted(self: object) -> "Iterator[object]":
        for name in iterate(self):
            if not _is_compiling():
                listed[name] = name
            yield name

    environ.__getitem__, environ.__setitem__, environ.__iter__ = get_noted, put_noted, iterate_noted


def _forked() -> None:
    global began
    began = time.time_ns()
    changes.clear()


def _this_command() -> bytes:
    """A child of multiprocessing counts as its parent."""
    for pid in ("self", os.getppid()):
        descriptor = os.open("/proc/" + str(pid) + "/cmdline", os.O_RDONLY)
        arguments = os.read(descriptor, 1 << 20)
        os.close(descriptor)
        if b"\0--multiprocessing-fork" not in arguments:
            break
    place = [os.environ.get(name) for name in ("RNGCKPT_NAME", "SLURM_PROCID")]
    return ascii([os.getcwd(), place]).encode() + arguments


def pointer() -> "str | None":
    """A link at this path leads to the journal of the files that this command wrote at an earlier start."""
    import hashlib

    name = hashlib.sha256(_command).hexdigest()[:32]
    return os.path.join(os.environ["RNGCKPT_DIR"], ".commands", name) if _command else None


def _protect_files() -> None:
    """A script may empty a folder or open its log before it imports torch, which tells which run it is."""
    global _command
    try:
        _command = _this_command()
        folder = os.path.isdir(os.path.join(os.environ["RNGCKPT_DIR"], ".commands")) and pointer()
        if folder and os.path.exists(os.path.join(folder, "marked")):
            load("rngckpt._script.files").begin(folder, resuming=True)
    except Exception:
        pass


def watch() -> None:
    global _watching
    if _watching or not is_wanted() or sys.version_info < (3, 9):
        return
    _watching = True
    if not os.path.isabs(os.environ["RNGCKPT_DIR"]):  # the script may change directory
        os.environ["RNGCKPT_DIR"] = os.path.abspath(os.environ["RNGCKPT_DIR"])
    for name in _STATE_GETTERS.keys() & sys.modules.keys():
        _imported(name)
    sys.meta_path.insert(0, _Finder())
    sys.addaudithook(_audit)
    _watch_variables()
    os.register_at_fork(after_in_child=_forked)
    _restore_source()
    _protect_files()


def as_torch_backend() -> None:
    """torch calls this as its import ends. It serves where another sitecustomize has hidden ours."""
    if not _watching:
        watch()
        _at_import.clear()  # the script may have seeded them by now
        for name in (each for each in _FOLLOWED + _LOGGERS if _watching and each in sys.modules):
            _imported(name)
