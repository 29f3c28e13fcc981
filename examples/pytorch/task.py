"""What the examples in this folder train: a small network with dropout, on data with random noise."""

from __future__ import annotations

import hashlib
import os
import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

EPOCHS = 2
BATCH = 4
SAVE_EVERY = 2  # steps


class NoisyPoints(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    def __init__(self) -> None:
        self.points = torch.randn(48, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        point = self.points[index]
        noise = torch.from_numpy(np.random.normal(0, 0.1, 8)).float()
        return {"x": (point + noise) * (0.5 + random.random()), "labels": point.sum(0, keepdim=True)}


class Net(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(8, 33), torch.nn.Tanh(), torch.nn.Dropout(0.3), torch.nn.Linear(33, 1)
        )

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.mse_loss(self.layers(x), labels)}


def seed(rank: int) -> None:
    """Give each rank streams of its own."""
    random.seed(100 + rank)
    np.random.seed(100 + rank)
    torch.manual_seed(100 + rank)


def join_ranks() -> tuple[int, int]:
    """Start torch.distributed under torchrun or srun, and return the rank and the number of ranks.

    Under srun, set MASTER_ADDR and MASTER_PORT, or set RENDEZVOUS to a URL such as file:///shared/new-file.
    """
    rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
    size = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
    if size > 1 and not dist.is_initialized():
        dist.init_process_group("gloo", os.environ.get("RENDEZVOUS", "env://"), rank=rank, world_size=size)
    return rank, size


def report(rank: int, model: Any) -> None:
    """Print a digest of the weights and of this rank's next random number."""
    weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    digest = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in [*weights, torch.rand(1)]))
    print(f"{rank} result {digest.hexdigest()}\n", end="", flush=True)
