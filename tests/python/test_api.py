"""rngckpt.save, latest, restore, register and should_stop, alone and over torch.distributed."""

import datetime
import json
import os
import random
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import ranks
import rngckpt
from datasets_that_draw import noise, seed_all
from rngckpt._torch.ranks import Ranks, StoreGroup


class Counter:
    def __init__(self, count=0, broken=False):
        self.count, self.broken = count, broken

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        random.random()
        if self.broken and state["count"] != self.count:
            raise ValueError("will not")
        self.count = state["count"]


def failure(call, *args):
    try:
        call(*args)
    except rngckpt.Error as error:
        return str(error)
    return ""


def save(rank, step=5):
    seed_all(rank)
    own = np.random.default_rng(rank)
    rngckpt.register("own", own)
    rngckpt.register("counter", Counter(rank + 1))
    noise()
    if step is not None:
        rngckpt.save("model.pt", step)
        Path("model.pt").touch()
    return [noise() + own.random() for _ in range(3)], rank + 1


def restore(_rank, step=5):
    seed_all(99)
    own, counter = np.random.default_rng(99), Counter()
    rngckpt.register("own", own)
    rngckpt.register("counter", counter)
    if step is not None:
        assert rngckpt.restore(Path("model.pt"), step) == step
    return [noise() + own.random() for _ in range(3)], counter.count


@pytest.mark.parametrize("size", [1, 3])
def test_each_rank_goes_on_with_its_own_streams(size):
    unsaved = ranks.run(size, save, None)
    assert len({repr(each[0]) for each in unsaved}) == size
    assert ranks.run(size, save) == unsaved
    assert ranks.run(size, restore) == unsaved
    assert ranks.run(size, restore, None) != unsaved
    manifest = json.loads(Path("model.pt.rng.json").read_text())
    assert size == 1 or manifest["exchange"] == "direct"
    assert {"python.random", "numpy.global", "torch.cpu", "own"} <= set(manifest["ranks"][-1]["states"])


def test_latest_names_the_last_save():
    def job(_rank):
        first = rngckpt.latest()
        rngckpt.save(None, 1)
        second = rngckpt.latest()
        assert rngckpt.restore(second.checkpoint) == 1
        rngckpt.save("a b%s.pt", np.int64(2))
        Path("a b%s.pt").touch()
        dist.barrier()
        return first, tuple(second), tuple(rngckpt.latest())

    expected = None, (None, 1), (os.path.abspath("a b%s.pt"), 2)
    assert ranks.run(2, job, environment={"RNGCKPT_DIR": "job"}) == [expected] * 2


def _register_as_saved(broken=False):
    rngckpt.register("own", np.random.default_rng(0))
    rngckpt.register("counter", Counter(broken=broken))


MISFITS = {
    "will not": lambda rank: _register_as_saved(broken=rank == 1),
    "is not registered": lambda rank: rank or _register_as_saved(),
    "is not in the checkpoint": lambda rank: (_register_as_saved(), rank and rngckpt.register("x", random.Random())),
    "but is now python.Random": lambda rank: [
        rngckpt.register("counter", Counter()),
        rngckpt.register("own", random.Random() if rank else np.random.default_rng()),
    ],
}


@pytest.mark.parametrize("cause", MISFITS)
def test_one_ranks_misfit_fails_all_and_changes_nothing(cause):
    def job(rank):
        MISFITS[cause](rank)
        seed_all(7)
        expected = noise()
        seed_all(7)
        return failure(rngckpt.restore, "model.pt", 5), noise() == expected

    ranks.run(2, save)
    for text, unchanged in ranks.run(2, job):
        assert cause in text
        assert unchanged


@pytest.mark.parametrize(
    ("checkpoint", "step", "environment", "cause"),
    [("other.pt", 5, {}, "other.pt"), ("model.pt", 6, {"RNGCKPT_ON_MISMATCH": "warn"}, "step")],
)
def test_a_restore_that_may_fail_warns_once_whatever_the_filters(checkpoint, step, environment, cause):
    def job(_rank):
        with ranks.heard() as texts:
            warnings.simplefilter("error")
            result = rngckpt.restore(checkpoint, step)
        return result, texts

    ranks.run(2, save)
    (result, texts), other = ranks.run(2, job, environment=environment)
    assert (result, len(texts), other) == (None, 1, (None, []))
    assert cause in texts[0]


def test_resizing_keeps_old_streams_and_makes_distinct_new_ones():
    saved = ranks.run(2, save)
    assert all("saved by 2 ranks" in text for text in ranks.run(4, lambda rank: failure(restore, rank)))
    grown, again = (ranks.run(4, restore, environment={"RNGCKPT_RESIZE": "1"}) for _ in range(2))
    assert grown == again
    assert grown[:2] == saved
    assert len({repr(each[0]) for each in grown}) == 4


def test_changed_settings_on_any_rank_are_named():
    def job(rank):
        import torch

        torch.use_deterministic_algorithms(rank == 1)
        with ranks.heard() as texts:
            restore(rank)
        return texts

    ranks.run(2, save)
    (text,), () = ranks.run(2, job)
    assert "deterministic algorithms was False and is True" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("c", -1), "a step is"), (("c", 1.0), "a step is"), (("c", 2**64), "a step is"), (("c\0d", 1), "a path")],
)
def test_one_ranks_bad_argument_fails_all_and_the_next_save_works(arguments, cause):
    def job(rank):
        return failure(rngckpt.save, *(arguments if rank else ("c", 1))), failure(rngckpt.save, "d", 2)

    for first, second in ranks.run(2, job):
        assert cause in first
        assert second == ""
    assert os.listdir() == ["d.rng.json"]


@pytest.mark.parametrize(
    ("name", "thing", "cause"),
    [
        ("", random.Random(), "1 to 255"),
        ("a\0b", random.Random(), "1 to 255"),
        ("torch.cpu", random.Random(), "own"),
        ("taken", random.Random(), "already"),
        ("number", 4, "int is no generator"),
        ("system", random.SystemRandom(), "SystemRandom"),
    ],
)
def test_bad_registrations_are_refused(name, thing, cause):
    def job():
        rngckpt.register("taken", random.Random())
        return failure(rngckpt.register, name, thing)

    assert cause in ranks.alone(job)


@pytest.mark.parametrize("absent", [0, 1])
@pytest.mark.parametrize("earlier_saves", [0, 1])
def test_no_rank_waits_for_ever(absent, earlier_saves):
    def job(rank):
        dist.barrier()
        for step in range(earlier_saves):
            rngckpt.save("c", step)
        return rank == absent or failure(rngckpt.save, "c", 9)

    assert "RNGCKPT_TIMEOUT" in ranks.run(2, job, environment={"RNGCKPT_TIMEOUT": "1.5"})[1 - absent]


def test_all_ranks_stop_in_the_same_turn():
    def job(rank):
        turn = 0
        while not rngckpt.should_stop():
            turn += 1
            time.sleep(0.001)
            if (rank, turn) == (2, 20):
                signal.raise_signal(signal.SIGUSR2)
        return turn

    (turn,) = set(ranks.run(3, job, environment={"RNGCKPT_SIGNAL": "TERM,SIGUSR2"}))
    assert turn >= 20


def test_saves_go_on_after_torchs_group_has_ended():
    def job(rank):
        rngckpt.save("c", 1)
        dist.barrier()
        dist.destroy_process_group()
        rngckpt.save("c", 2)
        return rngckpt.restore("c")

    assert ranks.run(3, job) == [2] * 3


def test_the_store_carries_messages_of_every_size():
    def job(rank):
        group = StoreGroup(dist.group.WORLD)
        messages = [random.Random(rank).randbytes(size) for size in (0, 1, 0, 4 << 20, (4 << 20) + 1, 7)]
        return [group.scatter(group.gather(mine)) == mine for mine in messages]

    assert ranks.run(3, job) == [[True] * 6] * 3


def _sockets():
    return sum("socket" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())


def test_a_leaf_of_the_tree_holds_one_more_socket():
    def job(_rank):
        dist.barrier()
        before = _sockets()
        rngckpt.save("c", 1)
        return _sockets() - before

    assert ranks.run(5, job) == [4, 1, 1, 1, 1]


def test_with_a_bad_address_the_store_takes_over_and_rank_0_says_so():
    def job(rank):
        with ranks.heard() as texts:
            return save(rank), texts

    (_, (text,)), (_, others) = outcomes = ranks.run(2, job, environment={"RNGCKPT_ADDRESS": "no such host"})
    assert ("RNGCKPT_ADDRESS" in text, others) == (True, [])
    assert json.loads(Path("model.pt.rng.json").read_text())["exchange"] == "torch.distributed"
    assert ranks.run(2, restore) == [result for result, _ in outcomes]


@pytest.mark.parametrize(
    ("hours", "environment", "seconds"), [(3, {}, 10800), (0.01, {}, 1800), (3, {"RNGCKPT_TIMEOUT": "70"}, 70)]
)
def test_we_wait_as_long_as_the_programs_own_group_unless_told(hours, environment, seconds):
    def job(rank):
        dist.barrier()
        dist.destroy_process_group()
        timeout = datetime.timedelta(hours=hours)
        dist.init_process_group("gloo", Path("store").absolute().as_uri(), timeout, 2, rank)
        return Ranks().context().group.timeout

    assert ranks.run(2, job, environment=environment) == [seconds] * 2


def python(code, **environment):
    command = [sys.executable, "-c", code]
    path = str(Path(rngckpt.__file__).parents[1])
    return subprocess.run(
        command, env={**os.environ, "PYTHONPATH": path, **environment}, capture_output=True, text=True
    )


def test_a_program_without_numpy_or_torch_imports_neither():
    code = """if 1:
        import random, sys, rngckpt
        rngckpt.save("c", 1)
        first = random.random()
        rngckpt.restore("c", 1)
        print(first == random.random(), "numpy" in sys.modules, "torch" in sys.modules)"""
    assert python(code).stdout == "True False False\n"


def test_a_missing_library_is_named_with_the_way_out():
    done = python("import rngckpt; rngckpt.latest()", RNGCKPT_LIBRARY="/nowhere/lib.so")
    assert "cannot load /nowhere/lib.so" in done.stderr
    assert "RNGCKPT_LIBRARY" in done.stderr


def test_under_torchrun_the_group_must_have_started():
    done = python("import rngckpt; rngckpt.latest()", TORCHELASTIC_RUN_ID="x", WORLD_SIZE="2")
    assert "init_process_group before" in done.stderr
