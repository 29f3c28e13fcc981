"""Lightning under ModelParallelStrategy, in a script that names no checkpoint."""

import dataclasses
import functools
import signal
import subprocess
from pathlib import Path

import pytest
import torch

import scripts
import starts
from scripts import Options

pytestmark = pytest.mark.needs("lightning", "fsdp2")


def split_tensors(net, mesh):
    """No parameter may be replicated, since the ranks' streams differ."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    net.norm, net.last.bias = torch.nn.Identity(), None
    parallelize_module(net, mesh, {"first": ColwiseParallel(), "last": RowwiseParallel()})


def never_saves(options):
    return scripts.lightning(options, saves=False)


EXACT = {
    "FSDP2 on three ranks": (3, Options(dies=11, every=4, validate=True, workers=1, persistent=True), {}),
    "at an epoch's end, with accumulation": (2, Options(dies=5, accumulate=2, validate=True), {}),
    "tensor parallelism": (
        2,
        Options(dies=11, every=4, validate=True),
        {"shard": split_tensors, "mesh": "tensor_parallel"},
    ),
    "into one file": (2, Options(dies=11, every=4), {"save_distributed_checkpoint": False}),
}
SLOW = {"tensor parallelism", "at an epoch's end, with accumulation", "into one file"}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.full] * (name in SLOW)) for name in EXACT])
@pytest.mark.full
def test_it_resumes_by_itself(name):
    size, options, settings = EXACT[name]
    script = functools.partial(scripts.lightning, **settings)
    control = functools.partial(scripts.lightning_with_last_checkpoint, **settings)
    resumed = starts.assert_exact(script, options, size, control=control, again=starts.killed_and_resumed)
    assert resumed.said[0].startswith("resuming from")


def test_each_rank_writes_its_own_data_into_a_directory_that_the_command_reads():
    starts.start(scripts.lightning, Options(dies=5, every=4), 2)
    (checkpoint,) = Path("out").iterdir()
    assert {"rng.json", "rng-rank-0.data", "rng-rank-1.data"} <= {each.name for each in checkpoint.iterdir()}
    assert b"rng_ckpt_data" not in (checkpoint / "meta.pt").read_bytes()
    assert "ranks     2" in subprocess.run(["rng-ckpt", "show", checkpoint], capture_output=True, text=True).stdout


@pytest.mark.full
def test_a_directory_whose_writing_was_cut_short_is_not_taken():
    starts.start(scripts.lightning, Options(dies=5, every=4), 2)
    for name in ("rng.json", "meta.pt"):
        next(Path("out").glob(f"*/{name}")).unlink()
    again = starts.start(scripts.lightning, Options(every=4), 2, restart=1)
    assert again.endings == starts.whole(scripts.lightning, Options(every=4), 2).endings


@pytest.mark.full
def test_periodic_checkpoints_are_directories_of_which_one_is_kept():
    options = Options(dies=11, validate=True)
    resumed = starts.killed_and_resumed(never_saves, options, 2, RNGCKPT_EVERY="0.000001")
    assert resumed.endings == starts.whole(never_saves, options, 2).endings
    assert "not exact" not in starts.verdict(resumed) and len(list(Path("job/job").rglob("meta.pt"))) == 1
    again = starts.start(never_saves, options, 2, directory="job", restart=2)
    assert again.endings == resumed.endings and "had finished" in again.said[0]


def test_the_stop_signal_ends_in_a_save_and_two_steps_to_compare():
    options = Options(every=100, batches=12)
    stopped = starts.start(scripts.lightning, dataclasses.replace(options, signal=(3, signal.SIGUSR1)), 2)
    assert stopped.endings == [0, 0]
    resumed = starts.start(scripts.lightning, options, 2, restart=1)
    assert "verified (the state matches, and 2 repeated steps" in starts.verdict(resumed)
    assert resumed.endings == starts.whole(scripts.lightning, options, 2).endings
