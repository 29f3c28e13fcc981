"""What happens to a script from outside, and its result. It keeps nothing where a snapshot would see it."""

import hashlib
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def step():
    """The signal goes to the job's process group, and to the ranks that torchrun has put in groups of their own."""
    Path(f"pid-{rank()}").write_text(str(os.getpid()))
    if rank():
        return
    with open("steps", "ab") as file:
        file.write(b".")
        count = file.tell()
    for fate in Path().glob(f"dies-{count}-*"):
        number = signal.Signals["SIG" + fate.name.rpartition("-")[2]]
        others = {os.getpgid(int(text)) for each in Path().glob("pid-*") if (text := each.read_text())}
        for group in [*(others - {os.getpgid(0)}), 0]:
            os.killpg(group, number)


def result(*tensors):
    """The next random number shows each rank's own stream."""
    numbers = [each.detach().tolist() for each in (*tensors, torch.rand(1))]
    Path(f"result-{rank()}").write_text(hashlib.sha256(repr(numbers).encode()).hexdigest())


def network():
    return torch.nn.Sequential(torch.nn.Linear(3, 6), torch.nn.Dropout(0.3), torch.nn.ReLU(), torch.nn.Linear(6, 1))


def samples():
    return torch.linspace(-2, 2, 108).reshape(36, 3).sin()


def error(model, batch):
    return (model(batch).float() - batch.prod(1, keepdim=True)).abs().mean()
