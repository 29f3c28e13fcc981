"""The folders of Lightning's CSVLogger and TensorBoardLogger, and CSVLogger's table."""

from __future__ import annotations

import contextlib
import csv
import functools
import inspect
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from .._base import files
from .._base.guard import theirs
from .._base.patches import Function, wrap_class
from .._session import logs
from .ledger import Entry, absolute, is_gone, is_on

if TYPE_CHECKING:
    from lightning.fabric.loggers import CSVLogger
    from lightning.fabric.loggers.csv_logs import _ExperimentWriter as Table
    from lightning.pytorch import Trainer
    from lightning.pytorch.cli import SaveConfigCallback

_streams: weakref.WeakKeyDictionary[Table, logs.Stream] = weakref.WeakKeyDictionary()


def _make(cls: type, original: Function, *args: object, **kwargs: object) -> None:
    """The first arguments are the logger, a folder, a name and a version."""
    if is_on():
        bound = inspect.signature(cls).bind(*args[1:], **kwargs)
        bound.apply_defaults()
        names, (folder, *rest) = list(bound.arguments)[:3], list(bound.arguments.values())[:3]
        asked = [absolute(folder), *rest]
        entry = Entry[list[object]](cls.__module__, folder, *rest)
        if entry.earlier and is_gone(str(entry.earlier[0])):
            entry.earlier = None
        first = entry.first(asked)
        bound.arguments.update((name, old) for name, old, new in zip(names, first, asked) if old != new)
        args, kwargs = (args[0], *bound.args), bound.kwargs
        for cli in filter(None, map(sys.modules.get, ("lightning.pytorch.cli", "pytorch_lightning.cli"))):
            wrap_class(cli.SaveConfigCallback, "setup", _save_configuration)
    original(*args, **kwargs)


def _next_version(original: Function, logger: CSVLogger) -> object:
    version = original(logger)
    return (
        Entry[int]("version", type(logger), logger.name, path=absolute(logger.root_dir)).first(version)
        if is_on()
        else version
    )


def _save_configuration(
    original: Function, callback: SaveConfigCallback, trainer: Trainer, *args: object, **kw: object
) -> None:
    """LightningCLI refuses a folder that has its file, which this run has put there itself."""
    if callback.already_saved or not (callback.save_to_log_dir and is_on()):
        original(callback, trainer, *args, **kw)
        return
    path = os.path.join(theirs(lambda: trainer.log_dir) or "", callback.config_filename)  # collective
    entry = Entry[bool]("configuration", path=absolute(path))
    if entry.first(not os.path.exists(path)) and trainer.is_global_zero:
        Path(path).unlink(missing_ok=True)
    original(callback, trainer, *args, **kw)


def _rows(path: str) -> Iterator[logs.Record]:
    with open(path, newline="") as file:
        yield from (("", int(float(row["step"]))) for row in csv.DictReader(file))


def _open_table(original: Function, table: Table) -> None:
    """The original deletes the table."""
    path = files.local_path(table.metrics_file_path) if is_on() else None
    if path is None:
        original(table)
        return
    entry = Entry[bool]("table", path=path)
    _streams[table] = entry.stream(functools.partial(_rows, path))
    logs.flush_with(table, type(table).save)
    if entry.earlier is None:
        original(table)
        entry.keep(True)
        return
    with contextlib.suppress(FileNotFoundError):
        text = Path(path).read_bytes()
        whole = text[: text.rfind(b"\n") + 1]  # a kill may have torn the last row
        os.truncate(path, len(whole)) if whole else os.unlink(path)
        table.metrics_keys = next(csv.reader(whole.decode().splitlines()), [])


def _add_row(original: Function, table: Table, metrics_dict: object, step: int | None = None) -> None:
    stream = _streams.get(table)
    if not stream or stream.is_new("", int(step or 0)):
        original(table, metrics_dict, step)


def install(module: ModuleType) -> None:
    for cls in (module.CSVLogger, module.TensorBoardLogger):
        wrap_class(cls, "__init__", functools.partial(_make, cls))
        if "_get_next_version" in vars(cls):
            wrap_class(cls, "_get_next_version", _next_version)
    if hasattr(module.csv_logs, "_ExperimentWriter"):
        wrap_class(module.csv_logs._ExperimentWriter, "_check_log_dir_exists", _open_table)
        wrap_class(module.csv_logs._ExperimentWriter, "log_metrics", _add_row)
