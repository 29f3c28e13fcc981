"""A Lightning job that knows nothing of rng-ckpt. It resumes from the checkpoint that it finds in its directory.

While the file `slow` exists, it says "waiting" at step 7 and crawls from there on.
"""

import hashlib
import os
import random
import time
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

RESTART = os.environ.get("SLURM_RESTART_COUNT", "0")
TASKS = int(os.environ.get("SLURM_NTASKS", "1"))


def say(text):
    print(f"{text}\n", end="", flush=True)


class Samples(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.sin(torch.arange(4.0) * index) + 0.1 * random.random()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1))

    def setup(self, stage):
        random.seed(self.global_rank)
        torch.manual_seed(self.global_rank)

    def on_train_start(self):
        say(f"{self.global_rank} starts at {self.global_step}")

    def training_step(self, batch):
        if self.global_step >= 7 and Path("slow").exists():
            say("waiting")
            time.sleep(1)
        return (self.net(batch) - batch.sum(1, keepdim=True)).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def on_train_end(self):
        weights = repr([parameter.tolist() for parameter in self.parameters()])
        say(f"{self.global_rank} result {hashlib.sha256(weights.encode()).hexdigest()} {random.random().hex()}")


class MeetInAFile(lightning.pytorch.strategies.DDPStrategy):
    """torch's default meeting place would listen on every interface."""

    def setup_distributed(self):
        self.set_world_ranks()
        store = Path(f"store-{os.environ['SLURM_JOB_ID']}-{RESTART}").absolute()
        dist.init_process_group("gloo", store.as_uri(), rank=self.global_rank, world_size=self.world_size)
        super().setup_distributed()


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        num_nodes=TASKS,
        devices=1,
        strategy=MeetInAFile() if TASKS > 1 else "auto",
        max_steps=100,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(
            ".", "saved", every_n_train_steps=5, enable_version_counter=False
        ),
    )
    newest = max(Path().glob("*.ckpt"), key=os.path.getmtime, default=None)
    trainer.fit(Model(), DataLoader(Samples(), 2, shuffle=True), ckpt_path=newest)
    time.sleep(0.2)  # torch aborts if gloo is still freeing tensors when the interpreter ends


if __name__ == "__main__":
    main()
