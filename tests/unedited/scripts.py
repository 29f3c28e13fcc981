"""Training scripts as people write them. None names rng-ckpt. As a program: scripts.py NAME [OPTION=VALUE...]

Each returns a digest of how it ended. A script that only one test file runs is in that file.
"""

import ast
import dataclasses
import hashlib
import itertools
import os
import random
import sys
import time
from pathlib import Path
from typing import Optional

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

BATCH = 4
NOISE = np.random.default_rng(0)


class Killed(BaseException):
    pass


@dataclasses.dataclass(frozen=True)
class Options:
    epochs: int = 3
    batches: int = 6
    workers: int = 0
    persistent: bool = False
    validate: bool = False
    every: int = 0  # steps between saves; 0 saves at each epoch's end
    accumulate: int = 1
    dies: Optional[int] = None  # after this step, or if negative right after the save of that step
    signal: Optional[tuple[int, int]] = None  # a step, and the signal that the last rank gets after it

    def dies_at(self, step):
        """A file can say so too. To rng-ckpt, options that differ between two starts are another experiment."""
        return self.dies == step or os.path.exists(f"dies-at-{step}")

    def passed(self, step, saved=False):
        if self.signal and self.signal[0] == step and rank() == size() - 1:
            os.kill(os.getpid(), self.signal[1])
        if self.dies_at(-step if saved else step):
            if __name__ != "__main__":
                raise Killed
            if os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
                Path(f"waiting-{rank()}").touch()
                time.sleep(600)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


class Points(torch.utils.data.Dataset):
    def __init__(self, count):
        self.points = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return {"x": (self.points[index] + torch.randn(8) * np.random.rand()) * (1 + random.random())}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.last = torch.nn.Linear(34, 1)  # used in another order than made, so DDP rebuilds its buckets
        self.first = torch.nn.Linear(8, 34)
        self.norm = torch.nn.BatchNorm1d(34)
        self.drop = torch.nn.Dropout(0.3)

    def forward(self, x, return_loss=True):
        hidden = self.drop(self.norm(self.first(x + 0.05 * random.random())).tanh())
        return {"loss": (self.last(hidden) - x.sum(1, keepdim=True)).pow(2).mean()}


def loaders(options, distribute=True, make=DataLoader, **shared):
    data = Points(options.batches * BATCH * size())
    order = {"sampler": DistributedSampler(data)} if distribute and size() > 1 else {"shuffle": True}
    shared |= {"num_workers": options.workers, "persistent_workers": options.persistent}
    return make(data, BATCH, **order, **shared), DataLoader(Points(2 * BATCH * size() + 1), 5 * size(), **shared)


def validate(model, loader):
    model.eval()
    with torch.no_grad():
        for batch in loader:
            model(**batch)
    model.train()


def ending(model):
    weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in weights)).hexdigest()


def write(state, path="last.pt"):
    torch.save(state, "partial.pt")
    os.replace("partial.pt", path)


class Training:
    """In the manner of PyTorch's ImageNet example: rank 0 saves `parts`, and all ranks load them."""

    def __init__(self, options, optimizer=torch.optim.Adam, decay=0.8):
        self.options, self.step = options, 0
        self.model = self.net = Net()
        seed(100 + rank())
        NOISE.bit_generator.state = np.random.PCG64(rank()).state
        self.optimizer = optimizer(self.net.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, decay)
        self.parts = {"model": self.net, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def wrapped(self):
        self.model = DistributedDataParallel(self.net) if size() > 1 else self.net
        return self

    def load(self):
        """Returns the epochs that are left."""
        if not os.path.exists("last.pt"):
            return range(self.options.epochs)
        state = torch.load("last.pt")
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        self.step = state["step"]
        return range(state["epoch"], self.options.epochs)

    def save(self, epoch):
        if rank() == 0:
            write({name: each.state_dict() for name, each in self.parts.items()} | {"epoch": epoch, "step": self.step})
        if size() > 1 and self.options.dies_at(-self.step):
            dist.barrier()
        self.options.passed(self.step, saved=True)

    def train(self, epoch, loader, skip=0, scale=1, shift=0):
        if size() > 1:
            loader.sampler.set_epoch(epoch)
        for index, batch in enumerate(loader):
            if index < skip:
                continue
            self.model(batch["x"] * scale + shift + NOISE.normal())["loss"].backward()
            if (index + 1) % self.options.accumulate == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.step += 1
                self.options.passed(self.step)
                if self.options.every and self.step % self.options.every == 0:
                    self.save(epoch)

    def epoch(self, epoch, loader, validation, **how):
        self.train(epoch, loader, **how)
        if self.options.validate and validation:
            validate(self.model, validation)
        self.scheduler.step()
        if not self.options.every:
            self.save(epoch + 1)

    def fit(self, epochs, loader, validation, **how):
        for epoch in epochs:
            self.epoch(epoch, loader, validation, **how)
        return ending(self.net)


def plain(options):
    training = Training(options).wrapped()
    return training.fit(training.load(), *loaders(options))


def weights_only(options):
    training = Training(options, torch.optim.SGD, decay=1.0).wrapped()
    del training.parts["optimizer"]
    return training.fit(training.load(), *loaders(options))


def newest(pattern):
    return max(Path().glob(pattern), key=lambda path: int(path.name.rpartition("-")[2]), default=None)


def accelerate(options, save_state=lambda accelerator: accelerator.save_state("partial"), epochs_back=0, **loading):
    """In the manner of Transformers' scripts without Trainer."""
    from accelerate import Accelerator, DataLoaderConfiguration

    configuration = DataLoaderConfiguration(**loading)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=options.accumulate, dataloader_config=configuration)
    net = Net()
    seed(100 + rank())
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    model, optimizer, train, validation = accelerator.prepare(net, optimizer, *loaders(options, distribute=False))
    step = 0
    if path := newest("step-*"):
        torch.serialization.register_package(11, lambda _: None, lambda data, at: data if at[:4] == "cpu:" else None)
        accelerator.load_state(path)
        step = int(path.name.rpartition("-")[2])
    first, skip = divmod(step * options.accumulate, len(train))
    first -= epochs_back if path else 0

    def save():
        save_state(accelerator)
        accelerator.wait_for_everyone()
        if rank() == 0:
            os.rename("partial", f"step-{step}")
        accelerator.wait_for_everyone()
        options.passed(step, saved=True)

    for epoch in range(first, options.epochs):
        skips = path and epoch == first and not configuration.use_stateful_dataloader
        for batch in accelerator.skip_first_batches(train, skip) if skips else train:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                step += 1
                options.passed(step)
                if options.every and step % options.every == 0:
                    save()
        if options.validate:
            validate(model, validation)
        if not options.every:
            save()
    return ending(net)


def fabric(options):
    from lightning.fabric import Fabric
    from lightning.fabric.plugins.environments import LightningEnvironment

    class Started(LightningEnvironment):
        creates_processes_externally = True

    several = {"strategy": "ddp", "devices": size(), "plugins": Started()} if size() > 1 else {}
    os.environ["LOCAL_RANK"] = str(rank())
    fabric = Fabric(accelerator="cpu", **several)
    fabric.launch()
    net = Net()
    seed(100 + rank())
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), lr=0.01))
    train, validation = fabric.setup_dataloaders(*loaders(options, distribute=False))
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if os.path.exists("last.ckpt"):
        fabric.load("last.ckpt", state)
    first, skip = divmod(state["step"], len(train))
    for epoch in range(first, options.epochs):
        for batch in itertools.islice(train, skip if epoch == first else 0, None):
            optimizer.zero_grad()
            fabric.backward(model(**batch)["loss"])
            optimizer.step()
            state["step"] += 1
            options.passed(state["step"])
            if options.every and state["step"] % options.every == 0:
                fabric.save("last.ckpt", state)
        if options.validate:
            validate(model, validation)
        if not options.every:
            fabric.save("last.ckpt", state)
            options.passed(state["step"], saved=True)
    return ending(net)


def fully_shard(net, mesh):
    from torch.distributed.fsdp import fully_shard

    fully_shard(net.first, mesh=mesh)
    fully_shard(net, mesh=mesh)


def sharded(options, before_batch=torch.optim.Adam.zero_grad):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh

    net = Net()
    seed(100 + rank())
    fully_shard(net, init_device_mesh("cpu", (size(),)))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    train, validation = loaders(options)
    step = 0

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(net, optimizer)))

    def save():
        dcp.save(state(), checkpoint_id="partial")
        if rank() == 0:
            os.rename("partial", f"step-{step}")
        dist.barrier()

    if path := newest("step-*"):
        dcp.load(loaded := state(), checkpoint_id=path)
        set_state_dict(net, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        step = int(path.name.rpartition("-")[2])
    first, skip = divmod(step * options.accumulate, len(train))
    for epoch in range(first, options.epochs):
        train.sampler.set_epoch(epoch)
        for batch in itertools.islice(train, skip if epoch == first else 0, None):
            before_batch(optimizer)
            net(**batch)["loss"].backward()
            optimizer.step()
            step += 1
            options.passed(step)
            if options.every and step % options.every == 0:
                save()
        if options.validate:
            validate(net, validation)
        if not options.every:
            save()
    net.reshard()
    return ending(net)


def trainer(options, checkpoint=None, **settings):
    """It names no checkpoint. `settings` are TrainingArguments."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            options.passed(state.global_step)

    settings = {"learning_rate": 0.01, "save_strategy": "steps" if options.every else "epoch"} | settings
    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=options.accumulate,
        save_steps=options.every or 500,
        save_total_limit=2,
        eval_strategy="epoch" if options.validate else "no",
        logging_steps=4,
        dataloader_num_workers=options.workers,
        dataloader_persistent_workers=options.persistent,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    data = {"train_dataset": Points(options.batches * BATCH * size()), "eval_dataset": Points(16 * size())}
    trainer = Trainer(Net(), arguments, **data, callbacks=[Watch()])
    seed(100 + rank())
    if __name__ == "__main__" or size() > 1:  # Trainer itself cannot load onto "cpu:0"
        torch.serialization.register_package(11, lambda _: None, lambda data, at: data if at[:4] == "cpu:" else None)
    trainer.train(resume_from_checkpoint=checkpoint)
    losses = [(each["step"], each["loss"]) for each in trainer.state.log_history if "loss" in each]
    return ending(trainer.model) + hashlib.sha256(repr(losses).encode()).hexdigest()


def trainer_with_last_checkpoint(options, **settings):
    """As Transformers' examples resume."""
    from transformers.trainer_utils import get_last_checkpoint

    return trainer(options, get_last_checkpoint("out") if os.path.isdir("out") else None, **settings)


def lightning(options, checkpoint=None, shard=fully_shard, mesh="data_parallel", saves=True, **strategy):
    """Under ModelParallelStrategy, with all ranks along `mesh`. It names no checkpoint."""
    import lightning.pytorch as pl
    from lightning.fabric.plugins.environments import LightningEnvironment

    class Started(LightningEnvironment):
        creates_processes_externally = True

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def configure_model(self):
            shard(self.net, self.device_mesh[mesh])
            seed(100 + rank())

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def validation_step(self, batch):
            self.net(**batch)

        def on_train_batch_end(self, *_):
            options.passed(self.global_step)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01, foreach=False)

    os.environ["LOCAL_RANK"] = str(rank())
    sizes = {"data_parallel_size": 1, "tensor_parallel_size": 1, f"{mesh}_size": size()}
    every = {"every_n_train_steps": options.every} if options.every else {}
    saver = pl.callbacks.ModelCheckpoint("out", "step-{step}", auto_insert_metric_name=False, **every)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=size(),
        strategy=pl.strategies.ModelParallelStrategy(**sizes, **strategy),
        plugins=[Started()],
        max_epochs=options.epochs,
        accumulate_grad_batches=options.accumulate,
        callbacks=[saver] if saves else [],
        enable_checkpointing=saves,
        limit_val_batches=2 * options.validate,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module()
    trainer.fit(module, *loaders(options, distribute=False), ckpt_path=checkpoint)
    getattr(module.net, "reshard", lambda: None)()
    return ending(module)


def lightning_with_last_checkpoint(options, **settings):
    return lightning(options, max(Path("out").glob("step-*"), key=os.path.getmtime, default=None), **settings)


def main():
    options = Options(
        **{key: ast.literal_eval(value) for key, _, value in (each.partition("=") for each in sys.argv[2:])}
    )
    number, count = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    start = f"{os.environ['SLURM_JOB_ID']}-{os.environ.get('SLURM_RESTART_COUNT', '0')}"
    os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE=str(count))
    dist.init_process_group("gloo", f"file://{Path.cwd()}/store-{start}", rank=number, world_size=count)
    del start  # it differs at each start, which a verdict would note
    result = globals()[sys.argv[1]](options)
    if number == 0:
        Path("result").write_text(result)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
