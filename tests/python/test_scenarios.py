"""One table of scenarios, on every integration: a resume ends with the bits of an unbroken run, or says why not.

CI runs each scenario where it passes through an integration's own code, and `./dev test full` runs it everywhere.
RNGCKPT_TEST_SEEDS=FIRST:END sweeps other seeded combinations.
"""

import os
import random
import re
import subprocess
import traceback
from pathlib import Path

import pytest
import torch

import cases
import datasets_that_draw as data
import loops
import ranks
import rngckpt
from conftest import OLDEST
from rngckpt._base import versions
from rngckpt._session.snapshot import Snapshot
from rngckpt._torch import compat

SEEDS = range(*map(int, os.environ.get("RNGCKPT_TEST_SEEDS", "1:3").split(":")))
SIZES = (3, 2, 1, 1)
NEWEST = ("Accelerate", "Trainer")

SCENARIOS = loops.NAMED | {
    "constant buffers that differ by rank": loops.Job(ranks=2, quirk="own buffer", epochs=1),
    "training changes eval() and requires_grad": loops.Job(quirk="freezing"),
    "a named tuple, a Counter, a defaultdict and a channels_last tensor": loops.Job(quirk="containers", epochs=1),
    "a restored epoch from which no batch is taken": loops.Job(limit=2, loader="own generators"),
    "buffers in a validation that bypasses DDP": loops.Job(ranks=2, buffers=True, validate="epochs", batches=2),
}
COMMON = ("persistent workers, at an epoch's end",)
QUIRKS = list(SCENARIOS)[len(loops.NAMED) :]
OWN = {
    "Lightning": QUIRKS[:3],
    "PyTorch": ("3 ranks", "IterableDataset", "the loader's own generator", "between two micro-batches", *QUIRKS[2:]),
    "Fabric": (),
    "Accelerate": ("a dataset's and a model's own generators",),
    "Trainer": ("a dataset's and a model's own generators", "gradient accumulation"),
}

loops.preload(newest=not OLDEST)


def param(framework, *values, name=None, full=False):
    marks = [pytest.mark.newest] * (framework in NEWEST) + [pytest.mark.full] * full
    return pytest.param(framework, *values, id=f"{framework}-{name}" if name else framework, marks=marks)


everywhere = pytest.mark.parametrize("framework", [param(each) for each in loops.INTEGRATIONS])


def assert_exact(framework, job, directory, control):
    def on_rank(_rank):
        whole, outcomes = loops.check_here(framework, job, True, directory / "ours")
        without, diverging = loops.check_here(framework, job, False, directory / "plain", lambda paths: paths[:control])
        return whole, without, outcomes, diverging

    wholes, withouts, outcomes, diverging = zip(*ranks.run(job.ranks, on_rank, environment=ranks.CHECKED))
    assert [whole.warnings for whole in wholes] == [[]] * job.ranks
    assert wholes == withouts, "rng-ckpt changed the uninterrupted run"
    assert len({tuple(whole.losses) for whole in wholes}) == job.ranks, "the ranks' streams must differ"
    outcomes = cases.merged(outcomes)
    assert outcomes
    assert [outcome for outcome in outcomes if not outcome.exact or outcome.warnings] == [], job
    assert "verified" in [each["verdict"] for each in ranks.resumes()]
    assert not control or not all(outcome.exact for outcome in cases.merged(diverging)), "this case shows nothing"


@pytest.mark.parametrize(
    ("framework", "job"),
    [
        param(each, job, name=name, full=name not in (*COMMON, *OWN[each]))
        for each in loops.INTEGRATIONS
        for name, job in SCENARIOS.items()
        if loops.can_run(each, job)
    ],
)
def test_scenario(framework, job, tmp_path):
    # At an epoch's end the frameworks that save generators can be exact by themselves.
    by_itself = job.saves == "epochs" and not (job.persistent or job.ranks > 2) and framework in (*NEWEST, "Lightning")
    assert_exact(framework, job, tmp_path, control=0 if by_itself else 3 if job.loader == "iterable" else 1)


@pytest.mark.parametrize(
    ("framework", "seed"), [param(each, seed, name=seed, full=True) for each in loops.FRAMEWORKS for seed in SEEDS]
)
def test_seeded_combination(framework, seed, tmp_path):
    assert_exact(framework, loops.drawn(seed, framework, SIZES[seed % len(SIZES)]), tmp_path, control=0)


# ---- When it cannot be exact.


def train(framework, job, into, checkpoint=None, prepare=lambda rank: None, ours=True, **environment):
    """Each rank's result, or its error and whether the global generators are as they were before the restore."""

    def on_rank(rank):
        prepare(rank)
        loops.Plain.expects_position = False
        before, apply = [], rngckpt._session.session.Session._apply

        def noting(*arguments):
            before.append(random.getstate())
            try:
                apply(*arguments)
            finally:
                before.append(random.getstate())

        rngckpt._session.session.Session._apply = noting
        try:
            return loops.train(framework, job, ours, Path(into).absolute(), checkpoint)
        except rngckpt.Error as error:
            return str(error), before[:1] == before[1:]

    return ranks.run(job.ranks, on_rank, environment=environment)


def first_checkpoint(framework, job):
    return train(framework, job, "whole"), min(Path("whole").absolute().glob("*.ckpt"))


def _is_restoring():
    return any(frame.f_code.co_name == "set_parts" for frame, _ in traceback.walk_stack(None))


def _broken_dataset(_rank):
    iterate = data.Stream.__iter__

    def failing(self):
        if _is_restoring():
            raise OSError("the shard is gone")
        return iterate(self)

    data.Stream.__iter__ = failing


def _broken_buffer(rank):
    copy = torch.Tensor.copy_

    def failing(self, other, *arguments):
        if rank and _is_restoring():
            raise RuntimeError("out of memory")
        return copy(self, other, *arguments)

    torch.Tensor.copy_ = failing


@everywhere
@pytest.mark.parametrize(
    ("job", "prepare", "cause"),
    [
        (loops.Job(loader="iterable", epochs=1), _broken_dataset, "the shard is gone"),
        (loops.Job(ranks=2, quirk="own buffer", epochs=1), _broken_buffer, "out of memory"),
    ],
    ids=["loader", "model"],
)
@pytest.mark.full
def test_a_part_that_cannot_be_restored_fails_every_rank_unless_the_user_asks_to_go_on(framework, job, prepare, cause):
    _, path = first_checkpoint(framework, job)
    refusals = train(framework, job, "refused", path, prepare)
    assert [(cause in text, unchanged) for text, unchanged in refusals] == [(True, True)] * job.ranks
    first, *_ = train(framework, job, "resumed", path, prepare, RNGCKPT_ON_MISMATCH="warn")
    assert "not exact: step 1, rank 0: [not-restored]" in first.warnings[0]
    assert cause in first.warnings[0]
    assert first.losses


@pytest.mark.parametrize("framework", [param(each) for each in ("PyTorch", *NEWEST)])
def test_a_manifest_that_cannot_be_read_is_an_error_even_then(framework):
    _, path = first_checkpoint(framework, job := loops.Job(epochs=1))
    manifest = path / "rng.json" if path.is_dir() else Path(f"{path}.rng.json")
    manifest.unlink()
    os.mkfifo(manifest)
    ((text, _),) = train(framework, job, "resumed", path, RNGCKPT_ON_MISMATCH="warn")
    assert "not a regular file" in text


@everywhere
@pytest.mark.full
def test_a_reason_that_only_the_last_rank_has_is_shown_at_the_save_and_at_the_resume(framework):
    job = loops.Job(ranks=2, quirk="stateless", epochs=1)
    (whole, other), path = first_checkpoint(framework, job)
    resumed, _ = train(framework, job, "resumed", path)
    assert other.warnings == []
    for text in (*whole.warnings, resumed.warnings[0]):
        assert "rng-ckpt: " in text
        assert re.search(r"not exact: (step 1, )?rank 1: .stateless", text)
    assert len(whole.warnings) == 1


@everywhere
def test_a_bug_of_ours_on_one_rank_turns_all_off_and_the_job_goes_on(framework):
    def plant(rank):
        if rank and framework == "PyTorch":
            compat.is_standard_loader = None
        elif rank:
            Snapshot.digests = lambda _: 1 / 0

    job = loops.Job(ranks=2, epochs=1)
    plain, results = train(framework, job, "plain", ours=False), train(framework, job, "whole", prepare=plant)
    assert [result[:2] for result in results] == [result[:2] for result in plain]
    assert [["[internal]" in text for text in result.warnings] for result in results] == [[True], []]
    assert len(list(Path("whole").glob("*.ckpt"))) == len(list(Path("plain").glob("*.ckpt")))


@everywhere
def test_a_newer_release_gets_one_line(framework, capfd):
    def prepare(_rank):
        versions.RANGES["torch"] = "0.1", "1.0"

    train(framework, loops.Job(ranks=2, epochs=1, batches=1), "whole", prepare=prepare)
    assert capfd.readouterr().err.count(f"rng-ckpt: torch {torch.__version__} is newer than") == 1


@pytest.mark.newest
def test_trainer_killed_before_its_last_file_leaves_latest_at_the_checkpoint_before():
    def job():
        import transformers

        save = transformers.TrainerState.save_to_json
        transformers.TrainerState.save_to_json = lambda self, path: save(self, path) if self.global_step < 2 else 1 / 0
        with pytest.raises(ZeroDivisionError):
            loops.Trainer(loops.Job(), True).make("out").train()

    ranks.alone(job, environment={"RNGCKPT_DIR": "job"})
    assert os.path.exists("out/checkpoint-2/rng_state.pth")
    assert subprocess.check_output(["rng-ckpt", "latest", "job"], text=True).endswith("checkpoint-1\n")
