"""Checkpoints that earlier releases wrote. Never write them again: add a new one when a layout changes.

    python tests/python/test_golden.py NAME    writes tests/golden/python/NAME.ckpt and NAME.json

The job adds up random integers, so its results do not depend on a machine's floating point.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

import cases
import ranks
from datasets_that_draw import seed_all
from rngckpt.lightning import RNGCheckpoint

GOLDEN = Path(__file__).parents[1] / "golden" / "python"


def draws():
    return [random.getrandbits(8), int(np.random.randint(256)), int(torch.randint(256, ()))]


class Integers(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([index, *draws()])


class Adder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.rng = np.random.default_rng(1)
        self.trace = []

    def training_step(self, batch, batch_idx):
        numbers = [*batch[0].tolist(), *draws(), int(self.rng.bit_generator.random_raw()) % 256]
        self.trace.append([self.weight.item(), *numbers])
        self.log("sum", float(sum(numbers)), on_epoch=True, on_step=False, reduce_fx="sum")
        return self.weight * sum(numbers)

    def on_train_epoch_end(self):
        self.trace.append(self.trainer.callback_metrics["sum"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def trace(callbacks, checkpoint=None):
    seed_all(1)
    module = Adder()
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "enable_checkpointing": False}
    loader = DataLoader(Integers(), shuffle=True, num_workers=1, persistent_workers=True)
    with ranks.heard():
        cases.make_trainer(pl, 1, ".", callbacks=callbacks, **options).fit(module, loader, ckpt_path=checkpoint)
    return module.trace


@pytest.mark.parametrize("name", ["0.1.0-lightning-2.2", pytest.param("0.1.0-lightning-2.6", marks=pytest.mark.newest)])
def test_an_earlier_releases_checkpoint_resumes_exactly(name):
    checkpoint, expected = GOLDEN / f"{name}.ckpt", json.loads((GOLDEN / f"{name}.json").read_text())
    subprocess.run(["rng-ckpt", "verify", checkpoint], check=True)
    assert ranks.alone(trace, [RNGCheckpoint()], checkpoint) == expected != ranks.alone(trace, [], checkpoint)


def write(name):
    class Saver(pl.Callback):
        def on_train_batch_end(self, trainer, _module, _outputs, _batch, batch_idx):
            if (trainer.current_epoch, batch_idx) == (0, 2):  # between two batches of one step
                trainer.save_checkpoint(GOLDEN / f"{name}.ckpt")

    (GOLDEN / f"{name}.json").write_text(json.dumps(trace([RNGCheckpoint(), Saver()])) + "\n")


if __name__ == "__main__":
    write(sys.argv[1])
