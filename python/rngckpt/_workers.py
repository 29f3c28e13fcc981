"""The generators inside DataLoader workers.

Workers run ahead of the training loop, so their present states are not the ones to save. Each writes its states to
shared memory after every batch, into a ring that is longer than it can run ahead. The training process pays nothing
for a batch, and at a save picks the entries that match what it has used.
"""

from __future__ import annotations

import contextlib
import ctypes
import marshal
import signal
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from . import _process, _torch_private, _tree
from ._generators import States
from ._holders import Generators, own_state
from ._memory import PREFIX, Memory
from ._messages import Error

OWN_STATE = "dataset.state_dict"
PATIENCE = 120.0  # seconds that a save waits for workers to finish what they were given

_MEMORY_ROOM = 32 << 10
_CHECKSUM = struct.Struct("<I")
_HEADER = struct.Struct("<qq?q")  # which pass, how many fetches, whether the last ended the pass, the size or -1


class Skip:
    """An index that loads nothing. Batches go to the workers in turn, and this lets a resume begin with any."""


class Progress(NamedTuple):
    fetches: int
    ended: bool


class Board:
    """Shared memory. A worker has a slot for the start of its pass, and a ring of slots for its fetches."""

    def __init__(self, workers: int, ring: int, room: int) -> None:
        self.workers = workers
        self._ring = ring
        self._room = room
        self._stride = _CHECKSUM.size + _HEADER.size + room
        size = workers * (ring + 1) * self._stride
        self._memory = torch.zeros(size, dtype=torch.uint8, device="cpu").share_memory_()

    def _address(self, worker: int, fetches: int) -> int:
        slot = 1 + fetches % self._ring if fetches else 0
        return int(self._memory.data_ptr()) + (worker * (self._ring + 1) + slot) * self._stride

    def post(self, worker: int, number: int, progress: Progress, states: States | None) -> None:
        payload = marshal.dumps(states)  # this never leaves the processes of one loader
        fits = states is not None and len(payload) <= self._room
        entry = _HEADER.pack(number, *progress, len(payload) if fits else -1) + (payload if fits else b"")
        entry = _CHECKSUM.pack(zlib.crc32(entry)) + entry
        ctypes.memmove(self._address(worker, progress.fetches), entry, len(entry))

    def _entry(self, worker: int, number: int, fetches: int) -> tuple[Progress, bytes | None] | None:
        """What a slot holds of pass `number`. The checksum shows up an entry that is being written."""
        slot = ctypes.string_at(self._address(worker, fetches), self._stride)
        found, fetches, ended, size = _HEADER.unpack_from(slot, _CHECKSUM.size)
        entry = slot[_CHECKSUM.size : _CHECKSUM.size + _HEADER.size + max(size, 0)]
        if found != number or _CHECKSUM.unpack_from(slot)[0] != zlib.crc32(entry):
            return None
        return Progress(fetches, ended), entry[_HEADER.size :] if size >= 0 else None

    def progress(self, worker: int, number: int) -> Progress:
        entries = (self._entry(worker, number, slot) for slot in range(1, self._ring + 1))
        return max((entry[0] for entry in entries if entry), default=Progress(0, False))

    def states(self, worker: int, number: int, fetches: int) -> States:
        """A worker's states after so many fetches of a pass."""

        def wanted() -> Any:
            entry = self._entry(worker, number, fetches)
            return entry if entry and entry[0].fetches == fetches else None

        entry = wait_for(wanted)
        if entry is None:
            raise Error(f"worker {worker} did not report its generators in {PATIENCE:g} s")
        if entry[1] is None:
            raise Error(f"the state of worker {worker} cannot be read, or has outgrown {self._room} bytes")
        return dict(marshal.loads(entry[1]))


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Workers started in the block never get the warning signal, which Slurm sends to every process of a task.

    It would kill a worker that is spawned, or forked before the handler is there. This process gets it afterwards.
    """
    numbers: set[int] = set()
    with contextlib.suppress(KeyError):  # the library refuses a bad RNGCKPT_SIGNAL
        numbers = set(_process.warning_signals()) - {signal.SIGTERM}  # torch ends workers by that one
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def wait_for(condition: Callable[[], Any]) -> Any:
    """The condition's first result that is not None, or None if patience runs out."""
    deadline = time.monotonic() + PATIENCE
    while (result := condition()) is None and time.monotonic() < deadline:
        time.sleep(0.002)
    return result


class Reporter:
    """Stands in for the loader's `worker_init_fn`, and so runs inside each worker.

    `preload` holds the states that each worker starts from. With `again` they are set once more before the first
    fetch, for a loader that sets the dataset's position in between. With `own`, they include `dataset.state_dict()`.
    """

    def __init__(self, board: Board, loader: Any, preload: list[States | None] | None, again: bool, own: bool) -> None:
        self._board = board
        self._init = loader.worker_init_fn
        self._collate = loader.collate_fn
        self._preload = preload
        self._again = again
        self._own = own
        self._number = 0

    def __call__(self, worker: int) -> None:
        if self._init is not None:
            self._init(worker)
        info: Any = torch.utils.data.get_worker_info()
        self._worker, self._dataset = worker, info.dataset
        self._generators = Generators({"dataset": self._dataset, "collate_fn": self._collate}, counters=True)
        streams = isinstance(self._dataset, torch.utils.data.IterableDataset) and not self._own
        self._memory = Memory({"dataset": self._dataset} if streams else {}, set(), _MEMORY_ROOM)
        self._remembered: States = {}
        self._due = self._preload[worker] if self._preload else None
        _torch_private.wrap_fetchers(self._begin_pass)

    def _load(self) -> None:
        states = dict(self._due or {})
        if own := states.pop(OWN_STATE, None):
            self._dataset.load_state_dict(_tree.decode(own[1]))
        self._memory.write(states)
        self._generators.write({name: state for name, state in states.items() if not name.startswith(PREFIX)})

    def _post(self, ended: bool = False) -> None:
        states: States | None
        try:
            if self._fetches <= 1:  # datasets make their generators at first use
                self._generators.refresh()
            if self._fetches <= 1 or ended:
                self._remembered = self._memory.read()
            states = self._generators.read() | self._remembered
            if self._own:
                states[OWN_STATE] = own_state(self._dataset)
        except Exception:  # training goes on, and the next save reports it
            states = None
        self._board.post(self._worker, self._number, Progress(self._fetches, ended), states)

    def _begin_pass(self, create: Callable[[], Any]) -> Any:
        self._number += 1
        self._fetches = 0
        self._load()
        if not (self._again and self._number == 1):
            self._due = None
        self._post()
        fetcher = create()
        fetch = fetcher.fetch

        def fetch_and_post(index: Any) -> Any:
            if isinstance(index, Skip):
                return None
            if self._due:
                self._load()
                self._due = None
            ended = False
            try:
                return fetch(index)
            except StopIteration:
                ended = True
                raise
            finally:
                self._fetches += 1
                self._post(ended)

        fetcher.fetch = fetch_and_post
        return fetcher


class Crew:
    """The training process's view of one set of workers."""

    def __init__(self, loader: Any, birth: States, preload: list[States | None] | None, back: int, own: bool) -> None:
        _torch_private.check_fetchers()
        self.birth = birth  # the training process's generators as the workers were started
        self.preload = preload
        self.passes = 0
        size = sum(len(name) + len(data) + 64 for name, (_, data) in birth.items())
        with contextlib.suppress(Error):  # a save reports it
            size += len(own_state(loader.dataset)[1]) if own else 0
        self.board = Board(loader.num_workers, loader.prefetch_factor + back + 2, 4 * size + 65536)

    def states(self, fetches: list[int]) -> list[States | None]:
        """Each worker's states after so many fetches of this pass. None stands for a worker as it is born."""
        return [
            self.board.states(worker, self.passes, count)
            if count or self.passes > 1
            else (self.preload[worker] if self.preload else None)
            for worker, count in enumerate(fetches)
        ]

    def settled(self, sent: int, used: int) -> list[States | None] | None:
        """The states from which persistent workers will begin their next pass, if they can be known.

        Workers finish the `sent` fetches whether or not they are used. Once some, but not all, have run out of data,
        it is a matter of timing how many more the others get.
        """

        def final() -> list[Progress] | None:
            now = [self.board.progress(worker, self.passes) for worker in range(self.board.workers)]
            fetches, ended = sum(each.fetches for each in now), sum(each.ended for each in now)
            if ended == len(now) or (not ended and fetches >= sent):
                return now
            return [] if ended and fetches - ended > used else None

        progress = wait_for(final)
        return self.states([each.fetches for each in progress]) if progress else None
