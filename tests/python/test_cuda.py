"""The rank's own CUDA generator. Only these tests may skip."""

import json
import os
from pathlib import Path

import pytest
import torch

import cases
import ranks
import rngckpt
from test_exact import assert_exact

# This way of asking starts no CUDA context, which the forked ranks could not use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def test_a_save_starts_no_cuda_context():
    def job():
        rngckpt.save("c", 1)
        return torch.cuda.is_initialized()

    assert not ranks.alone(job)
    assert "torch.cuda" not in json.loads(Path("c.rng.json").read_text())["ranks"][0]["states"]


def test_each_rank_gets_its_own_device_back_although_a_seed_is_queued():
    def draw():
        return torch.rand(4, device="cuda").tolist()

    def save(rank):
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.manual_seed(rank)
        draw()
        rngckpt.save("c", 1)
        return draw()

    def restore(rank, restoring):
        torch.manual_seed(99)
        if rank:
            torch.cuda.set_device(rank % torch.cuda.device_count())
        if restoring:
            rngckpt.restore("c", 1)
        return draw()

    saved = ranks.run(2, save)
    assert saved[0] != saved[1]
    assert ranks.run(2, restore, True) == saved != ranks.run(2, restore, False)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_lightning_resumes_exactly(precision, tmp_path, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    saves = ("epochs", "on_train_batch_end")
    assert_exact(cases.Case(saves=saves, accelerator="cuda", precision=precision, accumulate=2, hooks=True), tmp_path)
