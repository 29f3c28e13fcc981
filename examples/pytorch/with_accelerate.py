"""An Accelerate loop. It resumes from the checkpoint that is named."""

import sys

import task
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import rngckpt


class Progress(dict[str, int]):
    def state_dict(self) -> dict[str, int]:
        return dict(self)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.update(state)


def main() -> None:
    accelerator = Accelerator(cpu=True)
    model = task.Net()
    task.seed(accelerator.process_index)
    loader = DataLoader(task.NoisyPoints(), task.BATCH, shuffle=True, num_workers=1)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.01), loader)
    model, loader = rngckpt.accelerate.track(accelerator, model, loader)

    progress = Progress(epoch=0, step=0)
    accelerator.register_for_checkpointing(progress)
    if len(sys.argv) > 1:
        accelerator.load_state(sys.argv[1])

    for epoch in range(progress["epoch"], task.EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            progress.update(epoch=epoch, step=progress["step"] + 1)
            if progress["step"] % task.SAVE_EVERY == 0:
                accelerator.save_state(f"checkpoints/step-{progress['step']}")
    task.report(accelerator.process_index, model)


if __name__ == "__main__":
    main()
