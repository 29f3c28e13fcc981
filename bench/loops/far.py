"""It dies just after the given batch. Started again, it prints the seconds from its set-up to that batch."""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.began = time.time()  # where a resume does not put the first start's back
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
for number, (batch,) in enumerate(DataLoader(TensorDataset(torch.randn(40_400, 8)), 4, shuffle=True)):
    if number > int(sys.argv[1]):
        print([time.time() - torch.began], flush=True)
        os._exit(1)
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
