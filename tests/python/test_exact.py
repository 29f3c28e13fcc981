"""A Lightning job resumed from any of its checkpoints ends with the bits of the job that never stopped.

RNGCKPT_TEST_SEEDS=FIRST:END sweeps other seeded combinations than the few that are run by default.
"""

import os

import pytest

import cases
import ranks
from conftest import OLDEST
from rngckpt.lightning import RNGCheckpoint

SEEDS = range(*map(int, os.environ.get("RNGCKPT_TEST_SEEDS", "100:104" if OLDEST else "0:6").split(":")))
SIZES = (1, 2, 1, 3, 1, 4)
QUICK = {  # between them they take most ways through the code
    "within an epoch, and its last batch",
    "the module's hooks draw",
    "persistent workers",
    "the loader's own generator",
    "a map-style and an iterable loader",
    "StatefulDataLoader, a dataset with state",
    "sanity check, validation within an epoch",
    "metrics summed over an epoch",
    "manual optimization",
    "3 ranks",
}


def ours(_pl):
    return [RNGCheckpoint()]


def plain(_pl):
    return []


def _some(checkpoints):
    """Every third, unless these are the full tests or there are few."""
    return checkpoints if os.environ.get("RNGCKPT_TEST_FULL") or len(checkpoints) < 6 else checkpoints[::3]


def assert_exact(case, directory):
    def on_rank(_rank):
        whole, outcomes = cases.check_here(case, ours, directory / "ours", _some)
        without, diverging = cases.check_here(case, plain, directory / "plain", _first)
        return whole, without, outcomes, diverging

    wholes, withouts, outcomes, diverging = zip(*ranks.run(case.ranks, on_rank, environment=ranks.CHECKED))
    assert wholes == withouts, "the callback changed the uninterrupted run"
    assert len({tuple(whole.losses) for whole in wholes}) == case.ranks, "the ranks' streams must differ"
    outcomes = cases.merged(outcomes)
    assert outcomes
    wrong = [outcome for outcome in outcomes if not outcome.exact or outcome.warnings]
    assert not wrong, f"{wrong[0]} in {case}"
    assert "verified" in [each["verdict"] for each in ranks.resumes()]
    assert not cases.merged(diverging)[0].exact, "plain Lightning is exact here, so this shows nothing"


def _first(checkpoints):
    """The first from after a step: a run that is seeded alike can be exact from before any."""
    later = [path for path in checkpoints if "-000-" not in path.stem and "-001-on_train_batch_start" not in path.stem]
    return later[:1]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            case,
            id=name,
            marks=[pytest.mark.newest] * case.needs_torchdata() + [pytest.mark.full] * (name not in QUICK),
        )
        for name, case in cases.NAMED.items()
    ],
)
def test_named_case(case, tmp_path):
    assert_exact(case, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("seed", SEEDS)
def test_seeded_combination(seed, tmp_path):
    assert_exact(cases.drawn(seed, SIZES[seed % len(SIZES)], torchdata=not OLDEST), tmp_path)


@pytest.mark.newest
def test_the_package_named_lightning(tmp_path):
    assert_exact(cases.Case(package="lightning.pytorch", validate=2, scheduler="summed", hooks=True), tmp_path)
