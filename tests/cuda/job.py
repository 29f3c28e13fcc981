"""A short job on one device, which needs only torch: job.py DEVICE HOW LAST_STEP

HOW is `unedited` or `tracked`. It saves within its epochs, dies after LAST_STEP, and otherwise prints how it ended.
"""

import hashlib
import os
import sys

import torch

DEVICE, HOW, LAST = torch.device(sys.argv[1]), sys.argv[2], int(sys.argv[3])
DRAWS_ON = "cpu" if DEVICE.type == "lazy" else DEVICE  # a lazy draw happens whenever its value is first needed
BATCHES = 6


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
        self.average = None

    def forward(self, x):
        mean = x.mean(0)
        self.average = mean if self.average is None else 0.9 * self.average + 0.1 * mean
        noise = torch.nn.functional.dropout(torch.randn(x.shape, device=DRAWS_ON), 0.3).to(DEVICE)
        return self.layers(x - self.average + noise).pow(2).mean()


class Batches:
    """The order is a tensor on the device."""

    def __init__(self):
        self.points = torch.randn(BATCHES * 4, 8).to(DEVICE)

    def __iter__(self):
        self.order = torch.randperm(len(self.points), device=DRAWS_ON).to(DEVICE)
        return (self.points[each] for each in self.order.split(4))


def main():
    if DEVICE.type == "lazy":
        __import__("torch._lazy.ts_backend")._lazy.ts_backend.init()
    torch.use_deterministic_algorithms(DEVICE.type == "cuda")
    torch.manual_seed(1)
    net, step = Net().to(DEVICE), 0
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    if HOW == "tracked":
        import rngckpt

        net, loader = rngckpt.pytorch.track(net, Batches())
    else:
        loader = torch.utils.data.DataLoader(torch.randn(BATCHES * 4, 8), 4, shuffle=True)
    if os.path.exists("last.pt"):
        state = torch.load("last.pt")
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
        if HOW == "tracked":
            rngckpt.restore("last.pt", step)
    for epoch in range(step // BATCHES, 3):
        skip = 0 if HOW == "tracked" else step - epoch * BATCHES
        for index, batch in enumerate(loader):
            if index < skip:
                continue
            optimizer.zero_grad()
            net(batch.to(DEVICE)).backward()
            optimizer.step()
            if DEVICE.type == "lazy":
                torch._lazy.mark_step()
            if (step := step + 1) == LAST:
                os.kill(os.getpid(), 9)
            if step == 8:
                if HOW == "tracked":
                    rngckpt.save("last.pt", step)
                weights = {name: each.cpu() for name, each in net.state_dict().items()}
                moments = optimizer.state_dict()
                moments["state"] = {
                    key: {n: t.cpu() for n, t in each.items()} for key, each in moments["state"].items()
                }
                torch.save({"model": weights, "optimizer": moments, "step": step}, "last.pt")
    print(hashlib.sha256(repr([each.cpu().tolist() for each in net.parameters()]).encode()).hexdigest())


main()
