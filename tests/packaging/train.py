"""train.py FOLDER [CHECKPOINT]: two epochs on two ranks whose streams differ, under srun or torchrun."""

import hashlib
import os
import sys
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.5), torch.nn.Linear(16, 1))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main(folder: str, checkpoint: "str | None" = None) -> None:
    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    nodes = int(os.environ.get("SLURM_NNODES", "1"))
    torch.manual_seed(0)
    model, points = Model(), torch.randn(16, 4)
    torch.manual_seed(100 + rank)
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        num_nodes=nodes,
        devices=2 // nodes,
        max_epochs=2,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(points, batch_size=2), ckpt_path=checkpoint)
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    print(f"{rank} result {hashlib.sha256(weights).hexdigest()}\n", end="", flush=True)
    with open("/proc/self/maps") as maps:
        for path in {line.split()[-1] for line in maps if "librngckpt" in line}:
            print(f"{rank} library {path}\n", end="", flush=True)
    time.sleep(0.2)  # torch aborts if gloo is still freeing tensors when the interpreter ends


if __name__ == "__main__":
    main(*sys.argv[1:])
