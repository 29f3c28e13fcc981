"""A model sharded over two ranks or more, whose checkpoints are directories. It resumes from the one that is named."""

import sys
from typing import Any

import task
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import rngckpt


def main() -> None:
    rank, size = task.join_ranks()
    model, dataset = task.Net(), task.NoisyPoints()
    task.seed(rank)
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = DataLoader(dataset, task.BATCH, sampler=DistributedSampler(dataset), num_workers=1)
    model, loader = rngckpt.pytorch.track(model, loader)

    def shards(epoch: int, step: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "epoch": epoch, "step": step}

    first_epoch = step = 0
    if len(sys.argv) > 1:
        state = shards(0, 0)
        dcp.load(state, checkpoint_id=sys.argv[1])
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        first_epoch, step = state["epoch"], state["step"]
        rngckpt.restore(sys.argv[1], step)

    for epoch in range(first_epoch, task.EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            step += 1
            if step % task.SAVE_EVERY == 0:
                directory = f"checkpoints/step-{step}"
                dcp.save(shards(epoch, step), checkpoint_id=directory)
                rngckpt.save(directory, step)
    task.report(rank, model)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
