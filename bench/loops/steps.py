"""Prints the seconds of a step whose work takes 10 ms."""

import time

import torch
from torch.utils.data import DataLoader, TensorDataset

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
clocks = []
for (batch,) in DataLoader(TensorDataset(torch.randn(800, 8)), 4, shuffle=True):
    clocks.append(time.perf_counter())
    while time.perf_counter() < clocks[-1] + 0.010:
        pass
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
print([(clocks[-1] - clocks[-181]) / 180])
