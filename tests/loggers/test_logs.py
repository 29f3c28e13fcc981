"""A job that is killed twice leaves the logs of an unbroken one, in the real libraries."""

import contextlib
import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.internal.datastore import DataStore

JOB = Path(__file__).with_name("job.py")
SHIM = JOB.parents[2] / "python" / "shim"
LOSSES = ("loss", "train/loss")


def start(kind, directory, kill=None, flag=True, every=""):
    directory.mkdir(exist_ok=True)
    if kill:
        (directory / "kill").symlink_to(str(kill))
    environment = {"PYTHONPATH": f"{SHIM}:{SHIM.parent}", "RNGCKPT_DIR": "job" * flag, "HF_HUB_OFFLINE": "1"}
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    environment |= {"MLFLOW_TRACKING_URI": (directory / "mlruns").as_uri(), "HOME": str(directory)}
    environment |= {"RNGCKPT_EVERY": every} if every else {}
    command = [sys.executable, JOB, kind]
    done = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == (-signal.SIGKILL if kill else 0), done.stderr
    assert "not exact" not in done.stderr
    assert kill or not every or ": verified" in done.stderr, done.stderr


def _wandb_rows(path):
    with contextlib.closing(DataStore()) as store:
        store.open_for_scan(path)
        records = [Record.FromString(each) for each in iter(store.scan_data, None)]
    for row in (each.history for each in records if each.HasField("history")):
        values = {each.key or each.nested_key[0]: each.value_json for each in row.item}
        yield from ((row.step.num, json.loads(values[name])) for name in LOSSES if name in values)


def curves(directory):
    """For each logger, the loss curve of each of its runs."""
    import mlflow  # once its telemetry is off

    events = [EventAccumulator(str(each)).Reload() for each in {f.parent for f in directory.rglob("*tfevents*")}]
    tables = [list(csv.DictReader(each.read_text().splitlines())) for each in directory.rglob("metrics.csv")]
    client, offline = mlflow.MlflowClient((directory / "mlruns").as_uri()), {}
    runs = [each.info.run_id for each in client.search_runs([e.experiment_id for e in client.search_experiments()])]
    for path in sorted(directory.rglob("offline-run-*/*.wandb"), key=lambda each: each.parent.name):
        offline.setdefault(path.name, []).extend(_wandb_rows(path))
    folders = {each.parent.resolve() for name in ("*.ckpt", "checkpoint-*") for each in directory.rglob(name)}
    folders = {each for each in folders if directory / "job" not in each.parents}
    return {
        "TensorBoard": [
            [(e.step, e.value) for name in LOSSES if name in each.Tags()["scalars"] for e in each.Scalars(name)]
            for each in events
        ],
        "CSV": tables,
        "MLflow": [
            sorted((e.step, e.value) for name in LOSSES for e in client.get_metric_history(each, name)) for each in runs
        ],
        "W&B": list(offline.values()),
        "checkpoints": [sorted(os.listdir(each)) for each in folders],
    }


@pytest.mark.parametrize(("kind", "every"), [("plain", ""), ("plain", "3steps"), ("lightning", ""), ("trainer", "")])
def test_each_logger_has_one_run_with_each_step_once(kind, every, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    start(kind, tmp_path / "whole", flag=False)
    expected = curves(tmp_path / "whole")
    assert [len(curve) for name in ("TensorBoard", "MLflow", "W&B") for curve in expected[name]] == [12] * 3
    for kill in (7, 10, None):
        start(kind, tmp_path / "killed", kill, every=every)
    assert curves(tmp_path / "killed") == expected
