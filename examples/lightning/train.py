"""An ordinary multi-node Lightning script. Submitted with the plugin's flag, it resumes exactly as it stands.

It names no checkpoint to resume from, and writes to a new folder at every start.
"""

import hashlib
import os
import random
import time

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset


class NoisyPoints(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self) -> None:
        self.points = torch.randn(128, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        time.sleep(0.04)  # as if it were read from a disk
        point = self.points[index]
        noise = torch.from_numpy(np.random.normal(0, 0.1, 8)).float()
        return (point + noise) * (0.5 + random.random()), point.sum(0, keepdim=True)


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Dropout(0.3), torch.nn.Linear(32, 1)
        )

    def on_train_start(self) -> None:
        if self.global_step and self.trainer.is_global_zero:
            print("resumed at step", self.global_step, flush=True)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main() -> None:
    rank = int(os.environ.get("SLURM_PROCID", "0"))
    nodes = int(os.environ.get("SLURM_NNODES", "1"))
    lightning.seed_everything(0, verbose=False)
    model = Model()
    torch.manual_seed(100 + rank)
    np.random.seed(100 + rank)
    random.seed(100 + rank)

    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        num_nodes=nodes,
        devices=int(os.environ.get("SLURM_NTASKS", "1")) // nodes,
        max_epochs=6,
        callbacks=[ModelCheckpoint(time.strftime("outputs/%Y-%m-%d_%H-%M-%S"))],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(NoisyPoints(), batch_size=4, shuffle=True))

    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    print(f"{rank} result {hashlib.sha256(weights).hexdigest()}\n", end="", flush=True)
    time.sleep(0.2)  # torch aborts if gloo is still freeing tensors when the interpreter ends


if __name__ == "__main__":
    main()
