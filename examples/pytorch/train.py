"""A plain DDP loop that resumes exactly from any of its checkpoints, under srun, under torchrun or alone.

It resumes from the checkpoint that is named, or else from the job's latest. On USR1 it saves and exits.
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import task
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import rngckpt


def write(state: dict[str, Any], path: Path) -> None:
    """A kill leaves a complete checkpoint or none."""
    with open(path.with_suffix(".tmp"), "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?")
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step")
    args = parser.parse_args()

    rank, size = task.join_ranks()
    net, dataset = task.Net(), task.NoisyPoints()
    task.seed(rank)
    model = DistributedDataParallel(net) if size > 1 else net
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    loader = DataLoader(dataset, task.BATCH, sampler=DistributedSampler(dataset, size, rank), num_workers=1)
    model, loader = rngckpt.pytorch.track(model, loader)

    first_epoch = step = 0
    latest = None if args.checkpoint or "RNGCKPT_DIR" not in os.environ else rngckpt.latest()
    if path := latest.checkpoint if latest else args.checkpoint:
        state = torch.load(path, weights_only=True)
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first_epoch, step = state["epoch"], state["step"]
        rngckpt.restore(path, step)
        print(f"{rank} resumed at step {step}\n", end="", flush=True)

    for epoch in range(first_epoch, task.EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            step += 1
            time.sleep(args.pause)

            stop = rngckpt.should_stop()
            if stop or step % task.SAVE_EVERY == 0:
                path = Path(f"checkpoints/step-{step}.pt")
                rngckpt.save(path, step)
                if rank == 0:
                    parts = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
                    write({**parts, "epoch": epoch, "step": step}, path)
            if stop:
                return
    task.report(rank, net)


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
