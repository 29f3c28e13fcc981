"""The optimizer only holds the rate, and the script changes the weights itself."""

import outside
import torch

torch.manual_seed(3)
model = outside.network()
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for _ in range(18):
    outside.step()
    optimizer.zero_grad()
    outside.error(model, outside.samples()).backward()
    for each in model.parameters():
        each.data -= optimizer.defaults["lr"] * each.grad
outside.result(*model.parameters())
