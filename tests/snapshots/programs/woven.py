import outside
import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

fabric = Fabric(accelerator="cpu")
fabric.seed_everything(3)
model = outside.network()
model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), 0.02))
loader = fabric.setup_dataloaders(DataLoader(outside.samples(), 6, shuffle=True))
for _ in range(3):
    for batch in loader:
        outside.step()
        optimizer.zero_grad()
        fabric.backward(outside.error(model, batch))
        optimizer.step()
outside.result(*model.parameters())
