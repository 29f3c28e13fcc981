"""A run's files after a second set-up are those of a run that was never stopped."""

import io
import os
import random
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest
import torch

import ranks
from rngckpt._script import files
from rngckpt._script.files import saving

ROOT = Path(__file__).resolve().parents[2]
IMPORTS = "import glob, json, logging, os, pathlib, shutil, sys, time\nfrom stepper import begin, steps\n"

SCRIPTS = {
    "logs": """
        early = open("early.log", "w")
        print("header", file=early)
        begin()
        logging.basicConfig(filename="train.log", filemode="w", level="INFO", format="%(message)s")
        logging.info("set up")
        with open("loss.bin", "wb") as loss:
            for step in steps(8):
                print(step, file=early), logging.info(step), loss.write(bytes([step]))
        """,
    "emptied_folder": """
        if os.path.exists("out"):
            shutil.rmtree("out")
        begin()
        os.makedirs("out", exist_ok=True)
        for name in os.listdir("out"):
            shutil.rmtree(f"out/{name}") if os.path.isdir(f"out/{name}") else os.remove(f"out/{name}")
        log = open("out/log", "w")
        for step in steps(8):
            os.makedirs(f"out/{step}/empty")
            pathlib.Path(f"out/{step}/weights").write_bytes(bytes([step]) * (5 << 20 if step == 1 else 9))
            print(step, file=log, flush=True)
        """,
    "emptied_by_a_shell": """
        begin()
        os.system("rm -rf out/*")
        os.makedirs("out", exist_ok=True)
        for step in steps(8):
            pathlib.Path(f"out/{step}").write_text(str(step))
        """,
    "refusals": """
        assert not pathlib.Path("out").exists() and os.stat in os.supports_fd
        os.mkdir("out")
        begin()
        os.makedirs("deep/er")
        once = open("out/once", "x")
        for step in steps(8):
            assert not os.path.exists(f"out/{step}") and len(os.listdir("out")) == step + 1 == len(glob.glob("out/*"))
            os.mkdir(f"out/{step}")
            open(f"deep/er/{step}", "x").close()
            print(step, file=once)
        """,
    "rotation": """
        begin()
        pathlib.Path("history").write_text("[]")
        for step in steps(8):
            os.mkdir("partial")
            pathlib.Path("partial/weights").write_text(str(step))
            os.rename("partial", f"step-{step}")
            if step >= 3:
                shutil.rmtree(f"step-{step - 3}")
            os.symlink(f"step-{step}", "link")
            os.replace("link", "last")
            history = json.loads(pathlib.Path("history").read_text())
            pathlib.Path("history").write_text(json.dumps([*history, step]))
        """,
    "dated": """
        begin()
        state = {"run": (late := f"runs/{time.time_ns()}")}
        os.makedirs(late)
        logging.basicConfig(filename=f"{late}/log", filemode="w", level="INFO", format="%(message)s")
        alone = open(time.strftime(f"%H-%M-%S.{time.time_ns() % 10**9:09}.log"), "w")
        for step in steps(8, state):
            logging.info(step), print(step, file=alone)
            pathlib.Path(state["run"], f"{step}").touch()
            pathlib.Path(late, f"by-a-library-{step}").touch()
        assert len(os.listdir("runs")) == 1
        """,
}

SPAWNS = """
    import multiprocessing, stepper
    begin()

    def rank(number, barrier):
        stepper.SNAPSHOT = stepper.SNAPSHOT[:-1] + str(number)
        if number == 0:
            os.mkdir("out/weights")
        barrier.wait()
        assert os.path.isdir("out/weights")
        with open(f"out/log-{number}", "w") as log:
            for step in steps(8, barrier=barrier.wait):
                print(number, step, file=log, flush=True)
                pathlib.Path(f"out/weights/{number}-{step}").touch()

    if __name__ == "__main__":
        os.makedirs("out", exist_ok=True)
        for path in glob.glob("out/log-*"):
            os.remove(path)
        log = open("parent.log", "w", buffering=1)
        print("begins", file=log)
        context = multiprocessing.get_context(sys.argv[1])
        barrier = context.Barrier(3, timeout=15)
        children = [context.Process(target=rank, args=(number, barrier)) for number in range(3)]
        [each.start() for each in children], [each.join() for each in children]
        if any(each.exitcode for each in children):
            os._exit(9)
        print(sorted(os.listdir("out")), file=log)
    """


def start(script, folder="work", *arguments, flag=True, **variables):
    """Returns whether it ran to its end."""
    os.makedirs(folder, exist_ok=True)
    Path("train.py").write_text(IMPORTS + textwrap.dedent(script))
    paths = [ROOT / "python" / "shim", ROOT / "python", ROOT / "tests" / "python" / "jobs"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    environment |= {"RNGCKPT_DIR": os.path.abspath(f"{folder}.dir")} if flag else {}
    environment |= {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "../train.py", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode in (0, 9) and "rng-ckpt:" not in done.stderr, done.stderr
    return done.returncode == 0


def contents(folder):
    def of(path):
        return os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()

    names = {path: re.sub(r"[\d.-]{18,}", "TIME", str(path.relative_to(folder))) for path in Path(folder).rglob("*")}
    return sorted(((name, of(path)) for path, name in names.items()), key=lambda each: each[0])


def whole(script, *arguments):
    assert start(script, "whole", *arguments, flag=False)
    return contents("whole")


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_files_are_those_of_an_unbroken_run(name):
    assert not start(SCRIPTS[name], KILL_AT_STEP=5)
    assert not start(SCRIPTS[name], KILL_AT_STEP=4)
    assert start(SCRIPTS[name])
    assert contents("work") == whole(SCRIPTS[name])


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.full) for each in range(1, 8))])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_kill_at_any_moment_of_a_resume_loses_nothing(name, seed):
    chance = random.Random(f"{name} {seed}")
    assert not start(SCRIPTS[name], KILL_AT_STEP=chance.choice([3, 4, 5]))
    for most in (20, 50, 100, 150, 10**9):
        if start(SCRIPTS[name], KILL_AT_EVENT=chance.randrange(most // 4, most)):
            break
    assert contents("work") == whole(SCRIPTS[name])


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_and_their_parent_share_a_folder(method):
    assert not start(SPAWNS, "work", method, KILL_AT_STEP=5)
    assert start(SPAWNS, "work", method)
    assert contents("work") == whole(SPAWNS, method)


def test_what_other_jobs_wrote_stays():
    script = """
        begin()
        shutil.rmtree("out", ignore_errors=True)
        os.mkdir("out")
        log, shared = open("log", "w"), open("shared", "a")
        for step in steps(8):
            print(step, file=log), print(step, file=shared, flush=True)
            if step < 5 and "KILL_AT_STEP" in os.environ:
                pathlib.Path("best").write_text("ours")
        """
    assert not start(script, KILL_AT_STEP=5)
    for name in ("out/theirs", "best", "log"):
        Path("work", name).write_text("another job's\n")
        os.utime(Path("work", name), (time.time() + 1,) * 2)
    with open("work/shared", "a") as shared:
        print("theirs", file=shared)
    assert start(script)
    assert [Path("work", name).read_text() for name in ("out/theirs", "best")] == ["another job's\n"] * 2
    assert Path("work/log").read_text() == "another job's\n3\n4\n5\n6\n7\n"
    assert Path("work/shared").read_text().split() == [*"01234", "theirs", *"34567"]


def test_a_file_that_could_not_be_kept_is_named():
    assert not start(SCRIPTS["logs"], KILL_AT_STEP=5)
    Path("work.dir/files/kept").touch()
    with pytest.raises(AssertionError, match=r"3 of the run's files could not be put back.*early\.log: no copy"):
        start(SCRIPTS["logs"])
    assert Path("work/train.log").read_text() == "set up\n3\n4\n5\n6\n7\n"


def test_a_directory_on_another_file_system_gets_copies():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert not start(SCRIPTS["emptied_folder"], KILL_AT_STEP=5, RNGCKPT_DIR=folder)
        assert start(SCRIPTS["emptied_folder"], RNGCKPT_DIR=folder)
    assert contents("work") == whole(SCRIPTS["emptied_folder"])


def test_data_that_the_first_set_up_fetched_is_not_fetched_again():
    script = """
        begin()
        if not os.path.isdir("data"):
            os.mkdir("data")
            pathlib.Path("data/points").write_text(str(os.getpid()))
            assert "KILL_AT_STEP" in os.environ
        pathlib.Path("data/points").read_text()
        list(steps(8))
        """
    assert not start(script, KILL_AT_STEP=5)
    assert start(script)


def test_a_requeued_job_that_has_no_snapshot_makes_its_folders_again():
    script = "begin()\nos.mkdir('out')\nfor step in steps(8): os.mkdir(f'out/{step}')"
    assert not start(script, KILL_AT_STEP=2)
    with pytest.raises(AssertionError, match="FileExistsError"):
        start(script)
    assert start(script, SLURM_RESTART_COUNT=1)


def test_a_set_up_that_is_not_resumed_has_its_way_and_os_is_as_it_was():
    script = """
        import posix, stepper
        begin()
        os.makedirs("out/a", exist_ok=True), open("log", "w").write("new")
        if "KILL_AT_STEP" not in os.environ:
            stepper.files.abandon()
            assert stepper.files.has_hidden() and os.stat is posix.stat
            sys.exit()
        for step in steps(8):
            open("log", "a").write("more")
        """
    assert not start(script, KILL_AT_STEP=5)
    assert start(script)
    assert Path("work/log").read_text() == "new"


def test_only_what_the_last_two_snapshots_need_is_kept_and_a_finished_run_knows_its_results():
    script = "begin()\nfor step in steps(20): pathlib.Path('status').write_text(str(step))"
    assert start(script)
    assert sorted(path.read_text() for path in Path("work.dir/files/kept").glob("*/*")) == ["14", "17"]
    files.release("work.dir/files")
    assert os.listdir("work.dir/files/kept") == [] and files.are_intact("work.dir/files")
    os.remove("work/status")
    assert not files.are_intact("work.dir/files")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("newline", [None, ""])
@pytest.mark.parametrize("ends", [["\n"], ["\r\n"], ["\n", "\r\n", "\r"]])
def test_a_text_file_under_a_for_loop_goes_on_at_its_line(encoding, newline, ends):
    chance = random.Random(0)
    text = "".join("é" * chance.randrange(90) + f"{number}{chance.choice(ends)}" for number in range(400)) + "end"
    Path("lines").write_bytes(text.encode(encoding))
    with open("lines", encoding=encoding, newline=newline) as file:
        lines = list(file)
        file.seek(0)
        seen = []
        for number, line in enumerate(file):
            seen.append(line)
            if number % 57 == 0 or number >= 399:
                with files.reopen(None, files.describe(file)) as again:
                    assert list(again) == lines[number + 1 :]
    assert seen == lines


@pytest.mark.parametrize("mode", ["w", "wb", "x", "a", "ab", "w+", "w+b"])
def test_a_file_that_is_being_written_is_continued(mode):
    first, more = (b"first", b"more") if "b" in mode else ("first", "more")
    with open("log", mode) as file:
        file.write(first)
        description = files.describe(file)
    with open("other", mode) as old:
        assert files.reopen(old, description) is old and old.name == "log"
        old.write(more)
        description = files.describe(old)
    with files.reopen(None, description) as new:
        new.write(more)
    closed = files.reopen(None, files.describe(new))
    assert (closed.closed, closed.name, closed.mode) == (True, "log", file.mode)
    assert Path("log").read_text() == "firstmoremore"


def test_what_is_no_regular_file_has_no_description():
    with open(os.devnull) as device, open("gone", "w") as gone:
        os.remove("gone")
        assert [files.describe(each) for each in (device, gone, io.StringIO(), sys.__stdout__)] == [None] * 4


class Fails:
    def __init__(self, kills):
        self.kills = kills

    def __reduce__(self):
        return os._exit(0) if self.kills else 1 / 0


def _save_everywhere(_rank, folder, atomic):
    if atomic:
        saving.install(torch)
    os.mkdir(folder), os.chdir(folder)
    for name in ("target", "private.pt", "one.pt"):
        Path(name).touch()
    os.symlink("target", "link.pt"), os.chmod("private.pt", 0o600), os.link("one.pt", "other.pt")
    for name in ("a.b.pt", "é.pt", "bare", Path("path.pt"), "link.pt", "private.pt", "one.pt", os.devnull):
        torch.save({"weights": [1.5]}, f=name)
    torch.save([1], "legacy.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(RuntimeError, match="missing does not exist"):
        torch.save([], "missing/last.pt")
    modes = {path.name: path.lstat().st_mode for path in Path().iterdir()}
    return contents("."), modes


def test_an_atomic_save_leaves_what_torch_would():
    assert ranks.run(1, _save_everywhere, "ours", True) == ranks.run(1, _save_everywhere, "theirs", False)


@pytest.mark.parametrize("atomic", [True, False])
def test_a_failure_or_a_kill_in_a_save_leaves_the_old_file(atomic):
    torch.save([1], "last.pt")
    before = Path("last.pt").read_bytes()
    if not (child := os.fork()):
        try:
            if atomic:
                saving.install(torch)
            with pytest.raises(ZeroDivisionError):
                torch.save(Fails(kills=False), "last.pt")
            torch.save(Fails(kills=True), "last.pt")
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert (Path("last.pt").read_bytes() == before) == atomic
