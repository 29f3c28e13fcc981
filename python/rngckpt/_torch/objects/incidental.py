"""What a program holds that is not the state of its training: clocks, paths, handles and caches."""

from __future__ import annotations

import functools
import os
import re
import socket
import time
from pathlib import Path
from typing import Any

from ..._base import plain
from ..._runs.traits import mask

_DAYS = 31 * 86400
_CLOCK = re.compile(r"\b(time|timer|clock|start|started|begin|began|since|timestamp|now|deadline|end|tic|toc|t\d?)\b")
_CACHE = re.compile(r"cache|memo(?!ry)")
_FILE_OR_ID = re.compile(r"\.[a-z]\w{1,10}$|\b(?=[a-f]*\d)[\da-f]{8,}\b")
_CIRCUMSTANCE = re.compile(
    r"\b(path|dir|directory|folder|url|host|hostname|node|pid|port|addr|job|jobid|uuid|gpu|device|workers|verbose|"
    r"resumed?|resuming|restart|restarts|ckpt|checkpoint|started|timestamp|date|wandb|run (id|name)|"
    r"(start|first|initial) (time|epoch|step|iter))\b"
)
_HANDLE_METHODS = ("close", "fileno", "flush", "finish", "acquire", "__enter__", "is_alive", "elapsed_time")
_HANDLE_PACKAGES = {"logging", "threading", "multiprocessing", "concurrent", "datetime", "pathlib", "torch", "re"}
_HANDLE_PACKAGES |= {"matplotlib", "wandb", "rich", "weakref", "numpy", "omegaconf", "time", "uuid", "os", "rngckpt"}
_HANDLE_PACKAGES |= {"lightning", "pytorch_lightning", "lightning_fabric", "transformers", "accelerate"}


def words(name: str) -> str:
    """The words of the last attribute or key in a name."""
    last = re.split(r"[.\[](?=\D)", name)[-1]
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", last).lower().strip()


@functools.cache
def _began(_pid: int) -> float:
    """The monotonic clock at this process's start."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.monotonic() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK") - 1


def _is_clock(name: str, number: float) -> bool:
    """A monotonic clock may read as little as a loss does, so there the name has to tell too."""
    if any(abs(number - time.time() * unit) < _DAYS * unit for unit in (1, 10**3, 10**9)):
        return isinstance(number, float) or bool(_CLOCK.search(words(name)))
    seconds = number / 1e9 if type(number) is int else number
    return _began(os.getpid()) <= seconds <= time.monotonic() and bool(_CLOCK.search(words(name)))


def is_incidental(name: str, value: Any) -> bool:
    """Whether a scalar tells when or where this process runs."""
    if type(value) is str:
        here = (socket.gethostname(), os.environ.get("SLURMD_NODENAME"))
        return os.sep in value or value in here or mask(value) != value or bool(_FILE_OR_ID.search(value))
    if type(value) is int and value == os.getpid() and "pid" in name:
        return True
    return type(value) in (int, float) and 1 < value < 1e19 and _is_clock(name, value)


def is_circumstance(name: str) -> bool:
    """Whether a setting of this name may differ between the starts of one run."""
    return bool(_CIRCUMSTANCE.search(words(name)))


def is_cache(name: str) -> bool:
    return bool(_CACHE.search(name.rpartition(".")[2].lower()))


def is_handle(thing: Any) -> bool:
    """For what is not plain data. An iterator is not one: its position is state."""
    cls = type(thing)
    package = str(cls.__module__).partition(".")[0]
    if hasattr(cls, "__next__") and not hasattr(cls, "fileno"):
        return False
    if package == "numpy" and getattr(thing, "dtype", None) == "object":
        return False
    known = package in _HANDLE_PACKAGES or (package == "builtins" and cls is not object) or plain.is_record_class(cls)
    return known or callable(thing) or any(hasattr(cls, each) for each in _HANDLE_METHODS)
