import outside
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
torch.manual_seed(3)
model = outside.network()
optimizer = torch.optim.Adam(model.parameters(), 0.02)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(outside.samples(), 3, shuffle=True))
for _ in range(3):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(outside.error(model, batch))
            if accelerator.sync_gradients:
                outside.step()
            optimizer.step()
            optimizer.zero_grad()
outside.result(*model.parameters())
