"""Accumulation, a schedule, an average of the weights, and a log."""

import outside
import torch
from torch.utils.data import DataLoader

torch.manual_seed(3)
model = outside.network()
optimizer = torch.optim.AdamW(model.parameters(), 0.02)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
average = [each.detach().clone() for each in model.parameters()]
with open("losses", "w") as log:
    for _ in range(3):
        for number, batch in enumerate(DataLoader(outside.samples(), 3, shuffle=True)):
            loss = outside.error(model, batch)
            loss.backward()
            if number % 2:
                outside.step()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                average = [old.lerp(new.detach(), 0.1) for old, new in zip(average, model.parameters())]
                print(loss.item(), file=log, flush=True)
outside.result(*average)
