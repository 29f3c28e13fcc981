"""The program of tests/golden/snapshot-1. It must not change."""

import os

import torch

torch.manual_seed(3)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
drawn = []
for step in range(8):
    if step == 5 and os.path.exists("dies"):
        os._exit(1)
    drawn.append(int(torch.randint(100, ())))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
print(drawn, int(optimizer.state[model.bias]["step"]))
