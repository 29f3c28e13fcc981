"""A Lightning Fabric loop. It resumes from the checkpoint that is named."""

import sys

import task
import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

import rngckpt


def main() -> None:
    rank, size = task.join_ranks()
    fabric = Fabric(accelerator="cpu", strategy="ddp" if size > 1 else "auto", devices=size)
    fabric.launch()
    model = task.Net()
    task.seed(rank)
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
    loader = fabric.setup_dataloaders(DataLoader(task.NoisyPoints(), task.BATCH, shuffle=True, num_workers=1))
    model, loader = rngckpt.fabric.track(fabric, model, loader)

    state = {"model": model, "optimizer": optimizer, "epoch": 0, "step": 0}
    if len(sys.argv) > 1:
        fabric.load(sys.argv[1], state)

    for epoch in range(state["epoch"], task.EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            fabric.backward(model(**batch)["loss"])
            optimizer.step()
            state.update(epoch=epoch, step=state["step"] + 1)
            if state["step"] % task.SAVE_EVERY == 0:
                fabric.save(f"checkpoints/step-{state['step']}.ckpt", state)
    task.report(rank, model)


if __name__ == "__main__":
    main()
