"""MLflow's client, which its own functions, Lightning, Trainer and Accelerate all go through."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from .._base.patches import Function, wrap_class
from .._script.files import unobserved
from .._session import logs
from .ledger import Entry, is_on

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, Run


class _Followed(NamedTuple):
    stream: logs.Stream
    parameters: dict[str, str]  # an earlier start's. MLflow refuses another value, such as a dated folder


_runs: dict[str, _Followed] = {}


def _points(client: MlflowClient, run_id: str) -> Iterator[logs.Record]:
    for name in client.get_run(run_id).data.metrics:
        yield from ((name, each.step) for each in client.get_metric_history(run_id, name))


def _create(original: Function, client: MlflowClient, *args: object, **kwargs: object) -> Run:
    if not is_on():
        return original(client, *args, **kwargs)
    entry, run = Entry[str]("mlflow", kwargs.get("run_name")), None
    with contextlib.suppress(Exception):  # it was deleted, or this start has another store
        if entry.earlier:
            client.update_run(entry.earlier, "RUNNING")
            run = client.get_run(entry.earlier)
    if run is None:
        run, entry.earlier = original(client, *args, **kwargs), None
    run_id = entry.first(run.info.run_id)
    _runs[run_id] = _Followed(entry.stream(functools.partial(_points, client, run_id)), dict(run.data.params))
    return run


def _log_metric(
    original: Function,
    client: MlflowClient,
    run_id: str,
    key: str,
    value: float,
    timestamp: int | None = None,
    step: int | None = None,
    *args: object,
    **kwargs: object,
) -> object:
    if run_id in _runs and not _runs[run_id].stream.is_new(key, step or 0):
        return None
    return original(client, run_id, key, value, timestamp, step, *args, **kwargs)


def _log_param(
    original: Function, client: MlflowClient, run_id: str, key: str, value: object, *args: object, **kwargs: object
) -> object:
    first = _runs[run_id].parameters.get(key, value) if run_id in _runs else value
    result = original(client, run_id, key, first, *args, **kwargs)
    return value if result is first else result


def _log_batch(
    original: Function,
    client: MlflowClient,
    run_id: str,
    metrics: Sequence[Metric] = (),
    params: Sequence[Param] = (),
    *args: object,
    **kwargs: object,
) -> object:
    if run := _runs.get(run_id):
        metrics = [each for each in metrics if run.stream.is_new(each.key, each.step or 0)]
        params = [each for each in params if each.key not in run.parameters]
    return original(client, run_id, metrics, params, *args, **kwargs)


def _on_files(original: Function, *args: object, **kwargs: object) -> object:
    """A store is no file of the run's: a second set-up must find it, and a resume must not turn it back."""
    with unobserved():
        return original(*args, **kwargs)


def install(module: ModuleType) -> None:
    if store := vars(module).get("FileStore"):
        for name, method in list(vars(store).items()):
            if inspect.isfunction(method) and (name == "__init__" or not name.startswith("_")):
                wrap_class(store, name, _on_files)
        return
    wrappers = {"create_run": _create, "log_metric": _log_metric, "log_param": _log_param, "log_batch": _log_batch}
    for name, wrapper in wrappers.items():
        wrap_class(module.MlflowClient, name, wrapper)
