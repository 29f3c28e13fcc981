"""Accelerate, Fabric and fully_shard, in scripts that save and load for themselves."""

import functools
import subprocess
from pathlib import Path

import pytest

import scripts
import starts
from scripts import Options

pytestmark = pytest.mark.usefixtures("without_snapshots")


def accelerate(**loading):
    return functools.partial(scripts.accelerate, **loading)


def saves_on_the_main_process(options):
    def save_state(accelerator):
        if accelerator.is_main_process:
            accelerator.save_state("partial")

    return scripts.accelerate(options, save_state)


def keeps_its_gradients(options):
    return scripts.sharded(options, before_batch=lambda _optimizer: None)


ACCELERATE = {
    "at an epoch's end": (accelerate(), Options(dies=10, validate=True, workers=1, persistent=True), 1),
    "skip_first_batches on three ranks": (
        accelerate(),
        Options(dies=11, every=4, validate=True, workers=1, persistent=True),
        3,
    ),
    "on the last batch": (accelerate(use_seedable_sampler=True), Options(dies=10, every=6, validate=True), 1),
    "accumulation": (accelerate(), Options(dies=7, every=4, accumulate=2), 2),
    "dispatched": (accelerate(dispatch_batches=True), Options(dies=11, every=4), 2),
    "saved by the main process alone": (saves_on_the_main_process, Options(dies=11, every=4), 2),
}
STATEFUL = {
    "in the first epoch": ({}, Options(dies=7, every=4, workers=1), 2),
    "in a later one": ({"use_seedable_sampler": True}, Options(dies=11, every=4, validate=True), 1),
    "at an epoch's end": ({}, Options(dies=10, workers=1, persistent=True), 1),
}


@pytest.mark.needs("accelerate")
@pytest.mark.parametrize("name", ACCELERATE)
@pytest.mark.full
def test_accelerate(name):
    starts.assert_exact(*ACCELERATE[name])


@pytest.mark.needs("accelerate", "torchdata")
@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.full
def test_accelerate_with_a_stateful_loader(name):
    loading, options, size = STATEFUL[name]
    starts.assert_exact(accelerate(use_stateful_dataloader=True, **loading), options, size)


@pytest.mark.needs("accelerate")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.full
def test_a_script_that_skips_into_the_wrong_epoch_is_not_exact(size):
    script, options = functools.partial(scripts.accelerate, epochs_back=1), Options(dies=17, every=14)
    resumed = starts.killed_and_submitted_again(script, options, size)
    assert resumed.endings != starts.whole(script, options, size).endings
    assert "not exact: " in starts.verdict(resumed) and "[other-epoch]" in starts.verdict(resumed)


@pytest.mark.needs("accelerate")
def test_a_save_of_all_ranks_needs_neither_another_step_nor_the_jobs_directory():
    options = Options(dies=-8, every=4)
    starts.start(scripts.accelerate, options, 2)
    Path("job").rename("gone")
    assert (
        starts.start(scripts.accelerate, Options(every=4), 2, job=8).endings
        == starts.whole(scripts.accelerate, options, 2).endings
    )


@pytest.mark.needs("lightning")
@pytest.mark.parametrize(
    ("size", "every"), [(1, 4), *(pytest.param(*each, marks=pytest.mark.full) for each in [(3, 0), (2, 4)])]
)
def test_fabric(size, every):
    starts.assert_exact(scripts.fabric, Options(dies=11, every=every, validate=True, workers=1, persistent=True), size)


@pytest.mark.needs("fsdp2")
@pytest.mark.parametrize(("script", "size", "every"), [(scripts.sharded, 3, 0), (keeps_its_gradients, 2, 4)])
@pytest.mark.full
def test_fully_shard(script, size, every):
    starts.assert_exact(script, Options(dies=11, every=every, validate=True), size)
    checkpoint = Path("job", f"step-{every * 2 or 6}")
    shown = subprocess.run(["rng-ckpt", "show", checkpoint], capture_output=True, text=True, check=True).stdout
    assert f"{size} ranks" in shown or f"ranks {size}" in " ".join(shown.split())
    assert (checkpoint / "rng-rank-1.data").exists()
