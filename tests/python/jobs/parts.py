"""What the scripts of tests/cluster/resume.bats share. None of them names a checkpoint, or knows of rng-ckpt.

The test writes what is to happen to each start into the file that $PLAN names, one line each: a step, and `kill` or
`wait`. Waiting lasts while the file PLAN.waiting exists.
"""

import hashlib
import os
import random
import signal
import time
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, random_split


def tell(*words):
    print(" ".join(map(str, words)) + "\n", end="", flush=True)


def digest(values):
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def follow_plan(step):
    plan = Path(os.environ.get("PLAN", os.devnull))
    lines = plan.read_text().splitlines()[int(os.environ.get("SLURM_RESTART_COUNT", "0")) :] if plan.is_file() else []
    if lines[:1] == [f"{step} kill"]:
        os.kill(os.getpid(), signal.SIGKILL)
    if lines[:1] == [f"{step} wait"]:
        (waiting := plan.with_suffix(".waiting")).touch()
        while waiting.exists():
            time.sleep(0.05)


class Samples(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.sin(torch.arange(4.0) * index) + 0.1 * (random.random() + np.random.randn())


class Data(pl.LightningDataModule):
    def __init__(self, workers: int = 0):
        super().__init__()
        self.workers = workers
        self.train, self.validation = random_split(Samples(), [16, 8])

    def train_dataloader(self):
        return DataLoader(self.train, 4, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader(self.validation, 4)


class Model(pl.LightningModule):
    def __init__(self, settings: dict):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1))

    def setup(self, stage):
        for seed in (random.seed, np.random.seed, torch.manual_seed) if self.global_rank else ():
            seed(self.global_rank)

    def on_train_start(self):
        if self.trainer.is_global_zero:
            tell("training from step", self.global_step)

    def loss(self, batch):
        return (self.net(batch) - batch.sum(1, keepdim=True)).pow(2).mean()

    def training_step(self, batch, batch_idx):
        follow_plan(self.global_step)
        time.sleep(self.hparams.settings.get("pause", 0))
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.settings["lr"])


def options(**more):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return {"accelerator": "cpu", "max_epochs": 4, **quiet, **more}


def report(model, name=None):
    weights = [each.tolist() for each in model.parameters()]
    tell(model.global_rank if name is None else name, "result", digest((weights, torch.rand(1).item())))
