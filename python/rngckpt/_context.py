"""An `rngckpt_t` as a Python object. Methods are collective where the C calls are."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from . import _library
from ._exchange import Group, Table
from ._generators import States
from ._messages import Code, Error, describe, warn

_PATH_MAX = 4096


class Entry(NamedTuple):
    """One rank's part of a manifest."""

    step: int
    states: States
    resized: bool
    new_rank_seed: bytes | None


def _text(text: str) -> bytes:
    return text.replace("\0", "\\0").encode(errors="backslashreplace")


def _pass_on(_arg: Any, text: bytes) -> None:
    warn(text.decode(errors="replace").removeprefix("rng-ckpt: "))


_warn = _library.WARN(_pass_on)


class Context:
    def __init__(self, group: Group | None, flags: int, on_connect: Callable[[], None]) -> None:
        self.group = group
        self._lib = _library.load()
        self._table = Table(group) if group else None
        self._on_connect = on_connect
        self._failure = _library.Failure()
        options = _library.Options(size=ctypes.sizeof(_library.Options), flags=flags, warn=_warn)
        if self._table:
            options.exchange = ctypes.pointer(self._table.struct)
        self._handle = self._lib.rngckpt_open(options, self._failure)
        if not self._handle:
            raise self._error()
        info = self._lib.rngckpt_info(self._handle)[0]
        self.rank: int = info.rank
        self.world_size: int = info.world_size
        self.lenient = bool(info.lenient)
        self.connected = False
        if group:
            group.timeout = info.timeout

    @property
    def closed(self) -> bool:
        return not self._handle

    def close(self) -> None:
        handle, self._handle = self._handle, None
        self._lib.rngckpt_close(handle)

    def _error(self) -> Error:
        text = self._failure.text.decode(errors="replace").removeprefix("rng-ckpt: ")
        return Error(text, self._failure.code, self._failure.rank)

    def _call(self, function: Any, *arguments: Any) -> None:
        if self.closed:
            raise Error("rng-ckpt has been closed in this process")
        code = function(self._handle, *arguments, self._failure)
        if not self.connected and self.world_size > 1 and self._lib.rngckpt_info(self._handle)[0].connected:
            self.connected = True
            self._on_connect()
        if self._table and self._table.interruption:
            interruption, self._table.interruption = self._table.interruption, None
            raise interruption
        if code:
            self._failure.code = code
            raise self._error()

    # ---- One verdict for all ranks.

    def fail(self, text: str) -> None:
        """Make the next collective call fail on every rank."""
        self._lib.rngckpt_fail(self._handle, _text(text))

    def agree(self) -> None:
        self._call(self._lib.rngckpt_agree)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Turn an exception in the block into a failure of the next collective call, on every rank."""
        try:
            yield
        except Exception as error:
            self.fail(describe(error))

    def unanimous(self, fact: bool) -> bool:
        """Whether `fact` holds on every rank. Collective."""
        if not fact:
            self.fail("not on this rank")
        try:
            self.agree()
        except Error as error:
            if error.code != Code.GENERATOR:
                raise
            return False
        return True

    def report(self, lead: str, doubts: Sequence[str]) -> None:
        """Have rank 0 warn of its doubts, or else of another rank's. Collective."""
        text = "; ".join(dict.fromkeys(doubts))
        if text:
            self.fail(text)
        try:
            self.agree()
        except Error as error:
            if error.code != Code.GENERATOR:
                raise
            if self.rank == 0:
                warn(f"{lead}: {text or error}")

    # ---- Saving.

    def put(self, states: States) -> None:
        """Add states to the next save. If the library refuses one, it is that save which fails."""
        for name, (kind, data) in states.items():
            state = _library.State(_text(name), _text(kind), _library.address(data), len(data))
            self._lib.rngckpt_put(self._handle, state, self._failure)

    def save(self, checkpoint: bytes | None, step: int) -> None:
        self._call(self._lib.rngckpt_save, checkpoint, step)

    def save_memory(self, step: int) -> str:
        """The manifest on rank 0, and "" elsewhere."""
        manifest = _library.Buffer()
        self._call(self._lib.rngckpt_save_memory, step, manifest)
        return _library.contents(manifest.data, manifest.size).decode()

    def placeholder(self, reason: str) -> str:
        manifest = _library.Buffer()
        self._call(self._lib.rngckpt_placeholder, _text(reason), manifest)
        return _library.contents(manifest.data, manifest.size).decode()

    def record(self, checkpoint: bytes) -> None:
        self._call(self._lib.rngckpt_record, checkpoint)

    # ---- Restoring.

    def latest(self) -> tuple[str, int] | None:
        path, step = ctypes.create_string_buffer(_PATH_MAX), ctypes.c_int64()
        try:
            self._call(self._lib.rngckpt_latest, path, len(path), step)
        except Error as error:
            if error.code == Code.NONE:
                return None
            raise
        return os.fsdecode(path.value), step.value

    def fetch(self, checkpoint: bytes | None, step: int) -> Entry:
        return self._fetch(self._lib.rngckpt_fetch, checkpoint, step)

    def fetch_memory(self, manifest: str, step: int) -> Entry:
        text = manifest.encode(errors="replace") if self.rank == 0 else b""
        return self._fetch(self._lib.rngckpt_fetch_memory, text, len(text), step)

    def _fetch(self, function: Any, *arguments: Any) -> Entry:
        pointer = ctypes.POINTER(_library.Entry)()
        self._call(function, *arguments, ctypes.byref(pointer))
        entry = pointer[0]
        states = {
            state.name.decode(): (state.kind.decode(), _library.contents(state.data, state.size))
            for state in (entry.states[index] for index in range(entry.count))
        }
        seed = _library.contents(self._lib.rngckpt_new_rank_seed(self._handle), _library.SEED_SIZE)
        return Entry(entry.step, states, entry.saved_world_size != self.world_size, seed or None)

    def tolerate(self, error: Error) -> None:
        """Warn of a failed restore if the run may go on without it, and raise it otherwise."""
        unreachable = error.code in (Code.EXCHANGE, Code.TIMEOUT)
        if error.code != Code.NONE and (unreachable or not self.lenient):
            raise error
        if self.rank == 0:
            warn(f"this resume is not exact, and no generator was restored: {error}")

    def starting_afresh(self) -> None:
        self._lib.rngckpt_starting_afresh(self._handle)

    # ---- Stopping on notice.

    def request_stop(self) -> None:
        self._lib.rngckpt_request_stop(self._handle)

    def should_stop(self) -> bool:
        stop = ctypes.c_int()
        self._call(self._lib.rngckpt_should_stop, stop)
        return bool(stop.value)
