"""What the script lets go of must be freed at once, as it is without rng-ckpt."""

import gc
import weakref

import outside
import torch
from torch.utils.data import DataLoader

gc.disable()
torch.manual_seed(3)
model = outside.network()
optimizer = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(3):
    loader, scratch = DataLoader(outside.samples(), 6, shuffle=True), torch.zeros(5)
    for batch in loader:
        outside.step()
        optimizer.zero_grad()
        outside.error(model, batch + scratch[0]).backward()
        optimizer.step()
    gone = [weakref.ref(loader), weakref.ref(scratch)]
    del loader, scratch
    assert [each() for each in gone] == [None, None]
outside.result(*model.parameters())
