"""DDP or FSDP2, on ranks that a launcher starts or that the script spawns."""

import sys

import outside
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

LOSSES = 0


def weighted(loss):
    global LOSSES
    LOSSES += 1
    return loss * (1 + LOSSES / 100)


def train(rank=-1, size=-1):
    dist.init_process_group("gloo", rank=rank, world_size=size)
    torch.manual_seed(3)
    model = outside.network()
    if "sharded" in sys.argv:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(10 + dist.get_rank())
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    data = outside.samples()
    loader = DataLoader(data, 2, sampler=DistributedSampler(data))
    for epoch in range(30 if "long" in sys.argv else 3):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            outside.step()
            optimizer.zero_grad()
            weighted(outside.error(model, batch)).backward()
            optimizer.step()
    outside.result(*(each.to_local() if "sharded" in sys.argv else each for each in model.parameters()))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(train, (3,), 3)
    else:
        train()
