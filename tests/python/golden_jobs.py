"""The jobs whose checkpoints are in tests/golden/python. They add up random integers, so that their results do not
depend on a machine's floating point. Each returns a trace of its steps, and saves within its first epoch.

    python tests/python/golden_jobs.py LAYOUT JOB    writes LAYOUT-JOB.ckpt and LAYOUT-JOB.json there

Never write a golden file again, and never change what a job computes: add a new file when a layout changes.
"""

import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

import cases
import ranks
import rngckpt
from datasets_that_draw import seed_all

GOLDEN = Path(__file__).resolve().parents[1] / "golden" / "python"
WORKER = {"num_workers": 1, "persistent_workers": True}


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


def lightning(_rank, ours, load=None, save=None):
    class Saver(pl.Callback):
        def on_train_batch_end(self, trainer, _module, _outputs, _batch, batch_idx):
            if (trainer.current_epoch, batch_idx) == (0, 2):  # between two batches of one step
                trainer.save_checkpoint(save)

    seed_all(1)
    module = Adder()
    callbacks = [rngckpt.lightning.RNGCheckpoint()] * ours + [Saver()] * bool(save)
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "enable_checkpointing": False}
    loader = DataLoader(Integers(), shuffle=True, **WORKER)
    cases.make_trainer(pl, 1, ".", callbacks=callbacks, **options).fit(module, loader, ckpt_path=load)
    return module.trace


class Net(torch.nn.Module):
    def __init__(self, rank, trace):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("total", torch.zeros(()))
        self.rng, self.note = np.random.default_rng(rank), trace.append

    def forward(self, x):
        numbers = [*x[0].tolist(), *draws(), int(self.rng.bit_generator.random_raw()) % 256]
        self.note([self.weight.item(), self.total.item(), *numbers])
        self.total += sum(numbers)
        return {"loss": self.weight * sum(numbers)}


def _loop(model, optimizer, loader, resumed, save):
    """It steps after every second batch, and saves between two such."""
    for epoch in range(2):
        getattr(loader, "set_epoch", lambda _: None)(epoch)
        for index, batch in enumerate(loader, int(resumed and epoch == 0)):
            model(batch)["loss"].backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
            if save and (epoch, index) == (0, 0):
                save()


def _parts(rank):
    seed_all(1 + rank)
    net = Net(rank, trace := [])
    return net, torch.optim.SGD(net.parameters(), lr=1), DataLoader(Integers(), shuffle=True, **WORKER), trace


def pytorch(rank, ours, load=None, save=None):
    net, optimizer, loader, trace = _parts(rank)
    model = torch.nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
    if ours:
        model, loader = rngckpt.pytorch.track(model, loader)
    if load:
        net.load_state_dict(torch.load(load, weights_only=True))
        ours and rngckpt.restore(load)

    def write():
        rngckpt.save(save, 1)
        rank or torch.save(net.state_dict(), save)

    _loop(model, optimizer, loader, bool(load), save and write)
    return trace


def fabric(rank, ours, load=None, save=None):
    import lightning_fabric

    net, optimizer, loader, trace = _parts(rank)
    runner = lightning_fabric.Fabric(accelerator="cpu", devices=1)
    model, loader = runner.setup_module(net), runner.setup_dataloaders(loader)
    if ours:
        model, loader = rngckpt.fabric.track(runner, model, loader)
    state = {"model": model, "optimizer": optimizer}
    if load:
        runner.load(load, state)
    _loop(model, optimizer, loader, bool(load), save and (lambda: runner.save(save, state)))
    return trace


def accelerate(rank, ours, load=None, save=None):
    from accelerate import Accelerator

    *parts, trace = _parts(rank)
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(*parts)
    if ours:
        model, loader = rngckpt.accelerate.track(accelerator, model, loader)
    if load:
        accelerator.load_state(load)
    _loop(model, optimizer, loader, bool(load), save and (lambda: accelerator.save_state(save)))
    return trace


def trainer(rank, ours, load=None, save=None):
    import transformers

    transformers.logging.set_verbosity_error()
    settings = {"num_train_epochs": 2, "per_device_train_batch_size": 1, "save_steps": 2, "max_grad_norm": 0}
    settings |= {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "remove_unused_columns": False}
    settings |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[], **settings)
    runner = transformers.Trainer(Net(rank, trace := []), arguments, lambda x: {"x": torch.stack(x)}, Integers())
    if ours:
        rngckpt.transformers.track(runner)
    runner.train(load and str(load))
    if save:
        shutil.copytree("out/checkpoint-2", save, ignore=shutil.ignore_patterns("training_args.bin"))
    return trace


def run(job, ours, load=None, save=None):
    """Every rank's trace. A checkpoint of another torch warns of that, which does not matter to integers."""

    def on_rank(rank):
        with ranks.heard():
            return globals()[job.partition("-")[0]](rank, ours, load, save)

    return ranks.run(2 if job == "pytorch" else 1, on_rank)


if __name__ == "__main__":
    path = GOLDEN / "-".join(sys.argv[1:])
    os.chdir(tempfile.mkdtemp())
    traces = run(sys.argv[2], True, save=f"{path}.ckpt")
    before = 2 if sys.argv[2] == "trainer" else 3 if sys.argv[2].startswith("lightning") else 1
    rest = [trace[before:] for trace in traces]
    Path(f"{path}.json").write_text(json.dumps(rest if len(rest) > 1 else rest[0]) + "\n")
