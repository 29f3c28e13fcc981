"""LBFGS, which calls its closure several times in a step."""

import outside
import torch

torch.manual_seed(3)
model = outside.network()
optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3, history_size=4)


def closure():
    optimizer.zero_grad()
    loss = outside.error(model, outside.samples())
    loss.backward()
    return loss


for _ in range(18):
    outside.step()
    optimizer.step(closure)
outside.result(*model.parameters())
