"""All 400 MB change in each step. It prints the stall, the time until the writing has ended, and torch.save's time.

Last comes its peak memory in bytes.
"""

import os
import resource
import sys
import threading
import time

import torch

model = torch.nn.Sequential(*(torch.nn.Linear(2000, 2000, bias=False) for _ in range(25)))
optimizer = torch.optim.SGD(model[0].parameters(), 0.001)
times: list[float] = []
stepped = time.perf_counter()
for _ in range(int(sys.argv[1]) + 3):
    stall = time.perf_counter() - stepped
    while any(each.name == "rng-ckpt" for each in threading.enumerate()):
        time.sleep(0.001)
    durable = time.perf_counter()
    with open("peer.pt", "wb") as file:
        torch.save(list(model.parameters()), file)
        file.flush()
        os.fsync(file.fileno())
    times += [stall, durable - stepped, time.perf_counter() - durable]
    with torch.no_grad():
        for weights in model.parameters():
            weights += 1e-3
    model[0](torch.ones(2000)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    stepped = time.perf_counter()
print([*times[9:], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10])
