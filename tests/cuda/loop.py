"""Plain loops with no checkpoint code, which need only torch: loop.py DEVICE CASE

It dies after the step that the file `last-step` names, and otherwise prints a digest of its weights.
"""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

DEVICE, CASE = torch.device(sys.argv[1]), sys.argv[2]
IS_GPU = DEVICE.type == "cuda"
STEPS = 24


class Recurrent(nn.LSTM):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


def network() -> tuple[nn.Module, tuple[int, ...]]:
    """With the shape of a batch. They are large enough for a GPU's kernels to add in more than one order."""
    rows = 32 if IS_GPU else 2
    if CASE == "convolution":
        torch.backends.cudnn.benchmark = True
        layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(2)
        return nn.Sequential(*layers), (rows, 3, 36, 36)
    if CASE == "attention":
        return nn.TransformerEncoderLayer(128, 2, 256, batch_first=True), (2, 32 * rows, 128)
    if CASE == "rnn":
        return Recurrent(16, 32, 2, dropout=0.3), (12, rows, 16)
    return nn.Sequential(nn.Linear(17, 63), nn.Dropout(0.2), nn.Tanh(), nn.Linear(63, 5)), (rows, 17)


def captured(step: Callable[[Tensor], None], batch: Tensor) -> Callable[[Tensor], None]:
    """The usual recipe for a whole step: three on a side stream, and then the capture."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(batch)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        step(batch)

    def replay(new: Tensor) -> None:
        batch.copy_(new)
        graph.replay()

    return replay


def main() -> None:
    rank = int(os.environ.get("RANK", "0"))
    if CASE == "ddp":
        if IS_GPU:
            torch.cuda.set_device(rank)
        torch.distributed.init_process_group("nccl" if IS_GPU else "gloo")
    torch.manual_seed(rank)
    net, shape = network()
    model = net.to(DEVICE)
    if CASE == "ddp":
        model = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    if CASE == "reduce-overhead":
        model = torch.compile(net, mode="reduce-overhead")
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    uses_amp = CASE in ("amp", "attention")
    scaler = torch.amp.GradScaler(DEVICE.type, growth_interval=5, enabled=uses_amp)

    def step(batch: Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, enabled=uses_amp):
            net.output = model(batch)  # which reduce-overhead overwrites
            loss = net.output.float().sin().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()

    run = captured(step, torch.randn(shape, device=DEVICE)) if CASE == "graph" else step
    for index in range(1, STEPS + 1):
        run(torch.randn(shape, device=DEVICE))
        if os.path.exists("last-step") and Path("last-step").read_text() == f"{index}\n":
            os.kill(os.getpid(), 9)
    if rank == 0:
        weights = [each.tolist() for each in net.state_dict().values()]
        print(hashlib.sha256(repr((weights, scaler.get_scale())).encode()).hexdigest())
    if CASE == "ddp":
        torch.distributed.destroy_process_group()


main()
