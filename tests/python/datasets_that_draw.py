"""Small datasets and samplers that draw from every kind of generator."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

WIDTH = 6


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def noise():
    return random.gauss(0, 1) + float(np.random.randn()) + torch.randn(()).item()


def sample(index, extra=0.0):
    return torch.sin(torch.arange(WIDTH) * (index + 1.0)) + 0.1 * (noise() + extra)


class Noisy(Dataset):
    def __init__(self, length, seed=0):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return sample(index)


class OwnGenerators(Noisy):
    """It holds one generator from the start, and makes another at first use."""

    def __init__(self, length, seed=0):
        super().__init__(length)
        self.rng = np.random.default_rng(seed)
        self.lazy = None

    def __getitem__(self, index):
        if self.lazy is None:
            self.lazy = random.Random(torch.randint(1 << 30, ()).item())
        return sample(index, self.rng.normal() + self.lazy.random())


def share(length):
    """This worker's indices. The shares are uneven, so that one worker runs out first."""
    info = get_worker_info()
    if info is None:
        return list(range(length))
    return [index for index in range(length) if min(index % (info.num_workers + 1), info.num_workers - 1) == info.id]


class Stream(IterableDataset):
    """It shuffles anew in each epoch, which it counts by itself."""

    def __init__(self, length, seed=0):
        self.length = length
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        indices = share(self.length)
        random.shuffle(indices)
        return (sample(index, self.epoch) for index in indices)


class SizedStream(Stream):
    def __len__(self):
        return self.length


class StatefulStream(IterableDataset):
    def __init__(self, length, seed=0):
        self.length = length
        self.position = 0

    def __iter__(self):
        indices = share(self.length)
        while self.position < len(indices):
            self.position += 1
            yield sample(indices[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class ChunkSampler(Sampler):
    """It draws from a global generator in the middle of an epoch."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        for start in range(0, self.length, 3):
            chunk = list(range(start, min(start + 3, self.length)))
            random.shuffle(chunk)
            yield from chunk
