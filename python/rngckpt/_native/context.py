"""An `rngckpt_t` as a Python object. Methods are collective where the C calls are."""

from __future__ import annotations

import ctypes
import enum
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .._base.errors import Code, Error, say_verdict, warn
from .._base.tensors import memory
from . import library
from .exchange import Group, Table
from .run import Run

State = tuple[str, bytes]  # a kind, which names a layout, and bytes
States = dict[str, State]


class Entry(NamedTuple):
    """One rank's part of a manifest."""

    step: int
    states: States
    resized: bool
    new_rank_seed: bytes | None
    same_job: bool = False


class Subject(enum.IntEnum):
    """`enum rngckpt_subject`"""

    BATCH = 0
    GENERATORS = 1
    REGISTERED = 2
    WEIGHTS = 3
    BUFFERS = 4
    PARAMETER_ORDER = 5
    OPTIMIZER = 6
    RATES = 7
    ATTRIBUTE = 8
    DATA = 9
    LOSS = 10
    GRADIENTS = 11
    NEW_WEIGHTS = 12
    BEGINNING = 13


class Digest(NamedTuple):
    subject: Subject
    name: str
    data: bytes


def _digests(digests: Sequence[Digest]) -> ctypes.Array[library.Digest]:
    items = (library.Digest(each.subject, library.text(each.name), each.data, len(each.data)) for each in digests)
    return (library.Digest * len(digests))(*items)


_warn = library.WARN(lambda _arg, text: warn(text.decode(errors="replace").removeprefix("rng-ckpt: ")))


@library.VERDICT  # type: ignore[untyped-decorator]
def _verdict(_arg: object, fine: int, text: bytes) -> None:
    advice = f". {Context.advice}" if Context.advice and not fine else ""
    say_verdict(text.decode(errors="replace") + advice, bool(fine))


class Context:
    advice = ""  # follows a verdict of "not exact"

    def __init__(self, group: Group | None, flags: int, on_connect: Callable[[], None]) -> None:
        self.group = group
        self._lib = library.load()
        self._table = Table(group) if group else None
        self._on_connect = on_connect
        self._failure = library.Failure()
        options = library.Options(size=ctypes.sizeof(library.Options), flags=flags, warn=_warn, verdict=_verdict)
        if group and self._table:
            options.exchange = ctypes.pointer(self._table.struct)
            if not os.environ.get("RNGCKPT_TIMEOUT"):
                options.timeout = max(group.timeout, library.DEFAULT_TIMEOUT)
        self._handle = self._lib.rngckpt_open(options, self._failure)
        if not self._handle:
            raise self._failure.error()
        info = self._lib.rngckpt_info(self._handle)[0]
        self.rank: int = info.rank
        self.world_size: int = info.world_size
        self.restart: int = info.restart
        self.connected = False
        if group:
            group.timeout = info.timeout

    def close(self) -> None:
        handle, self._handle = self._handle, None
        self._lib.rngckpt_close(handle)

    def _call(self, function: Callable[..., int], *arguments: object) -> None:
        code = function(self._handle, *arguments, self._failure)
        if not self.connected and self.world_size > 1 and self._lib.rngckpt_info(self._handle)[0].connected:
            self.connected = True
            self._on_connect()
        if self._table and self._table.interruption:
            interruption, self._table.interruption = self._table.interruption, None
            raise interruption
        if code:
            self._failure.code = code
            raise self._failure.error()

    # ---- Deciding together.

    def fail(self, text: str) -> None:
        """Make the next collective call fail on every rank."""
        self._lib.rngckpt_fail(self._handle, library.text(text))

    def all(self, fact: bool) -> bool:
        everywhere = ctypes.c_int()
        self._call(self._lib.rngckpt_all, fact, everywhere)
        return bool(everywhere.value)

    def broadcast(self, data: bytes) -> bytes:
        first = library.Buffer()
        self._call(self._lib.rngckpt_broadcast, data, len(data), first)
        return first.read()

    def send(self, message: bytes) -> None:
        """Have the next collective call take this to rank 0."""
        self._lib.rngckpt_send(self._handle, message, len(message))

    def received(self) -> Iterator[tuple[int, bytes]]:
        rank, message = ctypes.c_uint32(), library.Buffer()
        while self._lib.rngckpt_receive(self._handle, rank, message):
            yield rank.value, message.read()

    # ---- Saving.

    def put(self, states: States) -> None:
        """Add states to the next save. If the library refuses one, it is that save which fails."""
        for name, (kind, data) in states.items():
            state = library.State(library.text(name), library.text(kind), library.address(data), len(data))
            self._lib.rngckpt_put(self._handle, state, self._failure)

    def save(self, checkpoint: bytes | None, step: int) -> None:
        self._call(self._lib.rngckpt_save, checkpoint, step)

    def save_memory(self, step: int, run: Run | None) -> str:
        """The manifest on rank 0, and "" elsewhere."""
        manifest = library.Buffer()
        self._call(functools.partial(self._lib.rngckpt_run_save, run and run.pointer), step, manifest)
        return manifest.read().decode()

    def placeholder(self, reason: str) -> str:
        manifest = library.Buffer()
        self._call(self._lib.rngckpt_placeholder, library.text(reason), manifest)
        return manifest.read().decode()

    def record(self, checkpoint: bytes, run: Run | None) -> None:
        lib = self._lib
        self._call(functools.partial(lib.rngckpt_run_record, run.pointer) if run else lib.rngckpt_record, checkpoint)

    # ---- Restoring.

    def latest(self) -> tuple[str, int] | None:
        return self._latest(self._lib.rngckpt_latest)

    def newest_of(self, run: Run, is_intact: Callable[[str], bool]) -> tuple[str, int] | None:
        """Not collective."""
        check = library.CHECK(lambda _arg, path: is_intact(os.fsdecode(path)))
        return self._latest(functools.partial(self._lib.rngckpt_run_latest, run.pointer), check, None)

    def _latest(self, function: Callable[..., int], *arguments: object) -> tuple[str, int] | None:
        path, step = ctypes.create_string_buffer(library.PATH_MAX), ctypes.c_int64()
        try:
            self._call(function, *arguments, path, len(path), step)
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

    def _fetch(self, function: Callable[..., int], *arguments: object) -> Entry:
        pointer = ctypes.POINTER(library.Entry)()
        try:
            self._call(function, *arguments, ctypes.byref(pointer))
        except Error as error:
            error.step = pointer[0].step if pointer else None
            raise
        entry = pointer[0]
        states = {
            state.name.decode(): (state.kind.decode(), memory(state.data, state.size))
            for state in (entry.states[index] for index in range(entry.count))
        }
        seed = memory(self._lib.rngckpt_new_rank_seed(self._handle), library.SEED_SIZE)
        return Entry(entry.step, states, entry.saved_world_size != self.world_size, seed or None, bool(entry.same_job))

    def forgives(self, error: Error) -> bool:
        """Whether a restore that failed so is only a warning."""
        return error.code == Code.NONE or bool(self._lib.rngckpt_forgives(self._handle, error.code))

    def starting_afresh(self) -> None:
        self._lib.rngckpt_starting_afresh(self._handle)

    # ---- Saving and restoring apart from the other ranks.

    def last_save(self) -> str:
        return str(self._lib.rngckpt_info(self._handle)[0].last_save.decode())

    def save_apart(self, name: str, step: int, steps_since: int) -> None:
        self._call(self._lib.rngckpt_save_apart, name.encode(), step, steps_since)

    def confirm_apart(self) -> str:
        reference = library.Buffer()
        self._call(self._lib.rngckpt_confirm_apart, reference)
        return reference.read().decode()

    def settle_apart(self, name: str, was_saved: bool) -> None:
        self._lib.rngckpt_settle_apart(self._handle, name.encode(), was_saved, None)  # a failure leaves more files

    def place_apart(self, token: bytes, folder: str | None) -> None:
        self._lib.rngckpt_place_apart(self._handle, token, len(token), folder and os.fsencode(folder), None)

    def fetch_apart(self, manifest: bytes) -> Entry:
        return self._fetch(self._lib.rngckpt_fetch_apart, manifest, len(manifest))

    # ---- Checking.

    def put_digests(self, digests: Sequence[Digest]) -> None:
        self._lib.rngckpt_put_digests(self._handle, _digests(digests), len(digests), self._failure)

    def check(self, step: int, digests: Sequence[Digest], may_wait: bool, doubt: int, rank: int, reason: str) -> None:
        array, size = _digests(digests), ctypes.sizeof(library.Check)
        self._call(
            self._lib.rngckpt_check,
            library.Check(size, step, array, len(digests), may_wait, doubt, rank, library.text(reason)),
        )

    def is_checking(self) -> bool:
        return bool(self._lib.rngckpt_is_checking(self._handle))

    def note(self, digests: Sequence[Digest], step: int = library.ANY_STEP) -> None:
        for each in _digests(digests):
            self._call(self._lib.rngckpt_note, step, each)

    def fingerprint(self, step: int, name: str, data: bytes) -> None:
        self._call(self._lib.rngckpt_fingerprint, step, library.text(name), data, len(data))

    def end_step(self) -> None:
        self._call(self._lib.rngckpt_end_step)

    def end_checks(self) -> None:
        self._lib.rngckpt_end_checks(self._handle)

    # ---- Stopping.

    def request_stop(self) -> None:
        self._lib.rngckpt_request_stop(self._handle)

    def wants_stop(self) -> bool:
        """Whether this rank has been asked to stop. Not collective; call it once in each step."""
        return bool(self._lib.rngckpt_wants_stop(self._handle))

    def poll(self, events: int, heed: bool, now: bool) -> tuple[bool, int]:
        shared, stop = ctypes.c_uint64(events), ctypes.c_int()
        self._call(self._lib.rngckpt_poll, library.POLL_STOP * heed | library.POLL_NOW * now, shared, stop)
        return bool(stop.value), shared.value
