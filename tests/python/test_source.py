"""A requeued job runs the source that it started with."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# The shim calls keep_source as torch's import ends. All but one of these tests save that import's seconds.
TRAIN = """
    import inspect, multiprocessing, sys
    import early
    {torch}
    from package import late

    def show(who):
        print(who, "{word}", early.WORD, late.WORD, inspect.getsource(late).strip(), flush=True)

    if __name__ == "__main__":
        show("parent")
        child = multiprocessing.get_context("spawn").Process(target=show, args=["child"])
        if "alone" not in sys.argv:
            child.start(), child.join()
        if "fails" in sys.argv:
            raise ValueError("{word}")
        sys.exit(3)
    """


def write(word, torch="import rngckpt_start; rngckpt_start.keep_source()"):
    os.makedirs("package", exist_ok=True)
    texts = {"train.py": textwrap.dedent(TRAIN).format(word=word, torch=torch), "package/__init__.py": ""}
    for name, text in (texts | dict.fromkeys(["early.py", "package/late.py"], f"WORD = {word!r}\n")).items():
        Path(name).write_text(text)


def start(*arguments, job=7, restart=0, began=None, **variables):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}/python/shim:{ROOT}/python", "RNGCKPT_DIR": "job", **variables}
    environment |= {"SLURM_JOB_ID": str(job), "SLURM_RESTART_COUNT": str(restart)}
    environment |= {"SLURM_RNGCKPT_BEGAN": str(began or time.time_ns())}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=120)


def shown(word, who=("parent", "child")):
    return [f"{each} {word} {word} {word} WORD = {word!r}" for each in who]


@pytest.mark.parametrize("command", [["train.py"], ["./train.py"], ["-m", "train"]])
def test_it_runs_the_first_source_and_says_so_once_and_a_new_job_runs_the_new(command):
    write("first")
    assert start(*command).stderr == ""
    assert start(*command, restart=1).stderr == ""
    write("edited")
    for restart in (2, 3):
        again = start(*command, restart=restart)
        assert (again.returncode, again.stdout.splitlines()) == (3, shown("first"))
        assert again.stderr.count("\n") == 1 and "train.py has changed since this job first started" in again.stderr
    assert start(*command, job=8).stdout.splitlines() == shown("edited")


@pytest.mark.full
def test_so_do_the_ranks_of_torchrun():
    command = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1", "train.py", "alone"]
    write("first", "import torch")
    start(*command)
    write("edited", "import torch")
    assert start(*command, restart=1).stdout.splitlines() == shown("first", ["parent"])


def test_so_it_does_if_the_files_are_gone_and_a_traceback_shows_that_source():
    write("first")
    start("train.py", "alone")
    for name in ("train.py", "early.py", "package/late.py"):
        os.remove(name)
    again = start("train.py", "alone", "fails", restart=1)
    assert (again.returncode, again.stdout.splitlines()) == (1, shown("first", ["parent"]))
    assert again.stderr.splitlines()[1:] == [
        "Traceback (most recent call last):",
        f'  File "{os.getcwd()}/train.py", line 16, in <module>',
        '    raise ValueError("first")',
        "ValueError: first",
    ]


def test_a_trace_function_sees_the_earlier_script():
    script = "import rngckpt_start, sys\nrngckpt_start.keep_source()\n"
    Path("train.py").write_text(
        script + "sys.settrace(lambda *each: print(each[1]))\n(lambda: 0)()\nsys.settrace(None)"
    )
    start("train.py")
    Path("train.py").write_text("")
    assert start("train.py", restart=1).stdout == "call\n"


@pytest.mark.parametrize("generated_in", [0, 1])
def test_what_the_job_generates_is_run_as_it_is(generated_in):
    for restart, word in enumerate(["first", "second"]):
        write(word)
        done = start("train.py", "alone", restart=restart, began=(restart == generated_in) * (time.time_ns() - 10**10))
    assert (done.stdout.splitlines(), done.stderr) == (shown("second", ["parent"]), "")


def test_a_copy_that_others_can_write_is_not_run():
    write("first")
    start("train.py", "alone")
    write("edited")
    os.chmod("job/.source/7", 0o770)
    assert start("train.py", "alone", restart=1).stdout.splitlines() == shown("edited", ["parent"])


def test_a_python_that_imports_no_torch_keeps_nothing():
    write("first", torch="")
    assert start("train.py").returncode == 3 and not os.path.exists("job")
