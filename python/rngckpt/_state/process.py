"""What belongs to a process and not to its run. It is known by its type or by its value, never by its name."""

from __future__ import annotations

import contextlib
import datetime
import functools
import math
import os
import re
import socket
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from .._base import plain, sums

# A thread or another process is at work behind these.
_ACTIVE = """threading:Thread multiprocessing.process:BaseProcess subprocess:Popen socket:socket
    concurrent.futures:Executor multiprocessing.pool:Pool multiprocessing.queues:Queue
    multiprocessing.queues:SimpleQueue multiprocessing.connection:Connection asyncio:AbstractEventLoop"""
# A new one of these serves as well as the saved one.
_FRESH = """_thread:LockType _thread:RLock threading:Condition threading:Event threading:Semaphore torch.cuda:Event
    torch.cuda:Stream"""
_PASSIVE = """logging:Handler logging:Logger logging:Manager tempfile:TemporaryDirectory weakref:finalize mmap:mmap
    multiprocessing.synchronize:SemLock multiprocessing.synchronize:Condition multiprocessing.heap:BufferWrapper
    types:FrameType types:TracebackType types:CodeType contextvars:Token"""
# The machinery of torch's compiler and of its sharding, which each process builds for itself.
_MACHINERY = (
    *("torch._dynamo", "torch._inductor", "torch._functorch", "torch._ops", "torch._library", "torch.fx"),
    *("torch.distributed.fsdp", "torch.distributed._composable", "torch.distributed.device_mesh"),
    *("torch.distributed.distributed_c10d", "torch._C._distributed", "torch.profiler", "numba", "rngckpt"),
)

_RECENT = datetime.timedelta(days=31)
_DATE = re.compile(r"(?<!\d)(20\d\d)[-_./]?(\d\d)[-_./]?(\d\d)(?:[-_./T ]?\d\d(?:[-_.:hm]?\d\d){1,2}(?:[-_.,]?\d+)?)?")
_TIME = re.compile(r"(?<!\d)([0-2]\d)([-_:])([0-5]\d)\2([0-5]\d)(?!\d)")
_EPOCH = re.compile(r"(?<![\d.])(\d{10})(?:\.?\d+)?")
_BY_CHANCE = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}|\btmp\.?\w{6,10}\b| at 0x\w+")
_TOKEN = re.compile(r"(?=.*\d)(?=.*[a-f])[\da-f]{12,}")  # a random id
_SHORTEST_FACT = 4  # characters; a shorter value equals a variable of the environment too often by chance


def _classes(names: str) -> tuple[type, ...]:
    pairs = (name.split(":") for name in names.split())
    found = (vars(sys.modules[module]).get(name) for module, name in pairs if sys.modules.get(module))
    return tuple(each for each in found if isinstance(each, type))


@plain.per_class
def is_active(cls: type) -> bool:
    return issubclass(cls, _classes(_ACTIVE))


def fresh_class(module: str, name: str) -> type | None:
    return next((each for each in _classes(_FRESH) if (each.__module__, each.__qualname__) == (module, name)), None)


def make_fresh(cls: type | None) -> object:
    return threading.Lock() if cls in (None, type(threading.Lock())) else cls()  # type: ignore[misc]


def is_machinery(cls: type) -> bool:
    return f"{cls.__module__}.".startswith(_MACHINERY)


@plain.per_class
def is_handle(cls: type) -> bool:
    return is_active(cls) or issubclass(cls, _classes(f"{_FRESH} {_PASSIVE}"))


def may_feed(cls: type) -> bool:
    """Whether an object that cannot be opened may hold state, unlike a connection or a function."""
    if hasattr(cls, "__next__"):
        return True
    is_resource = any(hasattr(cls, each) for each in ("close", "fileno", "__exit__"))
    is_function = any("__call__" in vars(base) or "__get__" in vars(base) for base in cls.__mro__)
    return not (is_resource or is_function or str(cls.__module__).partition(".")[0] in ("torch", "builtins"))


# ---- Clocks.


@functools.cache
def _began(_pid: int) -> float:
    """The monotonic clock at this process's start."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.monotonic() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK") - 1


class _Earlier:
    seconds = 0.0  # that restored readings may lie before this process's start


class Clocks(NamedTuple):
    """A moment. `age` is how long the run has been going."""

    wall: float
    monotonic: float
    age: float

    @classmethod
    def now(cls) -> Clocks:
        return cls(time.time(), time.monotonic(), time.monotonic() - _began(os.getpid()) + _Earlier.seconds)

    def is_wall(self, value: float) -> bool:
        return self.wall - self.age <= value <= self.wall and not (value * 1024).is_integer()

    def is_monotonic(self, value: float) -> bool:
        """This clock may read as little as a sum of losses, but only it counts in whole nanoseconds."""
        if not self.monotonic - self.age <= value <= self.monotonic:
            return False
        return round(value, 9) == value != round(value, 6) and not (value * 2**20).is_integer()

    def is_duration(self, value: float) -> bool:
        """The difference of two readings has their resolution, and more digits than a person types."""
        if not 0 < value < self.age or len(repr(value)) < 13:
            return False
        resolution = math.ulp(max(self.monotonic - self.age, 1.0))
        in_nanoseconds = abs(value - round(value, 9)) <= 2 * math.ulp(self.monotonic)
        return (value / math.ulp(self.wall)).is_integer() or (in_nanoseconds and (value / resolution).is_integer())

    def moved(self, value: float, now: Clocks) -> float:
        """A reading of one of these clocks, as if no time had passed between this moment and `now`."""
        if self.is_wall(value):
            return value + (now.wall - self.wall)
        return round(value + (now.monotonic - self.monotonic), 9) if self.is_monotonic(value) else value

    def carry_over(self) -> None:
        _Earlier.seconds = max(_Earlier.seconds, self.age)


# ---- Other values.


def mask(text: str) -> str:
    """Without what looks like a recent reading of the clock, a random name, or the job's id."""

    def date(match: re.Match[str]) -> str:
        with contextlib.suppress(ValueError):
            if abs(datetime.date.today() - datetime.date(*map(int, match.groups()))) < _RECENT:
                return "*"
        return match[0]

    def time_of_day(match: re.Match[str]) -> str:
        now, then = time.localtime(), int(match[1]) * 3600 + int(match[3]) * 60 + int(match[4])
        ago = (now.tm_hour * 3600 + now.tm_min * 60 + now.tm_sec - then) % 86400
        return "*" if ago < Clocks.now().age + 60 else match[0]

    def epoch(match: re.Match[str]) -> str:
        return "*" if abs(time.time() - int(match[1])) < _RECENT.total_seconds() else match[0]

    text = _BY_CHANCE.sub("*", _TIME.sub(time_of_day, _DATE.sub(date, _EPOCH.sub(epoch, text))))
    for number in (os.environ.get("SLURM_JOB_ID", ""), str(os.getpid())):
        text = re.sub(rf"(?<!\d){number}(?!\d)", "*", text) if number.isdecimal() and len(number) > 3 else text
    return text


def is_incidental(value: object, clocks: Clocks) -> bool:
    """Whether a value of the set-up tells when or where this process runs."""
    if type(value) is float:
        return clocks.is_wall(value) or clocks.is_monotonic(value) or clocks.is_duration(value)
    if type(value) is int:
        seconds = (value / unit for unit in (1, 10**3, 10**9) if value.bit_length() < 64)
        return value == os.getpid() or any(clocks.wall - clocks.age <= each <= clocks.wall for each in seconds)
    if type(value) is not str:
        return False
    return value in (socket.gethostname(), os.environ.get("SLURMD_NODENAME")) or bool(_TOKEN.fullmatch(value))


def _facts() -> dict[str, str]:
    variables = {f"${name}": value for name, value in os.environ.items() if len(value) >= _SHORTEST_FACT}
    return variables | {"pid": str(os.getpid()), "host": socket.gethostname()}


def facts() -> dict[str, str]:
    """Digests of the pid, the host's name and the variables of the environment."""
    return {name: sums.digest(os.fsencode(value)) for name, value in _facts().items()}


class Relocation:
    """Tells which saved values were those of the process that had these `facts`, and had trained for `seconds`."""

    def __init__(self, then: dict[str, str], seconds: float) -> None:
        self._seconds = seconds
        self._now = {(then[name], value) for name, value in _facts().items() if name in then}

    def keeps(self, saved: object, present: object) -> bool:
        """Whether the present value stands for the saved one. A path that is gone was in a node's scratch.

        The set-up's reading of a clock is this process's, so a script that minds a time limit has all of it again.
        """
        if type(saved) is float and type(present) is float:
            now = Clocks.now()
            pairs = ((now.is_wall, now.wall), (now.is_monotonic, now.monotonic))
            return any(
                is_reading(saved) and is_reading(present) and saved < at - self._seconds for is_reading, at in pairs
            )
        if type(saved) is not type(present) or type(saved) not in (int, str) or saved == present:
            return False
        if isinstance(saved, str) and os.path.isabs(saved) and os.path.exists(str(present)):
            return not os.path.lexists(saved)
        is_short = isinstance(saved, str) or (isinstance(saved, int) and saved.bit_length() < 64)
        return is_short and (sums.digest(str(saved).encode(errors="replace")), str(present)) in self._now
