"""Checkpoints that earlier releases wrote resume exactly. golden_jobs.py says how to add one."""

import json
import subprocess

import pytest

import golden_jobs
import loops
from conftest import OLDEST

loops.preload(newest=not OLDEST)

NEWEST = ("lightning-2.6", "fabric", "accelerate", "trainer")


def golden(path):
    job = path.stem.partition("-")[2]
    return pytest.param(path, job, id=path.stem, marks=[pytest.mark.newest] * (job in NEWEST))


@pytest.mark.parametrize(("checkpoint", "job"), [golden(path) for path in sorted(golden_jobs.GOLDEN.glob("*.ckpt"))])
def test_an_earlier_releases_checkpoint_resumes_exactly(checkpoint, job):
    expected = json.loads(checkpoint.with_suffix(".json").read_text())
    expected = expected if job == "pytorch" else [expected]
    subprocess.run(["rng-ckpt", "verify", checkpoint], check=True)

    def resumed(ours):  # a trace that the module keeps may come back with its earlier steps
        return [trace[-len(rest) :] for trace, rest in zip(golden_jobs.run(job, ours, checkpoint), expected)]

    assert resumed(True) == expected != resumed(False)
