"""A requeued job runs the source that it started with, even if the user has edited it since.

A Python that imports torch copies the user's source files to DIR/.source/JOB. In a later start of that job, every
Python runs the copy in place of a file that differs. A file written since the present start began is the job's own
product, and is neither copied nor replaced.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
import types
from collections.abc import Sequence
from importlib import machinery

import rngckpt_start

_LIBRARIES = (os.path.dirname(os.__file__) + "/", os.path.join(sys.prefix, "bin/"), os.path.dirname(__file__) + "/")
_get_code, _open_code = machinery.SourceFileLoader.get_code, io.open_code

_folder = ""
_names: set[str] = set()  # of the copies that earlier starts have made
_keeps = False


class _Finder:
    """Comes last, for a module whose file has been removed."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, _target: object = None) -> object:
        import importlib.util

        stems = (os.path.join(each, name.rpartition(".")[2]) for each in path or sys.path if isinstance(each, str))
        files = (os.path.abspath(stem + end) for stem in stems for end in ("/__init__.py", ".py"))
        file = next((each for each in files if _name(each) in _names), None)
        return file and importlib.util.spec_from_file_location(name, file)


def _name(path: str) -> str:
    import hashlib

    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def _is_users(path: str) -> bool:
    ours = (each + "/" for each in getattr(sys.modules.get("rngckpt"), "__path__", ()))
    return "-packages/" not in path and not path.startswith((*_LIBRARIES, *ours))


def _is_generated(path: str) -> bool:
    """The plugin tells when the batch script began. Slurm does too, to the second."""
    if began := os.environ.get("SLURM_RNGCKPT_BEGAN"):
        time = int(began)
    else:
        time = min(rngckpt_start.began, (int(os.environ.get("SLURM_JOB_START_TIME") or 1 << 40) + 1) * 10**9)
    return path in rngckpt_start.files_written or (os.path.exists(path) and os.stat(path).st_mtime_ns >= time)


def _read(path: str, must_be_private: bool = False) -> bytes | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        checked = (os.fstat(file.fileno()), os.stat(os.path.dirname(path))) if must_be_private else ()
        if not any(each.st_uid != os.geteuid() or each.st_mode & 0o022 for each in checked):
            return file.read()
    return None


def _keep(path: str) -> None:
    if _name(path) in _names or _is_generated(path) or not os.path.isfile(path):
        return
    copy, text = os.path.join(_folder, _name(path)), _read(path)
    if text is not None and text != _read(copy):
        os.makedirs(_folder, 0o700, exist_ok=True)
        temporary = f"{copy}.{os.urandom(6).hex()}"
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, copy)


def _original(path: str) -> bytes | None:
    """The text to run, if that is not the file's."""
    with contextlib.suppress(OSError, ValueError):
        absolute = os.path.abspath(path)
        if _keeps and _is_users(absolute):
            _keep(absolute)
        if _names and _is_users(absolute) and _name(absolute) in _names and not _is_generated(absolute):
            text = _read(os.path.join(_folder, _name(absolute)), must_be_private=True)
            if text is not None and text != _read(absolute):
                _stand_in(path, text)
                return text
    return None


def _stand_in(path: str, text: bytes) -> None:
    """Tracebacks and `inspect` show the text. Python's own printers of exceptions would read the file."""
    import importlib.util
    import linecache
    import threading

    lines = io.StringIO(importlib.util.decode_source(text)).readlines()
    linecache.cache[path] = len(text), None, lines, path
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _print_exception
    if isinstance(threading.excepthook, types.BuiltinFunctionType):
        threading.excepthook = lambda each: _print_exception(*each[:3], thread=each.thread and each.thread.name)
    try:
        os.close(os.open(f"{_folder}/said-{int(os.environ['SLURM_RESTART_COUNT'])}", os.O_CREAT | os.O_EXCL, 0o600))
    except OSError as error:
        if isinstance(error, FileExistsError):
            return
    line = f"{path} has changed since this job first started, so the job runs its earlier source; "
    line += f"to run the new source, submit a new job or remove {_folder}"
    print("rng-ckpt: " + "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line), file=sys.stderr)


def _print_exception(
    kind: type[BaseException], error: BaseException | None, frames: types.TracebackType | None, thread: object = None
) -> None:
    import traceback

    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    if not issubclass(kind, SystemExit):
        print(f"Exception in thread {thread}:\n" if thread else "", end="", file=sys.stderr)
        traceback.print_exception(kind, error, frames)


def _get_original_code(loader: machinery.SourceFileLoader, name: str) -> types.CodeType | None:
    """It neither reads nor writes `__pycache__` for an earlier text."""
    path = loader.get_filename(name)
    text = _original(path)
    return _get_code(loader, name) if text is None else loader.source_to_code(text, path)


def _open_original_code(path: str) -> object:
    """By this call, multiprocessing's children read the main script."""
    text = _original(path)
    return _open_code(path) if text is None else io.BytesIO(text)


def _run_original(event: str, arguments: tuple[str, ...]) -> None:
    """An audit hook. Python is about to open the main script, and does not if this raises."""
    if event == "cpython.run_file" and (text := _original(path := arguments[0])) is not None:
        vars(_run_original).clear()  # later calls of this hook are not to be traced
        main = vars(sys.modules["__main__"])
        main.update(__file__=path, __cached__=None, __loader__=machinery.SourceFileLoader("__main__", path))
        exec(compile(text, path, "exec", dont_inherit=True), main)
        sys.exit()


def _begin(folder: str) -> None:
    global _folder
    _folder = folder
    machinery.SourceFileLoader.get_code = _get_original_code  # type: ignore[method-assign,assignment]
    io.open_code = _open_original_code  # type: ignore[assignment]


def restore(folder: str) -> None:
    """As Python starts in a requeued job."""
    _names.update(os.listdir(folder))
    _begin(folder)
    sys.meta_path.append(_Finder())  # type: ignore[arg-type]
    if sys.argv[0] not in ("", "-", "-c", "-m") and _original(os.path.join(os.getcwd(), sys.argv[0])) is not None:
        vars(_run_original)["__cantrace__"] = True  # or no trace function would see the script
        sys.addaudithook(_run_original)


def keep(folder: str) -> None:
    """Copy what has been loaded, and from now on what is loaded."""
    import traceback

    global _keeps
    if not _keeps:
        _keeps = True
        _begin(folder)
        modules = (vars(each) for each in list(sys.modules.values()) if type(each) is types.ModuleType)
        files = {str(each.get("__file__")) for each in modules}
        running = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
        for path in map(os.path.abspath, running | {each for each in files if each.endswith(".py")}):
            with contextlib.suppress(OSError):
                if _is_users(path):
                    _keep(path)
