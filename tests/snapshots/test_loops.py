"""Scripts with no checkpoint code, each of 18 steps, that are killed and started again."""

import os
import random
import re
import signal
import time

import pytest

from jobs import Job, unbroken

full, needs = pytest.mark.full, pytest.mark.needs
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1", "--master-port=29617")
RUNPY = ("-c", "import runpy, sys, torch; runpy.run_path(sys.argv[1], run_name='__main__')")

LOOPS = [
    pytest.param(["plain.py"], {}, id="plain"),
    pytest.param(["plain.py"], {"launcher": RUNPY}, id="runpy", marks=full),
    pytest.param(["no_optimizer.py"], {}, id="no optimizer", marks=full),
    pytest.param(["engine.py"], {}, id="in a generator"),
    pytest.param(["line_search.py"], {}, id="LBFGS", marks=full),
    pytest.param(["short_lived.py"], {}, id="short-lived objects", marks=full),
    pytest.param(["stream.py", "0"], {}, id="stream", marks=full),
    pytest.param(["stream.py", "2"], {}, id="stream with workers", marks=full),
    pytest.param(["compiled.py"], {}, id="compiled", marks=full),
    pytest.param(["accelerated.py"], {}, id="Accelerate", marks=[full, needs("accelerate")]),
    pytest.param(["woven.py"], {}, id="Fabric", marks=[full, needs("lightning")]),
    pytest.param(["replicas.py"], {"ranks": 3}, id="DDP", marks=full),
    pytest.param(["replicas.py"], {"launcher": TORCHRUN}, id="torchrun", marks=full),
    pytest.param(["replicas.py", "spawn"], {}, id="spawn", marks=full),
    pytest.param(["replicas.py", "sharded"], {"ranks": 3}, id="FSDP2", marks=[full, needs("fsdp2")]),
]


@pytest.mark.parametrize(("command", "options"), LOOPS)
def test_a_loop_goes_on_within_an_epoch(tmp_path, command, options):
    expected, job = unbroken(tmp_path, *command, **options), Job(tmp_path / "job", *command, **options)
    killed = job.start(dies=12)
    assert killed.status != 0 and not killed.said and not job.results(), killed.output
    resumed = job.start()
    assert resumed.status == 0, resumed.output
    assert re.match("resumed from step [69]: verified", resumed.line("resumed from")), resumed.output
    assert all(each.startswith(("resum", "replaying")) for each in resumed.said), resumed.output
    assert job.results() == expected.results()
    assert job.steps() <= expected.steps() + 6
    assert not job.snapshots()


@full
@pytest.mark.parametrize(
    ("command", "options"), [each for each in LOOPS if each.id in ("plain", "stream with workers", "DDP", "spawn")]
)
def test_sigterm_makes_a_snapshot(tmp_path, command, options):
    expected, job = unbroken(tmp_path, *command, **options), Job(tmp_path / "job", *command, every="3600", **options)
    stopped = job.start(dies=8, by="TERM")
    assert stopped.status != 0 and not job.results(), stopped.output
    resumed = job.start()
    assert ": verified (" in resumed.line("resumed from"), resumed.output
    assert job.results() == expected.results()
    assert job.steps() <= expected.steps() + 5


@full
def test_a_loop_whose_optimizer_never_steps_is_told_that_nothing_was_saved(tmp_path):
    start = Job(tmp_path / "job", "unseen_step.py").start()
    assert start.status == 0 and "nothing has been saved" in start.line("no snapshot of this run is taken")


@full
def test_a_variable_of_the_environment_that_training_sets_is_named(tmp_path):
    job = Job(tmp_path / "job", "no_optimizer.py")
    script, line = job.folder / "train.py", '    os.environ["LEVEL"] = str(weights)\n'
    script.write_text("import os\n" + script.read_text().replace("    outside.step()\n", "    outside.step()\n" + line))
    job.start(dies=11)
    assert re.search("unchecked .* the environment variable LEVEL", job.start().line("resumed from"))


@full
def test_without_the_flag_the_work_is_lost(tmp_path):
    job = Job(tmp_path / "job", "plain.py", flag=False)
    job.start(dies=11)
    job.start(dies=11 + 12)
    assert job.steps() == 23 and not job.results()


@full
def test_three_ranks_are_killed_at_random_moments(tmp_path):
    """Most of the time goes to snapshots, since there is one after each step. Some kills come before the first step."""
    chance = random.Random(7)
    expected = unbroken(tmp_path, "replicas.py", "long", ranks=3)
    job, verdicts = Job(tmp_path / "job", "replicas.py", "long", ranks=3, every="1steps"), []
    for _ in range(6):
        enough, processes = job.steps() + chance.choice([1, 1, 4, 9, 15]), job.begin({})
        while job.steps() < enough and processes[0].poll() is None:
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.15))
        os.killpg(processes[0].pid, signal.SIGKILL)
        verdicts += job.end(processes).said
    last = job.start()
    assert last.status == 0 and last.line("resuming from"), last.output
    assert not [each for each in verdicts + last.said if "not exact" in each]
    assert job.results() == expected.results()
    assert job.steps() < expected.steps() + 6 * 5
