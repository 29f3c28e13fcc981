"""Accelerate, Fabric and fully_shard, in scripts that save and load for themselves."""

import subprocess
from pathlib import Path

import pytest

import scripts
import starts
from scripts import Options

ACCELERATE = {
    "at an epoch's end": (1, Options(dies=10, validate=True, workers=1, persistent=True)),
    "skip_first_batches on three ranks": (3, Options(dies=11, every=4, validate=True, workers=1, persistent=True)),
    "on the last batch": (1, Options(dies=10, every=6, validate=True, style="seedable")),
    "accumulation": (2, Options(dies=7, every=4, accumulate=2)),
    "dispatched": (2, Options(dies=11, every=4, style="dispatches")),
    "saved by the main process alone": (2, Options(dies=11, every=4, style="main-saves")),
}
STATEFUL = {
    "in the first epoch": (2, Options(dies=7, every=4, workers=1, style="stateful")),
    "in a later one": (1, Options(dies=11, every=4, validate=True, style="stateful seedable")),
    "at an epoch's end": (1, Options(dies=10, workers=1, persistent=True, style="stateful")),
}


@pytest.mark.needs("accelerate")
@pytest.mark.parametrize("name", ACCELERATE)
def test_accelerate(name):
    starts.assert_exact(scripts.accelerate, *reversed(ACCELERATE[name]))


@pytest.mark.needs("accelerate", "torchdata")
@pytest.mark.parametrize("name", STATEFUL)
def test_accelerate_with_a_stateful_loader(name):
    starts.assert_exact(scripts.accelerate, *reversed(STATEFUL[name]))


@pytest.mark.needs("accelerate")
@pytest.mark.parametrize("size", [1, 2])
def test_a_script_that_skips_into_the_wrong_epoch_is_not_exact(size):
    options = Options(dies=17, every=14, style="repeats-epoch")
    resumed = starts.killed_and_resumed(scripts.accelerate, options, size)
    assert resumed.endings != starts.whole(scripts.accelerate, options, size).endings
    assert "not exact: " in starts.verdict(resumed) and "[other-epoch]" in starts.verdict(resumed)


@pytest.mark.needs("accelerate")
def test_a_save_of_all_ranks_needs_neither_another_step_nor_the_jobs_directory():
    options = Options(dies=-8, every=4)
    starts.start(scripts.accelerate, options, 2)
    Path("job").rename("gone")
    assert (
        starts.start(scripts.accelerate, Options(every=4), 2).endings
        == starts.whole(scripts.accelerate, options, 2).endings
    )


@pytest.mark.needs("lightning")
@pytest.mark.parametrize(("size", "every"), [(3, 0), (2, 4), (1, 4)])
def test_fabric(size, every):
    starts.assert_exact(scripts.fabric, Options(dies=11, every=every, validate=True, workers=1, persistent=True), size)


@pytest.mark.needs("fsdp2")
@pytest.mark.parametrize(("size", "every", "style"), [(3, 0, ""), (2, 4, "keeps-gradients")])
def test_fully_shard(size, every, style):
    starts.assert_exact(scripts.sharded, Options(dies=11, every=every, validate=True, style=style), size)
    checkpoint = Path("job", f"step-{every * 2 or 6}")
    shown = subprocess.run(["rng-ckpt", "show", checkpoint], capture_output=True, text=True, check=True).stdout
    assert f"{size} ranks" in shown or f"ranks {size}" in " ".join(shown.split())
    assert (checkpoint / "rng-rank-1.data").exists()
