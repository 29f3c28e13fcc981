"""An iterable dataset, with as many workers as the argument says, behind a generator and itertools."""

import itertools
import sys

import outside
import torch
from torch.utils.data import DataLoader, IterableDataset


class Noise(IterableDataset):
    def __iter__(self):
        for _ in range(12):
            yield torch.randn(3)


def forever(loader):
    while True:
        yield from loader


if __name__ == "__main__":
    torch.manual_seed(3)
    model = outside.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    batches = forever(DataLoader(Noise(), 2, num_workers=int(sys.argv[1])))
    for count, scale, batch in zip(itertools.count(1), itertools.cycle([1, 2, 3, 4]), itertools.islice(batches, 18)):
        outside.step()
        optimizer.zero_grad()
        (outside.error(model, batch) * scale / count).backward()
        optimizer.step()
    outside.result(*model.parameters())
