"""Lightning jobs that are stopped at every checkpoint and resumed, with any callback or none.

    outcomes = cases.check(cases.NAMED["persistent workers"], lambda pl: [RNGCheckpoint()], directory)

`check` starts the ranks. `check_here` is for ranks that are running already, so that many cases share them.
"""

import dataclasses
import hashlib
import importlib
import logging
import random
import shutil
import traceback
from pathlib import Path
from typing import Callable, NamedTuple, Optional

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

import datasets_that_draw as data
import ranks

BATCH = 2
HOOKS = (
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
)


@dataclasses.dataclass(frozen=True)
class Case:
    ranks: int = 1
    # ModelCheckpoint at "epochs", "steps" or "validation"; or trainer.save_checkpoint from one of HOOKS
    saves: tuple = ("epochs", "steps")
    loader: str = "shuffled"
    workers: int = 0
    persistent: bool = False
    validate: Optional[float] = None  # val_check_interval
    sanity: int = 0
    accumulate: int = 1
    scheduler: Optional[str] = None  # "step", "epoch", "plateau" on a validation metric, "summed" on a training one
    early_stopping: bool = False
    precision: str = "32-true"
    manual: bool = False
    hooks: bool = False  # the module's own hooks draw, and change the weights
    buffers: bool = False
    limit: Optional[int] = None
    reload: int = 0
    epochs: int = 2
    batches: int = 3
    package: str = "pytorch_lightning"
    accelerator: str = "cpu"
    variant: Optional[Callable] = None  # (pl, the module's class, the Trainer's arguments) -> the class to use

    def needs_torchdata(self):
        return self.loader.startswith("stateful")


class Outcome(NamedTuple):
    checkpoint: str
    exact: bool
    warnings: list


class Result(NamedTuple):
    digest: str  # of the final weights and the optimizer's state
    losses: list  # from the checkpoint on
    start: int  # how many losses came before it
    warnings: list


def _loader(case, rank, length, kind, make=DataLoader, **options):
    return make(kind(length, rank), BATCH, num_workers=case.workers, persistent_workers=case.persistent, **options)


def _stateful(*args, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*args, **options)


def train_loader(case, rank):
    mine = case.batches * BATCH
    total = mine * case.ranks

    def mapped(kind=data.Noisy, length=total, **options):
        return _loader(case, rank, length, kind, **options)

    distributed = {"sampler": DistributedSampler(range(total), case.ranks, rank)}
    return {
        "shuffled": lambda: mapped(shuffle=True),
        "distributed": lambda: mapped(**distributed),
        "generator": lambda: mapped(shuffle=True, generator=torch.Generator().manual_seed(rank)),
        "weighted": lambda: mapped(sampler=WeightedRandomSampler(torch.rand(total) + 1, total)),
        "chunks": lambda: mapped(sampler=data.ChunkSampler(total)),
        "own generators": lambda: mapped(data.OwnGenerators, shuffle=True),
        "iterable": lambda: mapped(data.Stream, mine),
        "sized iterable": lambda: mapped(data.SizedStream, mine),
        "several": lambda: [mapped(shuffle=True), mapped(data.OwnGenerators, BATCH * 2 * case.ranks, shuffle=True)],
        "mixed": lambda: [mapped(length=BATCH * 2 * case.ranks, shuffle=True), mapped(data.Stream, mine)],
        "stateful": lambda: mapped(make=_stateful, **({"shuffle": True} if case.ranks == 1 else distributed)),
        "stateful iterable": lambda: mapped(data.StatefulStream, mine, make=_stateful),
        "stateful plain iterable": lambda: mapped(data.Stream, mine, make=_stateful),
    }[case.loader]()


def module_class(pl, case, rank, losses):
    import torchmetrics

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = not case.manual
            # The layers are used in another order than they are made, so DDP rebuilds its buckets.
            self.last = torch.nn.Linear(33, 1)
            self.first = torch.nn.Linear(data.WIDTH, 33)
            self.drop = torch.nn.Dropout(0.3)
            self.rng = np.random.default_rng(rank)
            self.mean = torchmetrics.MeanMetric() if case.scheduler == "summed" else None
            self.seen = []
            self.start = 0
            if case.buffers:
                self.register_buffer("centre", torch.zeros(data.WIDTH))

        def loss(self, batch):
            x = torch.cat(batch) if isinstance(batch, list) else batch
            if case.buffers:
                self.centre.lerp_(x.mean(0), 0.1)
                x = x - self.centre
            x = x + 0.05 * (data.noise() + self.rng.normal())
            loss = (self.last(self.drop(self.first(x).tanh())).float() - x.sum(1, keepdim=True)).pow(2).mean()
            losses.append(loss.item())
            return loss

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if case.scheduler == "summed":
                self.log("train", loss, on_step=True, on_epoch=True, sync_dist=True)
                self.mean.update(loss.detach())
                self.log("mean", self.mean, on_step=False, on_epoch=True)
                self.seen.append(loss.detach())
            if case.manual:
                self.manual_backward(loss)
                if (batch_idx + 1) % case.accumulate == 0:
                    self.optimizers().step()
                    self.optimizers().zero_grad()
            return loss

        def on_train_epoch_end(self):
            if case.scheduler == "summed":
                metrics = self.trainer.callback_metrics
                losses.extend([metrics["train_epoch"].item(), metrics["mean"].item(), sum(self.seen).item()])
                self.seen.clear()

        def train_dataloader(self):
            return train_loader(case, rank)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
            if case.scheduler is None or case.manual:
                return optimizer
            if case.scheduler in ("step", "epoch"):
                config = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": case.scheduler}
            else:
                plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.3)
                config = {"scheduler": plateau, "monitor": "val" if case.scheduler == "plateau" else "train_epoch"}
            return {"optimizer": optimizer, "lr_scheduler": config}

        def on_save_checkpoint(self, checkpoint):
            checkpoint["losses"] = self.start + len(losses)

        def on_load_checkpoint(self, checkpoint):
            self.start = checkpoint["losses"]

    class Validating:
        def validation_step(self, batch, batch_idx):
            self.log("val", self.loss(batch), sync_dist=True)

        def val_dataloader(self):
            return _loader(case, rank, 3 * BATCH * case.ranks, data.OwnGenerators)

    class Busy:
        scale = 0.0

        def nudge(self, amount):
            with torch.no_grad():  # by the same amount on every rank, since only rank 0's weights are saved
                self.last.bias.mul_(0.99)
            self.rng.normal(size=int(abs(amount) * 1000) % 5)
            data.noise()

        def on_train_epoch_start(self):
            self.scale = random.random()
            self.nudge(self.scale)

        def on_train_batch_start(self, batch, batch_idx):
            self.nudge(self.scale)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            first = batch[0] if isinstance(batch, list) else batch
            self.nudge(first.sum().item() + outputs["loss"].item())

        def on_validation_end(self):
            self.nudge(0.001)

    mixins = [Validating] * (case.validate is not None) + [Busy] * case.hooks
    return type("Job", (*mixins, Module), {})


def _savers(pl, case, directory):
    def name(trainer):
        return f"{trainer.current_epoch:02}-{trainer.fit_loop.epoch_loop.total_batch_idx + 1:03}"

    def from_hook(hook):
        def save(self, trainer, *_):
            if not trainer.sanity_checking:
                trainer.save_checkpoint(directory / f"{name(trainer)}-{hook}.ckpt")

        return type(hook, (pl.Callback,), {hook: save, "__module__": __name__})()

    options = {
        "epochs": {"save_on_train_epoch_end": True},
        "steps": {"every_n_train_steps": 1},
        "validation": {"save_on_train_epoch_end": False, "monitor": "val"},
    }
    return [
        from_hook(kind)
        if kind in HOOKS
        else pl.callbacks.ModelCheckpoint(
            directory, "{epoch:02}-{step:03}-" + kind, save_top_k=-1, auto_insert_metric_name=False, **options[kind]
        )
        for kind in case.saves
    ]


def digest(*values):
    checksum = hashlib.sha256()
    for value in values:
        if isinstance(value, dict):
            checksum.update(digest(*(item for pair in value.items() for item in pair)).encode())
        elif isinstance(value, (list, tuple)):
            checksum.update(digest(*value).encode())
        else:
            checksum.update(repr(value.tolist() if isinstance(value, torch.Tensor) else value).encode())
    return checksum.hexdigest()


def quiet():
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)


def make_trainer(pl, size, directory, **options):
    quiet()
    defaults = {
        "accelerator": "cpu",
        "devices": size,
        "strategy": "ddp" if size > 1 else "auto",
        "default_root_dir": directory,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(**{**defaults, **options})


def train(case, callbacks, directory, checkpoint=None, **options):
    """One run on this rank. A resumed run is seeded as the first was, as a requeued script would be."""
    pl = importlib.import_module(case.package)
    rank = dist.get_rank() if case.ranks > 1 else 0
    data.seed_all(100 + rank)
    losses = []
    base = module_class(pl, case, rank, losses)
    stopper = [pl.callbacks.EarlyStopping("val", min_delta=100, patience=1)] * case.early_stopping
    settings = {
        "callbacks": [*callbacks(pl), *stopper, *_savers(pl, case, directory)],
        "enable_checkpointing": any(kind not in HOOKS for kind in case.saves),
        "accelerator": case.accelerator,
        "max_epochs": case.epochs,
        "limit_train_batches": case.limit,
        "val_check_interval": case.validate,
        "num_sanity_val_steps": case.sanity,
        "accumulate_grad_batches": 1 if case.manual else case.accumulate,
        "precision": case.precision,
        "reload_dataloaders_every_n_epochs": case.reload,
    }
    module = (case.variant(pl, base, settings) if case.variant else base)()
    with ranks.heard() as warnings:
        trainer = make_trainer(pl, case.ranks, directory, **{**settings, **options})
        trainer.fit(module, ckpt_path=checkpoint)
    weights = dict(module.named_parameters()) if rank else module.state_dict()  # DDP's buffers are rank 0's
    final = digest(weights, [optimizer.state_dict() for optimizer in trainer.optimizers])
    return Result(final, losses, module.start, warnings)


def same(resumed, whole):
    """The list of losses is itself restored, where the walk reaches it."""
    return resumed.digest == whole.digest and resumed.losses in (whole.losses, whole.losses[resumed.start :])


def check_here(case, callbacks, directory, pick=list):
    """Return the uninterrupted run, and an outcome for each of its checkpoints that `pick` keeps.

    One more outcome is for a second resume, from the first checkpoint that a resumed run wrote. Outcomes are this
    rank's own. `callbacks` gets the Lightning package, and returns the callbacks under test.
    """
    directory = Path(directory)
    whole = train(case, callbacks, directory / "whole")
    outcomes = []

    def resume(checkpoint, label):
        into = directory / str(len(outcomes))
        try:
            resumed = train(case, callbacks, into, checkpoint)
        except Exception:  # plain Lightning fails outright on some resumes
            outcomes.append(Outcome(label, False, [traceback.format_exc()]))
            return []
        outcomes.append(Outcome(label, same(resumed, whole), resumed.warnings))
        return sorted(into.glob("*.ckpt"))

    written = [resume(path, path.stem) for path in pick(sorted((directory / "whole").glob("*.ckpt")))]
    for paths in [paths for paths in written if paths][:1]:
        resume(paths[0], f"twice, then from {paths[0].stem}")
    if case.ranks > 1:
        dist.barrier()
    if case.ranks == 1 or dist.get_rank() == 0:
        shutil.rmtree(directory, ignore_errors=True)
    return whole, outcomes


def merged(per_rank):
    """A resume is exact if it is on every rank."""
    return [
        Outcome(each[0].checkpoint, all(one.exact for one in each), [text for one in each for text in one.warnings])
        for each in zip(*per_rank)
    ]


def check(case, callbacks, directory, pick=list):
    importlib.import_module(case.package)
    return merged(ranks.run(case.ranks, lambda _rank: check_here(case, callbacks, directory, pick)[1]))


NAMED = {
    "epoch's end": Case(saves=("epochs",), epochs=3),
    "within an epoch, and its last batch": Case(saves=("steps",)),
    "after validation": Case(saves=("validation",), validate=1.0, epochs=3),
    "trainer.save_checkpoint from each hook": Case(saves=HOOKS, validate=2, hooks=True),
    "the module's hooks draw": Case(saves=("epochs", "steps", "validation"), validate=2, hooks=True),
    "2 workers": Case(workers=2),
    "persistent workers": Case(workers=2, persistent=True, epochs=3),
    "persistent validation workers": Case(saves=("epochs",), workers=2, persistent=True, validate=1.0, sanity=1),
    "limit_train_batches": Case(workers=2, persistent=True, batches=8, limit=2),
    "DistributedSampler": Case(loader="distributed", ranks=2),
    "the loader's own generator": Case(loader="generator"),
    "a weighted sampler, reloaded each epoch": Case(loader="weighted", reload=1, epochs=3),
    "a sampler that draws as it goes": Case(loader="chunks", batches=5),
    "a dataset's own generators": Case(loader="own generators"),
    "a dataset's own generators, in workers": Case(loader="own generators", workers=2, persistent=True),
    "IterableDataset": Case(loader="iterable"),
    "IterableDataset, persistent workers": Case(loader="iterable", workers=2, persistent=True),
    "several loaders": Case(loader="several", batches=5),
    "a map-style and an iterable loader": Case(loader="mixed"),
    "StatefulDataLoader": Case(loader="stateful"),
    "StatefulDataLoader, 2 workers": Case(loader="stateful", workers=2),
    "StatefulDataLoader, a dataset with state": Case(loader="stateful iterable", workers=2),
    "sanity check, validation within an epoch": Case(saves=("steps", "validation"), validate=2, sanity=2),
    "gradient accumulation": Case(
        saves=("steps", "on_train_batch_end", "validation"), accumulate=2, validate=1, ranks=2
    ),
    "step scheduler": Case(scheduler="step"),
    "epoch scheduler": Case(scheduler="epoch"),
    "plateau scheduler": Case(scheduler="plateau", validate=1.0, epochs=3),
    "metrics summed over an epoch": Case(scheduler="summed", ranks=2),
    "early stopping": Case(early_stopping=True, validate=1.0, epochs=4),
    "bf16-mixed": Case(precision="bf16-mixed"),
    "manual optimization": Case(saves=("epochs", "on_train_batch_end"), manual=True, accumulate=2),
    "buffers that differ by rank": Case(saves=("validation",), buffers=True, validate=2, ranks=2),
    "3 ranks": Case(ranks=3),
    "4 ranks": Case(ranks=4),
}


def drawn(seed, size, torchdata=True):
    """A seeded combination of everything, on `size` ranks."""
    rng = random.Random(seed)
    loaders = ["shuffled", "distributed", "generator", "weighted", "chunks", "own generators", "iterable"]
    loaders += ["sized iterable", "several", "mixed"]
    loaders += ["stateful", "stateful iterable", "stateful plain iterable"] * torchdata
    workers = rng.choice([0, 0, 2])
    validate = rng.choice([None, 1.0, 1, 2])
    saves = ["epochs", "steps", HOOKS[0], HOOKS[1], HOOKS[2], HOOKS[5]]
    saves += ["validation", HOOKS[3], HOOKS[4]] * (validate is not None)
    return Case(
        ranks=size,
        saves=tuple(rng.sample(saves, 2)),
        loader=rng.choice(loaders),
        workers=workers,
        persistent=bool(workers) and rng.random() < 0.6,
        validate=validate,
        sanity=rng.choice([0, 2]),
        accumulate=rng.choice([1, 1, 2]),
        scheduler=rng.choice([None, "step", "epoch", "summed"] + ["plateau"] * (validate is not None)),
        early_stopping=validate is not None and rng.random() < 0.2,
        precision=rng.choice(["32-true", "32-true", "bf16-mixed"]),
        manual=rng.random() < 0.2,
        hooks=rng.random() < 0.4,
        buffers=rng.random() < 0.3,
        limit=rng.choice([None, None, None, 2]),
        reload=rng.choice([0, 0, 0, 1, 2]),
        epochs=rng.choice([2, 3]),
    )
