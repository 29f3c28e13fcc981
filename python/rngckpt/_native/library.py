"""Finds librngckpt and declares rngckpt.h and rngckpt_private.h to ctypes."""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p

from .._base.errors import Error
from .._base.tensors import memory

SONAME = "librngckpt.so.0"
ANY_STEP = -1
SEED_SIZE = 32
DEFAULT_TIMEOUT = 600.0
SINGLE = 1
TRY_PMIX = 2
NO_SIGNALS = 8
TRY_DIRECT = 16
POLL_STOP = 1
POLL_NOW = 2
PATH_MAX = 4096


class Failure(ctypes.Structure):
    _fields_ = (("code", c_int), ("rank", c_int), ("text", ctypes.c_char * 1024))

    def error(self) -> Error:
        return Error(self.text.decode(errors="replace").removeprefix("rng-ckpt: "), self.code, self.rank)


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))

    def read(self) -> bytes:
        return memory(self.data, self.size)


TRANSFER = CFUNCTYPE(c_int, c_void_p, POINTER(Buffer), POINTER(Buffer), POINTER(Failure))
WARN = CFUNCTYPE(None, c_void_p, c_char_p)
VERDICT = CFUNCTYPE(None, c_void_p, c_int, c_char_p)
CHECK = CFUNCTYPE(c_int, c_void_p, c_char_p)


class Exchange(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("arg", c_void_p),
        ("rank", c_uint32),
        ("world_size", c_uint32),
        ("gather", TRANSFER),
        ("scatter", TRANSFER),
    )


class Options(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("dir", c_char_p),
        ("name", c_char_p),
        ("exchange", POINTER(Exchange)),
        ("timeout", c_double),
        ("flags", c_uint64),
        ("warn", WARN),
        ("warn_arg", c_void_p),
        ("verdict", VERDICT),
    )


class Info(ctypes.Structure):
    _fields_ = (
        ("rank", c_uint32),
        ("world_size", c_uint32),
        ("restart", c_uint32),
        ("lenient", c_uint32),
        ("timeout", c_double),
        ("dir", c_char_p),
        ("name", c_char_p),
        ("exchange", c_char_p),
        ("connected", c_uint32),
        ("last_save", c_char_p),
    )


class State(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("kind", c_char_p), ("data", c_void_p), ("size", c_size_t))


class Entry(ctypes.Structure):
    _fields_ = (
        ("step", c_int64),
        ("saved_world_size", c_uint32),
        ("count", c_size_t),
        ("states", POINTER(State)),
        ("same_job", c_uint32),
    )


class Digest(ctypes.Structure):
    _fields_ = (("subject", c_uint32), ("name", c_char_p), ("data", c_char_p), ("size", c_size_t))


class Check(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("step", c_int64),
        ("digests", POINTER(Digest)),
        ("count", c_size_t),
        ("may_wait", c_uint32),
        ("doubt", c_uint32),
        ("doubt_rank", c_uint32),
        ("reason", c_char_p),
    )


class Every(ctypes.Structure):
    _fields_ = (("seconds", c_double), ("steps", c_uint32), ("tuned", c_uint32))


class Policy(ctypes.Structure):
    _fields_ = (
        ("site_default", c_uint32),
        ("asked", c_uint32),
        ("resume", c_uint32),
        ("every", Every),
        ("rehearsal", c_uint32),
        ("strict", c_uint32),
    )


class Trait(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p), ("masked", c_char_p), ("kind", c_uint32), ("made", c_double))


PROBE = CFUNCTYPE(c_int, c_char_p, POINTER(Trait))


class Traits(ctypes.Structure):
    _fields_ = (("items", POINTER(Trait)), ("count", c_size_t), ("probe", PROBE))


class RunInfo(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("id", "handle", "checkpoint", "outputs", "changed", "passed_over")),
        ("since", c_double),
        *((name, c_uint32) for name in ("known", "stage", "requeued", "finished")),
    )


_CTX = _RUN = _RUNS = c_void_p
_ERR = POINTER(Failure)
_ENTRY = POINTER(POINTER(Entry))

# Each function's result, then its arguments.
_FUNCTIONS: dict[str, tuple[type | None, ...]] = {
    "open": (_CTX, POINTER(Options), _ERR),
    "close": (None, _CTX),
    "info": (POINTER(Info), _CTX),
    "disconnect": (None,),
    "save": (c_int, _CTX, c_char_p, c_int64, _ERR),
    "latest": (c_int, _CTX, c_char_p, c_size_t, POINTER(c_int64), _ERR),
    "new_rank_seed": (c_void_p, _CTX),
    "poll": (c_int, _CTX, c_uint32, POINTER(c_uint64), POINTER(c_int), _ERR),
    "request_stop": (None, _CTX),
    "wants_stop": (c_int, _CTX),
    "put": (c_int, _CTX, POINTER(State), _ERR),
    "fetch": (c_int, _CTX, c_char_p, c_int64, _ENTRY, _ERR),
    "fetch_memory": (c_int, _CTX, c_char_p, c_size_t, c_int64, _ENTRY, _ERR),
    "save_apart": (c_int, _CTX, c_char_p, c_int64, c_uint32, _ERR),
    "confirm_apart": (c_int, _CTX, POINTER(Buffer), _ERR),
    "place_apart": (c_int, _CTX, c_char_p, c_size_t, c_char_p, _ERR),
    "settle_apart": (c_int, _CTX, c_char_p, c_int, _ERR),
    "fetch_apart": (c_int, _CTX, c_char_p, c_size_t, _ENTRY, _ERR),
    "fail": (None, _CTX, c_char_p),
    "all": (c_int, _CTX, c_int, POINTER(c_int), _ERR),
    "broadcast": (c_int, _CTX, c_char_p, c_size_t, POINTER(Buffer), _ERR),
    "send": (None, _CTX, c_char_p, c_size_t),
    "receive": (c_int, _CTX, POINTER(c_uint32), POINTER(Buffer)),
    "forgives": (c_int, _CTX, c_int),
    "stop_signals": (c_int, POINTER(c_uint64), _ERR),
    "placeholder": (c_int, _CTX, c_char_p, POINTER(Buffer), _ERR),
    "record": (c_int, _CTX, c_char_p, _ERR),
    "starting_afresh": (None, _CTX),
    "fingerprint": (c_int, _CTX, c_int64, c_char_p, c_char_p, c_size_t, _ERR),
    "put_digests": (c_int, _CTX, POINTER(Digest), c_size_t, _ERR),
    "check": (c_int, _CTX, POINTER(Check), _ERR),
    "is_checking": (c_int, _CTX),
    "note": (c_int, _CTX, c_int64, POINTER(Digest), _ERR),
    "end_step": (c_int, _CTX, _ERR),
    "end_checks": (None, _CTX),
    "shield": (None, c_int),
    "policy": (c_int, POINTER(Policy), _ERR),
    "save_interval": (c_double, POINTER(Every), c_double),
    "can_afford": (c_int, c_double, c_double),
    "runs_open": (_RUNS, c_char_p, c_char_p, _ERR),
    "runs_close": (None, _RUNS),
    "run_claim": (_RUN, _RUNS, POINTER(Traits), _ERR),
    "run_settle": (_RUN, _RUNS, _RUN, POINTER(Traits), _ERR),
    "run_info": (POINTER(RunInfo), _RUN),
    "run_update": (c_int, _RUN, c_uint32, POINTER(Traits), _ERR),
    "run_close": (None, _RUN),
    "run_save": (c_int, _RUN, _CTX, c_int64, POINTER(Buffer), _ERR),
    "run_record": (c_int, _RUN, _CTX, c_char_p, _ERR),
    "run_retract": (c_int, _RUN, c_char_p, _ERR),
    "run_latest": (c_int, _RUN, _CTX, CHECK, c_void_p, c_char_p, c_size_t, POINTER(c_int64), _ERR),
    "has_run": (c_int, c_char_p),
}


def _path() -> str:
    beside = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), SONAME)
    return os.environ.get("RNGCKPT_LIBRARY") or (beside if os.path.exists(beside) else SONAME)


@functools.cache
def load() -> ctypes.CDLL:
    path = _path()
    try:
        library = ctypes.CDLL(path)
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = getattr(library, f"rngckpt_{name}")
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise Error(f"cannot load {path} ({error}); install librngckpt, or set RNGCKPT_LIBRARY to its path") from None
    return library


def text(value: str) -> bytes:
    return value.replace("\0", "\\0").encode(errors="backslashreplace")


def address(data: bytes) -> int | None:
    """Where `data` lies, for as long as the caller keeps it."""
    return ctypes.cast(c_char_p(data), c_void_p).value
