"""Weights & Biases. Offline, each start has a folder of its own, and all have the run's id.

W&B cannot be told to flush, and a kill loses its last rows. So a save keeps their numbers for the next start.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, TypedDict

from .._base.patches import Function, wrap_class
from .._session import logs
from .ledger import Entry, is_on

if TYPE_CHECKING:
    from wandb import Run

_NEXT = "next step"
_TAIL = 1000  # calls of log

Call = tuple[dict[str, object], int, bool]  # the values, their row, and whether they end it


class Kept(TypedDict):
    id: str
    first_step: int
    files: list[str]  # one for each start, if the run is offline
    tail: list[Call]


class _Followed:
    def __init__(self, run: Run, entry: Entry[Kept]) -> None:
        earlier = entry.earlier or Kept(id=run.id, first_step=run.step, files=[], tail=[])
        self._entry, self._kept = entry, earlier.copy()
        self._kept["files"] = earlier["files"] + [run.settings.sync_file] * run.offline
        self.tail = collections.deque(earlier["tail"], _TAIL)
        stored = max(_rows(earlier["files"], run.step))
        for values, row, ends_row in (each for each in earlier["tail"] if each[1] > stored):
            run.log(values, step=row, commit=ends_row)
        self.stream = entry.stream(functools.partial(list, [("", max(stored, run.step - 1))]))
        self.stream.position[_NEXT] = max(self.stream.position[_NEXT], earlier["first_step"])
        self.keep()
        logs.flush_with(self, _Followed.keep)

    def keep(self) -> None:
        self._kept["tail"] = list(self.tail)
        self._entry.keep(self._kept)


_runs: dict[str, _Followed] = {}


def _numbers(data: Mapping[str, object]) -> dict[str, object]:
    values = {name: each.item() if getattr(each, "shape", None) == () else each for name, each in data.items()}  # type: ignore[attr-defined]
    return {name: each for name, each in values.items() if isinstance(each, (int, float))}


def _rows(files: list[str], on_server: int) -> Iterator[int]:
    yield on_server - 1
    for path in files:
        from wandb.proto.wandb_internal_pb2 import Record
        from wandb.sdk.internal.datastore import DataStore

        with contextlib.suppress(Exception), contextlib.closing(DataStore()) as store:  # a kill has torn its end
            store.open_for_scan(path)
            for record in map(Record.FromString, iter(store.scan_data, None)):
                yield from [record.history.step.num] * record.HasField("history")


def _init(signature: inspect.Signature, original: Function, *args: object, **kwargs: object) -> Run:
    if not is_on():
        return original(*args, **kwargs)
    given = dict(signature.bind(*args, **kwargs).arguments)
    entry = Entry[Kept]("wandb", *map(given.get, ("entity", "project", "group", "job_type")))
    if earlier := entry.earlier:
        given |= {"id": earlier["id"], "resume": None if earlier["files"] else "allow", "allow_val_change": True}
        given = {name: value for name, value in given.items() if name not in ("resume_from", "fork_from")}
    run = original(**given)
    if not (run.disabled or run.id in _runs or (earlier and earlier["id"] != run.id)):  # a sweep sets its own id
        _runs[run.id] = _Followed(run, entry)
    return run


def _log(
    original: Function, run: Run, data: Mapping[str, object], step: int | None = None, commit: bool | None = None
) -> None:
    """W&B numbers the rows itself, so the position is the number that the next would get in an unbroken run."""
    if not (followed := _runs.get(run.id)):
        original(run, data, step, commit)
        return
    stream, ends_row = followed.stream, step is None if commit is None else bool(commit)
    row = stream.position[_NEXT] if step is None else int(step)
    stream.position[_NEXT] = max(stream.position[_NEXT], row) + ends_row
    if step is None and stream.read and row > run.step:
        step, commit = row, ends_row
    if row > stream.extent("")[1]:
        original(run, data, step, commit)
        followed.tail.append((_numbers(data), row, ends_row))


def install(module: ModuleType) -> None:
    wrap_class(module, "init", functools.partial(_init, inspect.signature(module.init)))
    wrap_class(module.sdk.wandb_run.Run, "log", _log)
