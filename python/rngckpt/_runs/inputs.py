"""What a process was given, as traits: its arguments, the user's source, and the files and variables that it has read.

A file's trait is named by its path, which begins with "./" below the working directory, and a variable's by "$NAME".
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._base import sums
from .._native.run import Kind, Trait
from .._state import borders
from .._state.process import mask

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/lib/", "/usr/lib/", "/usr/share/", "/usr/local/lib/")
_LARGEST_FILE, _MOST_FILES = 256 << 10, 200  # more than that is data
_LEAST_LABEL = 1000
_ABSENT = "\0absent"

# The scheduler and the launchers set these anew at each start.
_LAUNCHERS = ("SLURM", "SBATCH_", "SRUN_", "SALLOC_", "PMI_", "PMIX_", "OMPI_", "TORCHELASTIC_", "RNGCKPT_")
_PLACEMENT = """RANK LOCAL_RANK NODE_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT HOSTNAME TMPDIR
    CUDA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES PWD PYTHONHASHSEED"""


def trait(name: str, value: object, kind: Kind) -> Trait:
    return Trait(name, str(value), mask(str(value)), kind)


def kind_of(text: str) -> Kind:
    """A number is a setting. But a long whole one may be a port, a pid or an id, and varies as a name does."""
    try:
        return Kind.VARYING if float(text) >= _LEAST_LABEL and text.isdecimal() else Kind.BINDING
    except ValueError:
        return Kind.VARYING


def arguments() -> list[str]:
    """sys.argv lacks the code of -c, and the module of -m while its package is imported."""
    if sys.argv[:1] in (["-m"], ["-c"]):
        return os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[1:-1]
    return sys.argv


def _seen(name: str) -> list[object]:
    """One of the shim's collections, which begin with the process. Without the shim they are empty."""
    return list(getattr(sys.modules.get("rngckpt_start"), name, ()))


def _read_unseen(path: str) -> bytes:
    """It may be on another run's record, and is then no input of this process."""
    seen: dict[str, None] = getattr(sys.modules.get("rngckpt_start"), "files_read", {})
    was_seen = path in seen
    try:
        # By open_code, a requeued job gets the source that it started with.
        with io.open_code(path) if path.endswith(".py") else open(path, "rb") as file:
            return file.read()
    finally:
        if not was_seen:
            seen.pop(path, None)


def _is_users(module: str) -> bool:
    return borders.is_users(borders.namespace_of(sys.modules.get(module)))


class Names:
    """Which files can be a run's inputs, and what their traits are called. `top` is where the process began."""

    def __init__(self, top: str) -> None:
        self._top = os.path.join(top, "")
        own = os.path.join(os.path.abspath(os.environ["RNGCKPT_DIR"]), "")
        installed = (os.path.join(each, "") for each in (sys.prefix, sys.base_prefix, os.path.dirname(os.__file__)))
        ours = os.path.join(Path(__file__).parents[2], "")
        foreign = (*_SYSTEM, *installed, ours + "rngckpt", ours + "shim/", own, os.path.join(own, "periodic", ""))
        self._foreign = tuple(each for each in foreign if not self._top.startswith(each))

    def of(self, path: str) -> str:
        return mask("./" + path.removeprefix(self._top) if path.startswith(self._top) else path)

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._top, name))

    def may_be_configuration(self, path: str) -> bool:
        """Hidden folders, and hidden files outside the project, hold other programs' caches and credentials."""
        inside = path.removeprefix(self._top)
        is_hidden = "/." in (path if inside == path else "/" + os.path.dirname(inside))
        return not (is_hidden or path.startswith(self._foreign) or "-packages/" in path)


class Inputs:
    def __init__(self) -> None:
        self.top = os.getcwd()
        self._names, self._began, self._environment = Names(self.top), time.time(), dict(os.environ)
        self._told: set[str] = set()
        self.first = [
            trait(f"argument {index}", each, kind_of(each.rpartition("=")[2]) if index else Kind.BINDING)
            for index, each in enumerate(arguments())
        ]
        directory = trait("the working directory", mask(os.path.relpath(".", os.environ["RNGCKPT_DIR"])), Kind.VARYING)
        self.first += [directory._replace(made=0), self._variable("SLURM_ARRAY_TASK_ID")._replace(kind=Kind.BINDING)]

    def _variable(self, name: str) -> Trait:
        value = self._environment.get(name, _ABSENT)
        return trait(f"${name}", value, kind_of(value))._replace(made=0)

    def _file(self, path: str) -> Trait | None:
        with contextlib.suppress(OSError, ValueError):
            status, name, is_source = os.stat(path), self._names.of(path), path.endswith(".py")
            if not os.path.isfile(path) or (status.st_size > _LARGEST_FILE and not is_source):
                return None
            content = _read_unseen(path)
            if is_source and self._began < status.st_mtime <= time.time():  # the code that runs may be the older one
                content = os.urandom(16).hex().encode()
            masked = content if is_source else os.fsencode(mask(os.fsdecode(content)))
            value, rest = (sums.digest(each) for each in (content, masked))
            made = status.st_mtime if name.startswith("./") else 0  # elsewhere, new files are mostly caches
            return None if b"\0" in content else Trait(name, value, rest, Kind.VARYING, made)
        return None

    def probe(self, name: str, is_set_up: bool = False) -> Trait | None:
        """The present value of a trait on record. A missing file may yet be made by the set-up."""
        if name.startswith("$"):
            return self._variable(name[1:])
        is_file = name.startswith(("./", "/"))
        found = self._file(self._names.path(name)) if is_file else None
        is_gone = not is_file or (is_set_up and name.startswith("./") and "*" not in name)
        return found or (trait(name, _ABSENT, Kind.VARYING) if is_gone else None)

    def _files(self, paths: Iterable[str]) -> Iterator[Trait]:
        for path in paths:
            if path not in self._told:
                self._told.add(path)
                yield from filter(None, [self._file(path)])

    def read(self) -> list[Trait]:
        """What the process has read since the last call, and has not written itself."""
        self._told.update(map(str, _seen("files_written")))
        modules = [name for name in list(sys.modules) if name not in self._told]
        self._told.update(modules)
        sources = (borders.namespace_of(sys.modules.get(name)).get("__file__") for name in filter(_is_users, modules))
        found = list(self._files(os.path.abspath(each) for each in sources if isinstance(each, str)))
        others = [each for each in map(str, _seen("files_read")) if each not in self._told]
        found += itertools.islice(self._files(filter(self._names.may_be_configuration, others)), _MOST_FILES)
        self._told.update(others)
        variables = {name for name in borders.users_variables("read") if not name.startswith(_LAUNCHERS)}
        return [*found, *map(self._variable, sorted(variables - set(_PLACEMENT.split())))]


class Outputs:
    """Lists the files that a run writes. Its logs and results are no configuration, though it reads them."""

    def __init__(self, top: str) -> None:
        self._names, self._listed = Names(top), set[str]()
        self._path: str | None = None
        for path in _seen("files_written"):
            self.add(str(path))

    def add(self, path: str) -> None:
        if self._names.may_be_configuration(path) and (name := self._names.of(path)) not in self._listed:
            self._listed.add(name)
            self._append([name])

    def keep_in(self, path: str) -> None:
        self._path = path
        self._append(list(self._listed))

    def _append(self, names: list[str]) -> None:
        if self._path and names:
            with contextlib.suppress(OSError), open(self._path, "ab") as file:
                file.write("".join(f"{name}\0" for name in names).encode(errors="backslashreplace"))
