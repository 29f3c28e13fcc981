"""Which run a process is. Each start is a new interpreter with the shim, and does what a first step does."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from test_launchers import site  # noqa: F401

SCRIPT = """
import json, multiprocessing, os, pathlib, sys
fold, place, everything = os.getenv("FOLD"), os.environ.get("MASTER_PORT"), dict(os.environ)
from rngckpt._runs import launch
import helper

def train():
    said, run = launch.difference(), launch.current()
    launch.set_working(True)
    pathlib.Path("log.txt").write_text(os.urandom(8).hex())
    pathlib.Path("part").mkdir()
    pathlib.Path("part/state.json").write_text("{}")
    os.rename("part", f"saved-{len(os.listdir())}x{os.urandom(3).hex()}")
    print(json.dumps({"said": said, **run._asdict()}))

if __name__ == "__main__":
    launch.current()
    for path in pathlib.Path().glob("**/*.*"):
        if path.suffix in (".yaml", ".txt", ".json", ".bin"):
            path.read_bytes()
    if "--child" in sys.argv:
        child = multiprocessing.get_context("spawn").Process(target=train)
        child.start()
        child.join()
    else:
        train()
    if os.path.exists("finishes"):
        launch.set_working(False)
"""
JOB, REQUEUED = {"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}


@pytest.fixture
def start(site, monkeypatch):  # noqa: F811
    Path("work").mkdir()
    monkeypatch.chdir("work")
    for name, text in {
        "train.py": SCRIPT,
        "helper.py": "",
        "config.yaml": "lr: 1",
        "data.bin": "\0",
        "log.txt": "",
    }.items():
        Path(name).write_text(text)
    site["PYTHONPATH"] += ":" + site["PYTHONPATH"].replace("/shim", "/python")

    def run(*arguments, says="", **variables):
        done = subprocess.run([sys.executable, "train.py", *arguments], env=site | variables, capture_output=True)
        assert done.returncode == 0 and (says.encode() in done.stderr if says else not done.stderr), done.stderr
        return json.loads(done.stdout)

    site.update({name: os.environ[name] for name in ("RNGCKPT_LIBRARY", "LD_LIBRARY_PATH") if name in os.environ})
    return run


def append(name):
    time.sleep(0.02)  # a file's time is coarser than the clock
    with open(name, "a") as file:
        file.write("\n# edited")


@pytest.mark.parametrize("name", ["train.py", "helper.py", "config.yaml", "override.yaml"])
def test_an_edit_makes_another_run_except_in_a_requeued_job(start, name):
    first = start(**JOB)
    append(name)
    requeued = start(**REQUEUED)
    assert (requeued["folder"], requeued["said"], requeued["changed"]) == (first["folder"], "", name)
    assert requeued["requeued"] and requeued["edited"]
    if name != "override.yaml":  # which the requeued job has now trained with
        other = start(SLURM_JOB_ID="8")
        assert f"differs in {name};" in other["said"] and not other["known"] and other["folder"] != first["folder"]


@pytest.mark.parametrize("arguments", [(), ("--child",)])
def test_a_new_or_a_missing_file_makes_another_run_and_the_first_is_found_again(start, arguments):
    first = start(*arguments)
    append("override.yaml")
    second = start(*arguments)
    assert "differs in override.yaml;" in second["said"] and second["folder"] != first["folder"]
    os.unlink("override.yaml")
    assert start(*arguments)["folder"] == first["folder"]
    os.unlink("config.yaml")
    assert "differs in config.yaml;" in start(*arguments)["said"]


@pytest.mark.parametrize("arguments", [(), ("--child",)])
def test_its_own_outputs_its_data_and_variables_that_it_never_asked_for_are_no_configuration(start, arguments):
    first = start(*arguments, MASTER_PORT="1", SITE_SLOT="1")
    append("data.bin")
    again = start(*arguments, MASTER_PORT="2", SITE_SLOT="2")
    assert (again["folder"], again["known"], again["changed"], again["requeued"]) == (first["folder"], True, "", False)


def test_another_runs_configuration_is_not_this_ones(start):
    Path("train.py").write_text(SCRIPT.replace("**/*.*", "{}.yaml").replace('.yaml"):', '.yaml".format(sys.argv[1])):'))
    Path("other.yaml").write_text("lr: 2")
    start("other")
    first = start("config")
    append("other.yaml")
    assert start("config")["folder"] == first["folder"] != start("other")["folder"]


def test_a_variable_that_the_script_has_read_counts(start):
    first = start(FOLD="1")
    assert "differs in $FOLD;" in start(FOLD="2")["said"]
    assert start(FOLD="1")["folder"] == first["folder"]
    assert start(FOLD="3", RNGCKPT_RESUME="always")["changed"] == "$FOLD"


@pytest.mark.parametrize(
    ("first", "second", "in_a_requeue", "in_a_new_job"),
    [
        ("--lr=0.1", "--lr=0.2", False, False),
        ("--fold=1", "--fold=2", False, False),
        ("--name=brave-otter", "--name=calm-heron", True, False),
        ("--port=29501", "--port=31007", True, False),
        ("--day=2020-01-01", "--day=2020-01-02", True, False),
        (time.strftime("%F/01-02-03"), time.strftime("%F/04-05-06"), True, True),
    ],
)
def test_which_arguments_may_differ(start, first, second, in_a_requeue, in_a_new_job):
    for name, variables, expected in (("requeue", REQUEUED, in_a_requeue), ("new", {}, in_a_new_job)):
        start(first, RNGCKPT_NAME=name, **JOB)
        assert start(second, RNGCKPT_NAME=name, **variables)["known"] == expected


def test_the_source_that_counts_is_the_one_that_runs(start):
    Path("train.py").write_text(
        SCRIPT.replace("import helper", "import helper, rngckpt_start; rngckpt_start.keep_source()")
    )
    start(**JOB)
    append("helper.py")
    again = start(**REQUEUED, says="runs its earlier source")
    assert (again["known"], again["changed"], again["edited"]) == (True, "", False)


def test_a_requeued_job_learns_that_the_run_had_finished(start):
    Path("finishes").touch()
    assert not start(**JOB)["finished"]
    assert start(**REQUEUED)["finished"]
