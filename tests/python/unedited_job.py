"""A Lightning job that knows nothing of rng-ckpt, for tests that start it with a real launcher.

It works in the current directory, resumes from the checkpoint that it finds there, and writes the digest of its final
weights and optimizer state to the file `result`.
"""

import argparse
import hashlib
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader, Dataset

RESTART = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
BATCHES = 0


class Samples(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.sin(torch.arange(4.0) * index) + 0.1 * (random.random() + np.random.randn())


class Model(pl.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1))
        self.options = options

    def setup(self, stage):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(self.global_rank)

    def on_train_start(self):
        self.first_step = self.global_step

    def signal(self, place):
        """Each start of the job gets the stop signal at another place."""
        if self.options.signal_in[RESTART:][:1] != [place] or self.global_step < self.first_step + 2:
            return
        done = Path(f"signalled-{RESTART}-{self.global_rank}")  # an attribute would come back at the next start
        if done.exists():
            return
        if place == "slurm":
            Path("waiting").touch()
            while Path("waiting").exists():
                time.sleep(0.05)
        elif self.trainer.global_rank == self.trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        done.touch()

    def loss(self, batch):
        return (self.net(batch) - batch.sum(1, keepdim=True)).pow(2).mean()

    def training_step(self, batch, batch_idx):
        global BATCHES
        BATCHES += 1
        self.signal("step")
        self.signal("slurm")
        return self.loss(batch) * (1 + BATCHES / 100)

    def validation_step(self, batch, batch_idx):
        self.signal("validation")
        self.log("val", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def on_train_end(self):
        moments = [value for state in self.trainer.optimizers[0].state.values() for value in state.values()]
        digest = hashlib.sha256(repr([value.tolist() for value in (*self.parameters(), *moments)]).encode())
        if self.trainer.is_global_zero:
            Path("result").write_text(f"{self.global_step} {digest.hexdigest()}\n")


class MeetInAFile(pl.strategies.DDPStrategy):
    """torch's default meeting place would listen on every interface."""

    def setup_distributed(self):
        self.set_world_ranks()
        store = Path(f"store-{os.environ['LAUNCH']}-{RESTART}").absolute()
        dist.init_process_group("gloo", store.as_uri(), rank=self.global_rank, world_size=self.world_size)
        super().setup_distributed()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--start-method", default="popen")
    parser.add_argument("--independent", action="store_true", help="each task is a job of its own")
    parser.add_argument("--sudden-exit", action="store_true")
    parser.add_argument("--signal-in", nargs="*", default=[], choices=["step", "validation", "slurm"])
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    plugins = []
    if options.independent:
        os.chdir(f"task-{os.environ['SLURM_PROCID']}")
        plugins = [LightningEnvironment()]
        pl.utilities.rank_zero_only.rank = 0
    torch.manual_seed(0)
    alone = options.nodes * options.devices == 1
    trainer = pl.Trainer(
        accelerator="cpu",
        num_nodes=options.nodes,
        devices=options.devices,
        strategy="auto" if alone else MeetInAFile(start_method=options.start_method),
        plugins=plugins,
        max_steps=options.steps,
        limit_val_batches=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=pl.callbacks.ModelCheckpoint(".", "saved", every_n_train_steps=5, enable_version_counter=False),
    )
    # With no path, Lightning under Slurm takes the checkpoint of its last auto-requeue.
    path = "saved.ckpt" if os.path.exists("saved.ckpt") and not options.signal_in else None
    trainer.fit(Model(options), DataLoader(Samples(), 2, shuffle=True), DataLoader(Samples(), 2), ckpt_path=path)
    if options.sudden_exit:
        time.sleep(trainer.global_rank)  # the others are still running when rank 0 ends
        Path(f"survived-{trainer.global_rank}").touch()
        os._exit(0)
    time.sleep(0.2)  # torch aborts if gloo is still freeing tensors when the interpreter ends


if __name__ == "__main__":
    main()
