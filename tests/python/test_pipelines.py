"""Real data pipelines in a plain loop, resumed within an epoch and at its end."""

import importlib
import io
import itertools
import random
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import cases
import datasets_that_draw as data
import ranks
import rngckpt
from cases import Case
from conftest import OLDEST
from test_exact import assert_exact

EPOCHS = 3
WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
}

if not OLDEST:
    datasets, wds, timm, monai = map(importlib.import_module, ("datasets", "webdataset", "timm.data", "monai"))
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchvision.transforms import v2


def rows(start=0):
    table = datasets.Dataset.from_dict({"x": [[float(start + index)] * 4 for index in range(12)]})
    return table.to_iterable_dataset(num_shards=4)


def stack(batch):
    return torch.tensor([row["x"] for row in batch]) + data.noise()


def streaming(make, loader=None):
    return lambda **options: (loader or DataLoader)(make(), 3, collate_fn=stack, **options)


def shuffled():
    return rows().shuffle(seed=3, buffer_size=4)


def interleaved():
    return datasets.interleave_datasets([rows(), rows(100)], [0.7, 0.3], seed=1).shuffle(seed=2, buffer_size=3)


def by_node():
    return importlib.import_module("datasets.distributed").split_dataset_by_node(shuffled(), dist.get_rank(), 2)


def _noisy(sample):
    return torch.full((4,), float(sample["cls"])) + data.noise()


def web_loader(**options):
    for shard in range(2):
        with tarfile.open(f"{shard}.tar", "w") as archive:
            for index in range(6):
                member = tarfile.TarInfo(f"{shard}{index}.cls")
                member.size = 2
                archive.addfile(member, io.BytesIO(b"%d%d" % (shard, index)))
    stream = wds.WebDataset("{0..1}.tar", shardshuffle=2, detshuffle=True, seed=1).compose(wds.detshuffle(3))
    return wds.WebLoader(stream.map(_noisy), batch_size=3, **options)


class Images(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(torch.arange(48, dtype=torch.uint8).view(3, 4, 4) + index), index


def prefetch_loader(**options):
    loader = DataLoader(Images(v2.Compose([v2.RandomCrop(4, 1), v2.RandomHorizontalFlip()])), 2, True, **options)
    return timm.loader.PrefetchLoader(loader, device=torch.device("cpu"), re_prob=0.5, re_mode="pixel")


def thread_loader(**options):
    transform = monai.transforms.Compose([monai.transforms.RandGaussianNoise(prob=1.0)]).set_random_state(1)
    return monai.data.ThreadDataLoader(monai.data.Dataset(list(torch.eye(4)) * 2, transform), batch_size=2, **options)


class Shared(torch.utils.data.IterableDataset):
    def __init__(self):
        self.now = torch.tensor(0).share_memory_()

    def set_epoch(self, epoch):
        self.now.fill_(epoch)

    def __iter__(self):
        return (self.now + torch.rand(4) for _ in range(3))


PIPELINES = {
    "a shuffled stream": streaming(shuffled),
    "an interleaved stream": streaming(interleaved),
    "a stream split by node": streaming(by_node),
    "a stream under StatefulDataLoader": lambda **options: streaming(shuffled, StatefulDataLoader)(**options),
    "WebLoader": web_loader,
    "PrefetchLoader": prefetch_loader,
    "ThreadDataLoader": thread_loader,
    "an epoch in shared memory": lambda **options: DataLoader(Shared(), 1, **options),
}


def run(make, rank, resume=None, ours=True):
    """What the loop sees from the checkpoint on, and where it has saved."""
    data.seed_all(rank)
    loader, seen, saves, first = make(), [], [], resume[0] if resume else 0
    loader = rngckpt.pytorch.track(loader) if ours else loader
    if resume and ours:
        rngckpt.restore(f"{resume[1]}-{first}")

    def save(epoch):
        if ours and not resume:
            rngckpt.save(f"{len(seen)}-{epoch}", len(seen))
            saves.append((epoch, len(seen)))

    for epoch in range(first, EPOCHS):
        getattr(loader if ours else getattr(loader, "dataset", None), "set_epoch", lambda _: None)(epoch)
        for index, batch in enumerate(loader):
            seen.append(((batch[0] if isinstance(batch, (list, tuple)) else batch).tolist(), random.random()))
            if (epoch, index) == (1, 1):
                save(epoch)
        if epoch == 0:
            save(1)
    return seen, saves


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "workers"),
    [
        pytest.param(name, workers, marks=[pytest.mark.full] * (workers == "workers"))
        for name, workers in itertools.product(PIPELINES, WORKERS)
    ],
)
def test_pipeline(name, workers):
    def make():
        return PIPELINES[name](**WORKERS[workers])

    def on_rank(rank):
        with ranks.heard() as warnings:
            whole, saves = run(make, rank)
            assert run(make, rank, ours=False)[0] == whole
            for save in saves:
                assert run(make, rank, save)[0] == whole[save[1] :], save
            assert run(make, rank, saves[0], ours=False)[0] != whole[saves[0][1] :]
        return warnings

    assert ranks.run(2 if "node" in name else 1, on_rank)[0] == []


class Forgetful(torch.utils.data.IterableDataset):
    """Its state leaves out its buffer."""

    def __init__(self):
        self.read = 0

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]

    def __iter__(self):
        buffer = []
        while self.read < 10:
            self.read += 1
            buffer.append(torch.full((data.WIDTH,), self.read / 10))
            if len(buffer) == 3:
                yield buffer.pop(self.read % 3)
        self.read = 0
        yield from buffer


@pytest.mark.newest
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.full
def test_a_datasets_own_state_is_not_trusted_unchecked(workers, tmp_path):
    def variant(_pl, base, _settings):
        return type(
            "Job", (base,), {"train_dataloader": lambda _: StatefulDataLoader(Forgetful(), 2, num_workers=workers)}
        )

    assert_exact(Case(variant=variant, saves=("steps",)), tmp_path)


def fetch_after_the_step(batches, learn):
    batch = next(batches, None)
    while batch is not None:
        save = learn(batch, lambda: None)
        batch = next(batches, None)
        save()


def fetch_before_backward(batches, learn):
    held = [next(batches, None)]
    while held[0] is not None:
        learn(held.pop(), lambda: held.append(next(batches, None)))()


def seed_each_epoch(batches, learn):
    for batch in batches:
        learn(batch, lambda: None)()


@pytest.mark.parametrize("loop", [fetch_after_the_step, fetch_before_backward, seed_each_epoch])
@pytest.mark.full
def test_a_loop_that_fetches_ahead_or_seeds_each_epoch(loop):
    def train(resume, ours=True):
        data.seed_all(0)
        model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(data.WIDTH, 1))
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.01), DataLoader(data.Noisy(12), 2, shuffle=True)
        model, loader = rngckpt.pytorch.track(model, loader) if ours else (model, loader)
        steps = itertools.count(resume + 1)
        if resume:
            model.load_state_dict(torch.load(f"{resume}.pt"))
            ours and rngckpt.restore(f"{resume}.pt")

        def learn(batch, meanwhile):
            loss, step = model(batch).pow(2).mean(), next(steps)
            meanwhile()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return lambda: resume or (rngckpt.save(f"{step}.pt", step), torch.save(model.state_dict(), f"{step}.pt"))

        for epoch in range(resume // 6, 2):
            loop is seed_each_epoch and data.seed_all(epoch + 1)
            ours and loader.set_epoch(epoch)
            loop(iter(loader), learn)
        return cases.digest(model.state_dict())

    whole = ranks.alone(train, 0, environment=ranks.CHECKED)
    assert [ranks.alone(train, step, environment=ranks.CHECKED) for step in (2, 5, 7, 9)] == [whole] * 4
    assert [each["verdict"] for each in ranks.resumes()] == ["verified"] * 4
    assert ranks.alone(train, 7, False) != whole
    assert Path("12.pt").exists()
