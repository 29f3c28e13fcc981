"""Prints the stall between two steps, with so many submodules and so many paths that training never changes."""

import statistics
import sys
import time

import torch

model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(int(sys.argv[1]))))
paths = [f"data/{number}.jpg" for number in range(int(sys.argv[2]))]
optimizer = torch.optim.SGD(model.parameters(), 0.001)
stalls, stepped = [], time.perf_counter()
for _ in range(7):
    stalls.append(time.perf_counter() - stepped)
    model(torch.ones(2) * len(paths)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    stepped = time.perf_counter()
print([statistics.median(stalls[2:])])
