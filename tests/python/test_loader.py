"""A tracked loader gives what the bare one gives, and a new one takes it up at any batch."""

import fractions
import functools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, Sampler

import datasets_that_draw as data
import ranks
from rngckpt._base import tree
from rngckpt._generators.group import Generators
from rngckpt._torch.data.tracker import Tracker

EPOCHS = 3


class Buffered(IterableDataset):
    """A shuffle buffer: what it yields depends on every draw that it has made."""

    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        buffer = list(range(16))
        for index in range(16, 56):
            slot = self.rng.randrange(16)
            yield buffer[slot]
            buffer[slot] = index


class Coin(Sampler):
    def __init__(self):
        pass

    def __iter__(self):
        return (random.randrange(40) for _ in range(40))


class InPlace(IterableDataset):
    """As a sampler or a dataset, each epoch's order depends on all earlier ones."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        random.shuffle(self.items)
        return iter([int(item) for item in self.items])


class Counting(Sampler):
    def __init__(self):
        self.calls = 0

    def __iter__(self):
        self.calls += 1
        return iter(random.Random(self.calls).sample(range(8), 8))


class Subclass(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def _seed_numpy(worker):
    np.random.seed(torch.initial_seed() % 2**31 + worker)


def _with_replacement():
    sampler = RandomSampler(range(99), True, 70, torch.Generator().manual_seed(1))
    return DataLoader(data.Noisy(99), 2, sampler=sampler)


LOADERS = {
    "no batches": lambda: DataLoader(data.Noisy(7), None, shuffle=True, num_workers=2, persistent_workers=True),
    "3 workers": lambda: DataLoader(
        data.Noisy(41), 2, True, num_workers=3, worker_init_fn=_seed_numpy, prefetch_factor=1
    ),
    "with replacement": _with_replacement,
    "a sampler that shares the loop's generator": lambda: DataLoader(data.Noisy(40), 1, sampler=Coin(), num_workers=2),
    "a stream that shares the loop's generators": lambda: DataLoader(data.Stream(40), 1),
    "a shuffle buffer with its own generator": lambda: DataLoader(Buffered(random.Random(1)), 1),
    "a subclass that iterates by itself": lambda: Subclass(data.Noisy(9), 2, shuffle=True, num_workers=2),
    "the same with persistent workers": lambda: Subclass(data.Noisy(9), 2, num_workers=2, persistent_workers=True),
    "a sampler that shuffles in place": lambda: DataLoader(data.Noisy(8), 2, sampler=InPlace(np.arange(8))),
    "a sampler that counts its calls": lambda: DataLoader(data.Noisy(8), 2, sampler=Counting()),
    "any objects shuffled in place": lambda: DataLoader(InPlace([fractions.Fraction(n) for n in range(8)]), 2),
    "a stream that shuffles in place": lambda: DataLoader(InPlace(list(range(8))), 2),
    "the same in a worker": lambda: DataLoader(InPlace(list(range(8))), 2, num_workers=1, persistent_workers=True),
    "a list": lambda: [torch.tensor(index) for index in range(5)],
}


def loop(source, epoch=0, on_batch=lambda epoch: None):
    seen = []
    for current in range(epoch, EPOCHS):
        for batch in source:
            seen.append((batch.tolist(), data.noise()))
            on_batch(current)
    return seen


def resumes(make, stops):
    """For each stop: whether the rest is the same, the risks, and whether it is the same without the tracker."""
    data.seed_all(1)
    bare = loop(make())
    data.seed_all(1)
    tracker, saves = Tracker(make()), []
    followed = loop(tracker, 0, lambda e: saves.append(tree.encode((e, tracker.state(), Generators({}).read()))))
    assert followed == bare
    outcomes = []
    for stop in stops(len(bare) // EPOCHS):
        epoch, state, generators = tree.decode(saves[stop])
        data.seed_all(2)
        tracker = Tracker(make())
        risks = tracker.restore(state)
        Generators({}).write(generators)
        outcomes.append((loop(tracker, epoch) == bare[stop + 1 :], risks))
    return outcomes


@pytest.mark.parametrize("name", LOADERS)
def test_the_rest_is_the_same(name):
    outcomes = ranks.alone(resumes, LOADERS[name], lambda n: [0, n - 3, n - 1, n + n // 2])
    assert outcomes == [(True, [])] * 4


def test_a_shuffle_buffer_on_the_loops_generator_is_caught():
    ((same, risks),) = ranks.alone(resumes, lambda: DataLoader(Buffered(random), 1), lambda n: [n - 10])
    assert not same
    assert "a seeded generator of its own" in risks[0]


@pytest.mark.newest  # it takes two more imports of torch
@pytest.mark.full
def test_spawned_workers():
    make = functools.partial(
        DataLoader,
        data.OwnGenerators(6),
        2,
        True,
        num_workers=1,
        multiprocessing_context="spawn",
        persistent_workers=True,
    )
    assert ranks.alone(resumes, make, lambda n: [n]) == [(True, [])]


class Logged(data.Noisy):
    def __getitem__(self, index):
        with open("loaded", "a") as log:
            log.write(f"{index}\n")
        return super().__getitem__(index)


@pytest.mark.parametrize("workers", [0, 2])
def test_no_skipped_sample_and_no_earlier_epoch_is_loaded(workers):
    def job():
        make = functools.partial(DataLoader, Logged(20), 2, num_workers=workers, persistent_workers=bool(workers))
        tracker = Tracker(make())
        list(tracker)
        state = [tracker.state() for _ in tracker][6]
        open("loaded", "w").close()
        tracker = Tracker(make())
        tracker.restore(state)
        list(tracker)
        with open("loaded") as log:
            return sorted(map(int, log))

    assert ranks.alone(job) == list(range(14, 20))


def test_a_replay_shows_its_progress(capfd):
    ranks.alone(resumes, lambda: DataLoader(data.Stream(8), 1), lambda n: [4])
    assert "replaying the loader to its position: batch 1 of 5" in capfd.readouterr().err


def test_a_changed_loader_is_named_and_goes_on_in_the_same_order():
    def job():
        tracker = Tracker(DataLoader(range(20), 2, shuffle=True))
        batches, states = zip(*((batch.tolist(), tracker.state()) for batch in tracker))
        changed = Tracker(DataLoader(range(20), 2, shuffle=True, num_workers=2))
        return changed.restore(states[2]), tuple(batch.tolist() for batch in changed) == batches[3:]

    (risk,), same_order = ranks.alone(job)
    assert "num_workers was 0 and is 2" in risk
    assert same_order


def _iterated_before():
    loader = DataLoader(data.Noisy(8), 2, num_workers=1, persistent_workers=True)
    next(iter(loader))
    return loader


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (_iterated_before, "also iterated outside training"),
        (lambda: iter(range(9)), "may keep its position"),
        (lambda: DataLoader(data.StatefulStream(9)), "may keep its position"),
        pytest.param(lambda: DataLoader(range(8), num_workers=2, in_order=False), "in_order", marks=pytest.mark.newest),
    ],
)
def test_what_cannot_be_exact_is_a_risk(make, cause):
    def job():
        tracker = Tracker(make())
        next(iter(tracker))
        tracker.state(over=True)
        return tracker.risks()

    (risk,) = ranks.alone(job)
    assert cause in risk
