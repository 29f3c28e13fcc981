"""Mixed precision and torch.compile."""

import outside
import torch

torch.manual_seed(3)
network = outside.network()
model = torch.compile(network, backend="aot_eager")
optimizer = torch.optim.Adam(model.parameters(), 0.02)
scaler = torch.amp.GradScaler("cpu", growth_interval=4)
for _ in range(18):
    outside.step()
    with torch.autocast("cpu", torch.bfloat16):
        loss = outside.error(model, torch.randn(4, 3))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
outside.result(*network.parameters(), torch.tensor(scaler.get_scale()))
