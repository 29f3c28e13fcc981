"""Training scripts as people write them. None names rng-ckpt. As a program: scripts.py KIND [OPTION=VALUE...]

Each resumes from its own last checkpoint in the working directory, and returns a digest of how it ended.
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
    style: str = ""  # words that the scripts below look for

    def has(self, word):
        return word in self.style.split()

    def passed(self, step, saved=False):
        if self.dies == (-step if saved else step):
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


def loaders(options, distribute=True, make=DataLoader):
    data = Points(options.batches * BATCH * size())
    order = {"sampler": DistributedSampler(data)} if distribute and size() > 1 else {"shuffle": True}
    shared = {"num_workers": options.workers, "persistent_workers": options.persistent}
    if options.has("generator"):
        shared["generator"] = torch.Generator().manual_seed(5)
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


def plain(options):
    """In the manner of PyTorch's ImageNet example: rank 0 saves, and all ranks load."""
    net = Net()
    seed(100 + rank())
    rng = np.random.default_rng(rank())
    model = DistributedDataParallel(net) if size() > 1 and not options.has("wraps-late") else net
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    if options.has("weights-only"):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 1.0 if options.has("weights-only") else 0.8)
    first = step = 0
    state = torch.load("last.pt") if os.path.exists("last.pt") and not options.has("never-loads") else None
    if state:
        net.load_state_dict(state["model"])
        if not options.has("weights-only"):
            optimizer.load_state_dict(state["optimizer"])
        if not options.has("forgets-scheduler"):
            scheduler.load_state_dict(state["scheduler"])
        first, step = state["epoch"] - options.has("repeats-epoch"), state["step"]
    if size() > 1 and options.has("wraps-late"):
        model = DistributedDataParallel(net)
    if options.has("stateful"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        train, validation = loaders(options, make=StatefulDataLoader)
        if state:
            train.load_state_dict(state["loader"])
    else:
        train, validation = loaders(options)
    scale = torch.rand(1) if options.has("draws-in-set-up") else 1
    if options.has("validates-first"):
        validate(model, validation)

    def save(epoch):
        if rank() == 0:
            parts = {"model": net, "scheduler": scheduler} | ({"loader": train} if options.has("stateful") else {})
            parts |= {} if options.has("weights-only") else {"optimizer": optimizer}
            write({name: each.state_dict() for name, each in parts.items()} | {"epoch": epoch, "step": step})
        if size() > 1 and (options.has("barrier") or (options.dies or 0) < 0):
            dist.barrier()
        options.passed(step, saved=True)

    for epoch in range(first, options.epochs):
        if options.has("new-loaders"):
            train, validation = loaders(options)
        if options.has("seeds-each-epoch"):
            seed(1000 * epoch + rank())
        shift = random.random() if options.has("draws-each-epoch") else 0
        if size() > 1:
            train.sampler.set_epoch(epoch)
        skip = step * options.accumulate - epoch * len(train) if options.has("skips") else 0
        for index, batch in enumerate(train):
            if index < skip:
                continue
            model(batch["x"] * scale + shift + rng.normal())["loss"].backward()
            if (index + 1) % options.accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                options.passed(step)
                if options.every and step % options.every == 0:
                    save(epoch)
        if options.has("saves-first"):
            scheduler.step()
            save(epoch + 1)
        if options.validate and not (rank() and options.has("rank-0-validates")):
            validate(net if options.has("rank-0-validates") else model, validation)
        if not options.has("saves-first"):
            scheduler.step()
            if not options.every:
                save(epoch + 1)
    if options.has("tests-last"):
        validate(model, validation)
    return ending(net)


def loaderless(options):
    """It draws its batches itself. With `fetches-ahead` it does so as nanoGPT does."""
    net, data = Net(), Points(64).points
    seed(100 + rank())
    optimizer, first = torch.optim.AdamW(net.parameters()), 0
    if os.path.exists("last.pt"):
        state = torch.load("last.pt")
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["step"]
    model = DistributedDataParallel(net) if size() > 1 else net
    ahead = data[torch.randint(64, (BATCH,))] if options.has("fetches-ahead") else None
    for step in range(first + 1, options.epochs * options.batches + 1):
        optimizer.param_groups[0]["lr"] = 0.01 / step
        loss = model(data[torch.randint(64, (BATCH,))] if ahead is None else ahead)["loss"]
        ahead = None if ahead is None else data[torch.randint(64, (BATCH,))]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        options.passed(step)
        if step % options.every == 0 and rank() == 0:
            write({"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
    return ending(net)


def newest(pattern):
    return max(Path().glob(pattern), key=lambda path: int(path.name.rpartition("-")[2]), default=None)


def accelerate(options):
    """In the manner of Transformers' scripts without Trainer."""
    from accelerate import Accelerator, DataLoaderConfiguration

    configuration = DataLoaderConfiguration(
        use_stateful_dataloader=options.has("stateful"),
        use_seedable_sampler=options.has("seedable"),
        dispatch_batches=options.has("dispatches"),
    )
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
    first -= bool(path) and options.has("repeats-epoch")

    def save():
        if not (rank() and options.has("main-saves")):
            accelerator.save_state("partial")
        accelerator.wait_for_everyone()
        if rank() == 0:
            os.rename("partial", f"step-{step}")
        accelerator.wait_for_everyone()
        options.passed(step, saved=True)

    for epoch in range(first, options.epochs):
        skips = path and epoch == first and not options.has("stateful")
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


def shard(net, mesh, tensor_parallel):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if tensor_parallel:  # no parameter may be replicated, since the ranks' streams differ
        net.norm, net.last.bias = torch.nn.Identity(), None
        parallelize_module(net, mesh, {"first": ColwiseParallel(), "last": RowwiseParallel()})
    else:
        fully_shard(net.first, mesh=mesh)
        fully_shard(net, mesh=mesh)


def sharded(options):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh

    net = Net()
    seed(100 + rank())
    shard(net, init_device_mesh("cpu", (size(),)), False)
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
            if not options.has("keeps-gradients"):
                optimizer.zero_grad()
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


def trainer(options):
    """It names no checkpoint, unless it `resumes` as Transformers' examples do."""
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if options.has(f"signal-{state.global_step}") and rank() == size() - 1:
                os.kill(os.getpid(), 15 if options.has("terminated") else 10)
            options.passed(state.global_step)

    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=options.accumulate,
        learning_rate=0.01 * (1 + options.has("other-rate")),
        save_strategy="no" if options.has("never-saves") else "steps" if options.every else "epoch",
        save_steps=options.every or 500,
        save_total_limit=2,
        eval_strategy="epoch" if options.validate else "no",
        eval_on_start=options.has("validates-first"),
        logging_steps=4,
        dataloader_num_workers=options.workers,
        dataloader_persistent_workers=options.persistent,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to=[],
    )
    data = {"train_dataset": Points(options.batches * BATCH * size()), "eval_dataset": Points(16 * size())}
    trainer = Trainer(Net(), arguments, **data, callbacks=[Watch()])
    seed(100 + rank())
    if __name__ == "__main__" or size() > 1:  # Trainer itself cannot load onto "cpu:0"
        torch.serialization.register_package(11, lambda _: None, lambda data, at: data if at[:4] == "cpu:" else None)
    last = get_last_checkpoint("out") if options.has("resumes") and os.path.isdir("out") else None
    trainer.train(resume_from_checkpoint=last)
    losses = [(each["step"], each["loss"]) for each in trainer.state.log_history if "loss" in each]
    return ending(trainer.model) + hashlib.sha256(repr(losses).encode()).hexdigest()


def lightning(options):
    """Under ModelParallelStrategy."""
    import lightning.pytorch as pl
    from lightning.fabric.plugins.environments import LightningEnvironment

    class Started(LightningEnvironment):
        creates_processes_externally = True

    parallel = options.has("tensor-parallel")

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def configure_model(self):
            shard(self.net, self.device_mesh["tensor_parallel" if parallel else "data_parallel"], parallel)
            seed(100 + rank())

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def validation_step(self, batch):
            self.net(**batch)

        def on_train_batch_end(self, *_):
            if options.has(f"signal-{self.global_step}") and rank() == size() - 1:
                os.kill(os.getpid(), 10)
            options.passed(self.global_step)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01, foreach=False)

    os.environ["LOCAL_RANK"] = str(rank())
    sizes = {"data_parallel_size": 1 if parallel else size(), "tensor_parallel_size": size() if parallel else 1}
    strategy = pl.strategies.ModelParallelStrategy(**sizes, save_distributed_checkpoint=not options.has("one-file"))
    every = {"every_n_train_steps": options.every} if options.every else {}
    saves = (
        []
        if options.has("never-saves")
        else [pl.callbacks.ModelCheckpoint("out", "step-{step}", auto_insert_metric_name=False, **every)]
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=size(),
        strategy=strategy,
        plugins=[Started()],
        max_epochs=options.epochs,
        accumulate_grad_batches=options.accumulate,
        callbacks=saves,
        enable_checkpointing=bool(saves),
        limit_val_batches=2 * options.validate,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    found = sorted(Path("out").glob("step-*"), key=os.path.getmtime) if options.has("resumes") else []
    module = Module()
    trainer.fit(module, *loaders(options, distribute=False), ckpt_path=found[-1] if found else None)
    getattr(module.net, "reshard", lambda: None)()
    return ending(module)


def main():
    options = Options(
        **{key: ast.literal_eval(value) for key, _, value in (each.partition("=") for each in sys.argv[2:])}
    )
    number, count = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    start = f"{os.environ['SLURM_JOB_ID']}-{os.environ.get('SLURM_RESTART_COUNT', '0')}"
    os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE=str(count))
    dist.init_process_group("gloo", f"file://{Path.cwd()}/store-{start}", rank=number, world_size=count)
    result = globals()[sys.argv[1]](options)
    if number == 0:
        Path("result").write_text(result)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
