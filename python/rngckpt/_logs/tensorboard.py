"""torch's SummaryWriter, which the frameworks use too. Each start adds an event file to one folder."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from .._base.patches import Function, wrap_class
from .._session import logs
from .ledger import Entry, absolute, is_gone, is_on

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event
    from torch.utils.tensorboard.writer import FileWriter, SummaryWriter

_streams: weakref.WeakKeyDictionary[FileWriter, logs.Stream] = weakref.WeakKeyDictionary()


def _curve(event: Event) -> str:
    return " ".join(each.tag for each in event.summary.value) or str(event.WhichOneof("what"))


def _event_files(folder: str) -> list[str]:
    from tensorboard.compat import tf

    names = tf.io.gfile.listdir(folder) if tf.io.gfile.exists(folder) else []
    return sorted(name for name in names if "tfevents" in name)


def _read(folder: str, foreign: list[str]) -> Iterator[logs.Record]:
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    for name in (each for each in _event_files(folder) if each not in foreign):
        with contextlib.suppress(Exception):  # a kill has torn its end
            yield from ((_curve(each), each.step) for each in LegacyEventFileLoader(os.path.join(folder, name)).Load())


@functools.cache
def _stream_in(folder: str) -> logs.Stream:
    """Other runs may have written there before this one."""
    entry = Entry[list[str]]("events", path=folder)
    return entry.stream(functools.partial(_read, folder, entry.first(_event_files(folder))))


def _open_folder(
    original: Function,
    writer: SummaryWriter,
    log_dir: str | None = None,
    comment: str = "",
    *args: object,
    **kw: object,
) -> None:
    if not is_on():
        original(writer, log_dir, comment, *args, **kw)
        return
    entry = Entry[str]("summaries", log_dir, comment)
    if entry.earlier and is_gone(entry.earlier):
        entry.earlier = None
    is_same = entry.earlier is None or (log_dir and absolute(log_dir) == entry.earlier)
    original(writer, log_dir if is_same else entry.earlier, comment, *args, **kw)
    entry.first(absolute(writer.get_logdir()))


def _open_file(original: Function, writer: FileWriter, log_dir: str, *args: object, **kwargs: object) -> None:
    if is_on():
        _streams[writer] = _stream_in(absolute(str(log_dir)))
        logs.flush_with(writer, type(writer).flush)
    original(writer, log_dir, *args, **kwargs)


def _add(
    original: Function, writer: FileWriter, event: Event, step: int | None = None, walltime: object = None
) -> None:
    """A script's `purge_step` would hide the very records that are not written again."""
    stream = _streams.get(writer)
    if stream and stream.read and event.HasField("session_log"):
        return
    if not stream or stream.is_new(_curve(event), event.step if step is None else int(step)):
        original(writer, event, step, walltime)


def install(module: ModuleType) -> None:
    wrap_class(module.SummaryWriter, "__init__", _open_folder)
    wrap_class(module.FileWriter, "__init__", _open_file)
    wrap_class(module.FileWriter, "add_event", _add)
