"""A plain loop, Fabric, Accelerate and Trainer, resumed from any checkpoint, end with the bits of an unbroken run.

RNGCKPT_TEST_SEEDS=FIRST:END sweeps other seeded combinations than the few that are run by default.
"""

import os

import pytest

import cases
import loops
import ranks
from conftest import OLDEST

SEEDS = range(*map(int, os.environ.get("RNGCKPT_TEST_SEEDS", "1:3").split(":")))
SIZES = (3, 2, 1, 1)
NEWEST = ("Accelerate", "Trainer")

# Each framework runs the cases that pass through code of its own. bench/exactness.py runs them all.
COMMON = ("persistent workers, at an epoch's end", "IterableDataset", "3 ranks")
OWN = {
    "PyTorch": ("2 workers", "the loader's own generator", "between two micro-batches", "buffers that differ by rank"),
    "Fabric": ("an epoch that is left early",),
    "Accelerate": ("persistent workers", "a dataset's and a model's own generators", "IterableDataset, 2 ranks"),
    "Trainer": ("a dataset's and a model's own generators", "validation after each epoch", "gradient accumulation"),
}
FAULTS = {
    "Fabric": loops.Job(limit=2),  # the restored pass is begun, but no batch is taken from it
    "Accelerate": loops.Job(limit=2, loader="own generators"),
    "Trainer": loops.Job(ranks=2, buffers=True, validate="epochs", batches=2),  # it validates without DDP
}

loops.preload(newest=not OLDEST)


def param(framework, *values, name):
    return pytest.param(
        framework, *values, id=f"{framework}-{name}", marks=[pytest.mark.newest] * (framework in NEWEST)
    )


def assert_exact(framework, job, directory, control):
    def on_rank(_rank):
        whole, outcomes = loops.check_here(framework, job, True, directory / "ours")
        without, diverging = loops.check_here(framework, job, False, directory / "plain", lambda paths: paths[:control])
        return whole, without, outcomes, diverging

    wholes, withouts, outcomes, diverging = zip(*ranks.run(job.ranks, on_rank))
    assert [whole.warnings for whole in wholes] == [[]] * job.ranks
    assert wholes == withouts, "tracking changed the uninterrupted run"
    assert len({tuple(whole.losses) for whole in wholes}) == job.ranks, "the ranks' streams must differ"
    outcomes = cases.merged(outcomes)
    assert outcomes
    assert [outcome for outcome in outcomes if not outcome.exact or outcome.warnings] == [], job
    assert not control or not all(outcome.exact for outcome in cases.merged(diverging)), "this case shows nothing"


@pytest.mark.parametrize(
    ("framework", "job"),
    [param(each, loops.NAMED[name], name=name) for each, own in OWN.items() for name in (*COMMON, *own)],
)
def test_named_case(framework, job, tmp_path):
    assert_exact(framework, job, tmp_path, control=1)


@pytest.mark.parametrize(("framework", "job"), [param(*item, name="fault") for item in FAULTS.items()])
def test_a_combination_that_once_diverged(framework, job, tmp_path):
    assert_exact(framework, job, tmp_path, control=0)


@pytest.mark.parametrize(("framework", "seed"), [param(each, seed, name=seed) for each in OWN for seed in SEEDS])
def test_seeded_combination(framework, seed, tmp_path):
    assert_exact(framework, loops.drawn(seed, framework, SIZES[seed % len(SIZES)]), tmp_path, control=0)
