"""One job in a plain loop, Fabric, Accelerate, Trainer and Lightning, stopped at every checkpoint and resumed.

    whole, outcomes = loops.check_here("Trainer", loops.NAMED["persistent workers"], True, directory)

Without rng-ckpt each job resumes as its framework's manual advises. Call it on ranks that are running already.
"""

import collections
import dataclasses
import gc
import importlib
import itertools
import logging
import os
import random
import shutil
from pathlib import Path
from typing import Optional

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import datasets_that_draw as data
import ranks
import rngckpt
from cases import BATCH, Outcome, Result, digest, make_trainer, quiet, same


@dataclasses.dataclass(frozen=True)
class Job:
    ranks: int = 1
    saves: str = "steps"  # after each optimizer step, after each of the "batches", or after each of the "epochs"
    loader: str = "shuffled"
    workers: int = 0
    persistent: bool = False
    validate: Optional[str] = None  # after every second of the "steps", or each of the "epochs"
    accumulate: int = 1
    scheduler: bool = False
    buffers: bool = False
    limit: Optional[int] = None
    epochs: int = 2
    batches: int = 3
    quirk: Optional[str] = None  # see Net

    @property
    def shares_buffers(self):
        return self.quirk != "own buffer"


Memory = collections.namedtuple("Memory", "counts lists image")


class Net(torch.nn.Module):
    def __init__(self, job, rank, losses):
        super().__init__()
        # The layers are used in another order than they are made, so DDP rebuilds its buckets.
        self.last = torch.nn.Linear(33, 1)
        self.first = torch.nn.Linear(data.WIDTH, 33)
        self.drop = torch.nn.Dropout(0.3)
        self.rng = np.random.default_rng(rank) if job.loader == "own generators" else None
        self.register_buffer("centre", torch.zeros(data.WIDTH) if job.buffers else None)
        self.note = losses.append
        self.scale = 1.0
        self.quirk, self.calls = job.quirk, 0
        self.register_buffer("offset", torch.full((), float(rank)) if job.quirk == "own buffer" else None)
        self.unreadable = random.SystemRandom() if job.quirk == "stateless" and rank else None
        self.memory = ()

    def odd_part(self):
        self.calls += 1
        if self.quirk == "freezing" and self.calls == 2:
            self.drop.eval()
            self.first.requires_grad_(False)
        if self.quirk != "containers":
            return 0 if self.offset is None else self.offset
        image = torch.ones(1, 2, 2, 2).to(memory_format=torch.channels_last)
        self.memory = memory = self.memory or Memory(collections.Counter(), collections.defaultdict(list), image)
        memory.counts[self.calls % 2] += 1
        memory.lists[self.calls].append(1)
        return memory.counts.most_common()[0][1] + len(memory.lists) + memory.image.stride(1)

    def forward(self, x, return_loss=True):
        if self.centre is not None:
            self.centre.lerp_(x.mean(0), 0.1)
            x = x - self.centre
        x = x + self.odd_part() + 0.05 * self.scale * (data.noise() + (self.rng.normal() if self.rng else 0))
        loss = (self.last(self.drop(self.first(x).tanh())) - x.sum(1, keepdim=True)).pow(2).mean()
        self.note(loss.item())
        return {"loss": loss}


def preload(newest=True):
    """Import before the ranks are forked. The oldest Python's environment has neither Accelerate nor Trainer."""
    for module in ("rngckpt.pytorch", "rngckpt.fabric", "torch._dynamo", *["rngckpt.transformers"] * newest):
        importlib.import_module(module)


def rank_of(job):
    return dist.get_rank() if job.ranks > 1 else 0


def _dataset(job, sharded):
    """With `sharded`, the framework shares one stream out among the ranks."""
    length = job.batches * BATCH * job.ranks
    if job.loader == "iterable":
        return data.Stream(length if sharded else job.batches * BATCH)
    return (data.OwnGenerators if job.loader == "own generators" else data.Noisy)(length, rank_of(job))


def _loaders(job, distribute=False, sharded=False):
    options = {"num_workers": job.workers, "persistent_workers": job.persistent}
    dataset, order = _dataset(job, sharded), {"shuffle": job.loader != "iterable"}
    if job.loader == "generator":
        order["generator"] = torch.Generator().manual_seed(1)
    elif distribute and job.ranks > 1 and order["shuffle"]:
        order = {"sampler": DistributedSampler(dataset)}
    validation = DataLoader(data.Noisy(2 * BATCH * job.ranks), BATCH, **options)
    return DataLoader(dataset, BATCH, **order, **options), validation


def _start(checkpoint):
    """How many losses came before it. A callback that held this number would look edited after a resume."""
    return int(checkpoint.stem.split("-")[-1]) if checkpoint else 0


def _result(job, net, optimizer, losses, start, warnings):
    weights = dict(net.named_parameters()) if rank_of(job) else net.state_dict()  # DDP's buffers are rank 0's
    return Result(digest(weights, optimizer.state_dict()), losses, start, warnings)


class Plain:
    """A loop of the user's own. Subclasses hand its parts to a framework."""

    expects_position = True  # false where a test makes the restore fail

    def __init__(self, job, ours):
        self.job, self.ours, self.losses = job, ours, []
        data.seed_all(100 + rank_of(job))
        self.model = self.net = Net(job, rank_of(job), self.losses)
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=0.02)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.9 if job.scheduler else 1)
        self.set_up()

    def set_up(self):
        self.loader, self.validation = _loaders(self.job, distribute=True)
        if self.job.ranks > 1:
            self.model = torch.nn.parallel.DistributedDataParallel(self.net, broadcast_buffers=self.job.shares_buffers)
        if self.ours:
            tracked = rngckpt.pytorch.track(self.model, self.loader, self.validation)
            self.model, self.loader, self.validation = tracked

    def parts(self):
        return {"model": self.net, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def save(self, path, step):
        if self.ours:
            rngckpt.save(path, step)
        if rank_of(self.job) == 0:
            torch.save({name: part.state_dict() for name, part in self.parts().items()}, path)

    def load(self, path):
        saved = torch.load(path, weights_only=True)
        for name, part in self.parts().items():
            part.load_state_dict(saved[name])
        if self.ours:
            rngckpt.restore(path)

    def batches(self, epoch, done):
        if hasattr(self.loader.sampler, "set_epoch"):
            self.loader.sampler.set_epoch(epoch)
        return itertools.islice(self.loader, done, None)

    def learn(self, batch, index):
        """Return whether the optimizer took a step."""
        if (index + 1) % self.job.accumulate:
            with self.without_sync():
                self.backward(self.model(batch)["loss"])
            return False
        self.backward(self.model(batch)["loss"])
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return True

    def without_sync(self):
        return self.model.no_sync() if self.job.ranks > 1 else torch.enable_grad()

    def backward(self, loss):
        loss.backward()

    def validate(self):
        with torch.no_grad():
            for batch in self.validation:
                self.model(batch)

    def run(self, directory, checkpoint):
        job, first, done, start = self.job, 0, 0, 0
        if checkpoint:
            first, done, start = map(int, checkpoint.stem.split("-"))
            self.load(checkpoint)

        def save(epoch, done):
            seen = start + len(self.losses)
            self.save(directory / f"{epoch:02}-{done:03}-{seen:04}.ckpt", seen)

        for epoch in range(first, job.epochs):
            if self.ours:
                self.loader.set_epoch(epoch)
                assert self.loader.position == done or not self.expects_position
            batches = self.loader if self.ours else self.batches(epoch, done)
            for index, batch in itertools.islice(enumerate(batches, done), job.limit and job.limit - done):
                stepped = self.learn(batch, index)
                if job.validate == "steps" and index % 2:
                    self.validate()
                if job.saves == "batches" or (job.saves == "steps" and stepped):
                    save(epoch, index + 1)
            done, batches = 0, None
            if job.validate == "epochs":
                self.validate()
            if job.saves == "epochs":
                save(epoch + 1, 0)
        return start


class Fabric(Plain):
    package = "lightning_fabric"

    def set_up(self):
        size = self.job.ranks
        package = importlib.import_module(self.package)
        strategy = package.strategies.DDPStrategy(broadcast_buffers=self.job.shares_buffers) if size > 1 else "auto"
        self.fabric = package.Fabric(accelerator="cpu", strategy=strategy, devices=size)
        self.fabric.launch()
        self.model, self.optimizer = self.fabric.setup(self.net, self.optimizer)
        self.loader, self.validation = self.fabric.setup_dataloaders(*_loaders(self.job))
        if self.ours:
            tracked = rngckpt.fabric.track(self.fabric, self.model, self.loader, self.validation)
            self.model, self.loader, self.validation = tracked

    def save(self, path, step):
        self.fabric.save(path, self.parts())

    def load(self, path):
        assert self.fabric.load(path, self.parts()) == {}

    def without_sync(self):
        return self.fabric.no_backward_sync(self.model)

    def backward(self, loss):
        self.fabric.backward(loss)


class Accelerate(Plain):
    def set_up(self):
        import accelerate

        # The seedable sampler is the best that Accelerate offers for resuming.
        settings = accelerate.DataLoaderConfiguration(use_seedable_sampler=self.job.loader != "generator", data_seed=5)
        ddp = accelerate.DistributedDataParallelKwargs(broadcast_buffers=self.job.shares_buffers)
        self.accelerator = accelerator = accelerate.Accelerator(
            cpu=True, kwargs_handlers=[ddp], gradient_accumulation_steps=self.job.accumulate, dataloader_config=settings
        )
        self.model, self.optimizer, self.scheduler, self.loader, self.validation = accelerator.prepare(
            self.net, self.optimizer, self.scheduler, *_loaders(self.job, sharded=True)
        )
        if self.ours:
            tracked = rngckpt.accelerate.track(accelerator, self.model, self.loader, self.validation)
            self.model, self.loader, self.validation = tracked

    def save(self, path, step):
        self.accelerator.save_state(path)

    def load(self, path):
        self.accelerator.load_state(path)

    def batches(self, epoch, done):
        loader = self.accelerator.skip_first_batches(self.loader, done) if done else self.loader
        loader.set_epoch(epoch)
        return loader

    def learn(self, batch, index):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(self.model(batch)["loss"])
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self.accelerator.sync_gradients


def collate(samples):
    return {"x": torch.stack(samples)}


class Trainer:
    def __init__(self, job, ours, callbacks=(), **options):
        self.job, self.ours, self.losses, self.callbacks, self.options = job, ours, [], list(callbacks), options
        data.seed_all(100)
        self.net = Net(job, rank_of(job), self.losses)

    def make(self, directory):
        import transformers

        job, strategies = self.job, {"steps": "steps", "epochs": "epoch", None: "no"}
        steps = job.epochs * -(-job.batches // job.accumulate)
        settings = {
            "output_dir": directory,
            "use_cpu": True,
            "ddp_backend": "gloo" if job.ranks > 1 else None,
            "ddp_find_unused_parameters": False,
            "ddp_broadcast_buffers": job.shares_buffers,
            "per_device_train_batch_size": BATCH,
            "per_device_eval_batch_size": BATCH,
            "gradient_accumulation_steps": job.accumulate,
            "num_train_epochs": job.epochs,
            "max_steps": steps if job.loader == "iterable" else -1,
            "learning_rate": 0.02,
            "lr_scheduler_type": "linear" if job.scheduler else "constant",
            "save_strategy": strategies[job.saves],
            "save_steps": 1,
            "eval_strategy": strategies[job.validate],
            "eval_steps": 2,
            "logging_steps": 2,
            "dataloader_num_workers": job.workers,
            "dataloader_persistent_workers": job.persistent,
            "data_seed": 5,
            "remove_unused_columns": False,
            "disable_tqdm": True,
            "report_to": [],
        }
        transformers.logging.set_verbosity_error()
        trainer = transformers.Trainer(
            self.net,
            transformers.TrainingArguments(**settings | self.options),
            collate,
            _dataset(job, sharded=True),
            data.Noisy(2 * BATCH * job.ranks),
            callbacks=self.callbacks,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        data.seed_all(100 + rank_of(job))  # Trainer has seeded all ranks alike
        if self.ours:
            rngckpt.transformers.track(trainer)
        return trainer

    def run(self, directory, checkpoint):
        import transformers

        losses = self.losses
        first = rank_of(self.job) == 0

        class Keep(transformers.TrainerCallback):
            """A step's checkpoint can be written twice, so each is kept under a name of its own."""

            def on_save(self, args, state, control, **kwargs):
                directory = Path(args.output_dir)
                kept = directory / f"{state.global_step:03}-{_start(checkpoint) + len(losses):04}.ckpt"
                if dist.is_initialized():
                    dist.barrier()
                if first:
                    shutil.rmtree(kept, ignore_errors=True)
                    os.rename(directory / f"checkpoint-{state.global_step}", kept)
                if dist.is_initialized():
                    dist.barrier()

        self.trainer = trainer = self.make(directory)
        trainer.add_callback(Keep())
        trainer.train(checkpoint and str(checkpoint))
        self.optimizer = trainer.optimizer
        return _start(checkpoint)


class Lightning:
    def __init__(self, job, ours):
        import pytorch_lightning as pl

        class Module(Net, pl.LightningModule):
            def training_step(self, batch, batch_idx):
                return self(batch)

            validation_step = training_step

            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
                scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9 if job.scheduler else 1)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        self.job, self.ours, self.losses = job, ours, []
        data.seed_all(100 + rank_of(job))
        self.net = Module(job, rank_of(job), self.losses)

    def run(self, directory, checkpoint):
        import pytorch_lightning as pl

        job, losses = self.job, self.losses

        def save(_self, trainer, *_):
            if job.saves != "steps" or not trainer.fit_loop._should_accumulate():
                trainer.save_checkpoint(Path(trainer.default_root_dir) / f"{_start(checkpoint) + len(losses):04}.ckpt")

        saver = type("Saver", (pl.Callback,), {f"on_train_{'epoch' if job.saves == 'epochs' else 'batch'}_end": save})
        options = {
            "callbacks": [saver()] + [rngckpt.lightning.RNGCheckpoint()] * self.ours,
            "strategy": pl.strategies.DDPStrategy(broadcast_buffers=job.shares_buffers) if job.ranks > 1 else "auto",
            "max_epochs": job.epochs,
            "limit_train_batches": job.limit,
            "accumulate_grad_batches": job.accumulate,
            "val_check_interval": 2 if job.validate == "steps" else None,
            "enable_checkpointing": False,
        }
        loader, validation = _loaders(job)
        trainer = make_trainer(pl, job.ranks, directory, **options)
        trainer.fit(self.net, loader, validation if job.validate else [], ckpt_path=checkpoint)
        self.optimizer = trainer.optimizers[0]
        return _start(checkpoint)


FRAMEWORKS = {"PyTorch": Plain, "Fabric": Fabric, "Accelerate": Accelerate, "Trainer": Trainer}
INTEGRATIONS = {"Lightning": Lightning, **FRAMEWORKS}


def train(framework, job, ours, directory, checkpoint=None):
    """One run on this rank. A resumed run is seeded as the first was, as a requeued script would be."""
    quiet()
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # Accelerate asks, although the group is running
    directory.mkdir(parents=True, exist_ok=True)
    gc.collect()  # else a worker of this run may collect the last run's workers
    with ranks.heard() as warnings:
        loop = INTEGRATIONS.get(framework, framework)(job, ours)
        start = loop.run(directory, checkpoint)
    if job.ranks > 1:
        dist.barrier()
    return _result(job, loop.net, loop.optimizer, loop.losses, start, warnings)


def check_here(framework, job, ours, directory, pick=list):
    """Return the uninterrupted run, and this rank's outcome for each of its checkpoints that `pick` keeps.

    One more outcome is for a second resume, from the first checkpoint that a resumed run wrote.
    """
    directory, outcomes = Path(directory), []
    gc.freeze()  # collections need not walk through all that has been imported
    whole = train(framework, job, ours, directory / "whole")

    def resume(checkpoint, label):
        into = directory / str(len(outcomes))
        resumed = train(framework, job, ours, into, checkpoint)
        outcomes.append(Outcome(label, same(resumed, whole), resumed.warnings))
        return sorted(into.glob("*.ckpt"))

    written = [resume(path, path.stem) for path in pick(sorted((directory / "whole").glob("*.ckpt")))]
    for paths in [paths for paths in written if paths][:1]:
        resume(paths[0], f"twice, then from {paths[0].stem}")
    return whole, outcomes


NAMED = {
    "epoch's end": Job(saves="epochs", epochs=3),
    "within an epoch, and its last batch": Job(),
    "2 workers": Job(workers=2),
    "persistent workers": Job(workers=2, persistent=True),
    "persistent workers, at an epoch's end": Job(saves="epochs", workers=2, persistent=True, validate="epochs"),
    "the loader's own generator": Job(loader="generator"),
    "a dataset's and a model's own generators": Job(loader="own generators"),
    "IterableDataset": Job(loader="iterable"),
    "IterableDataset, 2 ranks": Job(loader="iterable", ranks=2, workers=1, batches=2),
    "validation within an epoch": Job(validate="steps", scheduler=True),
    "validation after each epoch": Job(validate="epochs"),
    "gradient accumulation": Job(accumulate=2, ranks=2),
    "between two micro-batches": Job(saves="batches", accumulate=2, ranks=2),
    "buffers that differ by rank": Job(buffers=True, validate="steps", ranks=2),
    "an epoch that is left early": Job(saves="epochs", batches=8, limit=2, workers=2, persistent=True),
    "3 ranks": Job(ranks=3),
    "4 ranks, at an epoch's end": Job(saves="epochs", ranks=4),
}


def can_run(framework, job):
    """Trainer saves only after a step, has no limit on an epoch's batches, and makes its own loader."""
    return framework != "Trainer" or not (job.saves == "batches" or job.limit or job.loader == "generator")


def drawn(seed, framework, size):
    """A seeded combination of everything, on `size` ranks."""
    rng = random.Random(seed)
    while True:
        workers = rng.choice([0, 0, 2])
        job = Job(
            ranks=size,
            saves=rng.choice(["steps", "steps", "batches", "epochs"]),
            loader=rng.choice(["shuffled", "generator", "own generators", "iterable"]),
            workers=workers,
            persistent=bool(workers) and rng.random() < 0.6,
            validate=rng.choice([None, "steps", "epochs"]),
            accumulate=rng.choice([1, 1, 2]),
            scheduler=rng.random() < 0.5,
            buffers=rng.random() < 0.3,
            limit=rng.choice([None, None, None, 2]),
            batches=rng.choice([3, 4]),
        )
        if can_run(framework, job):
            return job
