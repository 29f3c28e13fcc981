"""How long a periodic checkpoint of 400 MB holds up a Lightning fit, against two other ways to write it.

python bench/stall_cost.py [--rounds N]
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed.checkpoint as dcp

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "python"))

from turns import begin, report

import cases
from rngckpt._session import background
from rngckpt.lightning import RNGCheckpoint


class Model(pl.LightningModule):
    """Each step ends in a periodic checkpoint, and the next begins with the peers' saves."""

    def __init__(self, directory: str) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(2000, 2000, bias=False) for _ in range(25)))
        self.directory, self.ended = directory, 0.0
        self.times: list[tuple[float, float, float]] = []

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layers[0](batch).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.001)

    def on_train_batch_end(self, *_: object) -> None:
        self.ended = time.perf_counter()

    def on_train_batch_start(self, *_: object) -> None:
        ours = time.perf_counter() - self.ended
        background.wait()
        began = time.perf_counter()
        with open(os.path.join(self.directory, "blocking.pt"), "wb") as file:
            torch.save(self.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
        blocked = time.perf_counter()
        writing = dcp.async_save(self.state_dict(), checkpoint_id=os.path.join(self.directory, "async"))
        self.times.append((ours, blocked - began, time.perf_counter() - blocked))
        writing.result()


def main() -> None:
    rounds = begin(__doc__)
    warnings.filterwarnings("ignore", module="torch|pytorch_lightning")
    with tempfile.TemporaryDirectory(dir=".") as directory:
        os.environ.update(RNGCKPT_DIR=os.path.join(directory, "job"), RNGCKPT_EVERY="1steps")
        model, options = Model(directory), {"enable_checkpointing": False, "max_epochs": 1}
        trainer = cases.make_trainer(pl, 1, directory, callbacks=[RNGCheckpoint()], **options)
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(rounds + 2, 2000)))
    for index, peer in ((1, "torch.save and fsync"), (2, "async_save")):
        report(f"the stall of a periodic save of 400 MB against {peer}", [(t[0], t[index]) for t in model.times[2:]])


if __name__ == "__main__":
    main()
