"""What earlier releases stored for an unedited script resumes exactly.

RNGCKPT_TEST_GOLDEN=NAME adds this release's files under that name.
"""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import scripts
import starts
from scripts import Options

pytestmark = pytest.mark.usefixtures("without_snapshots")

GOLDEN = Path(__file__).resolve().parents[1] / "golden" / "unedited"


class Draws(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([index, random.getrandbits(20), torch.randint(1 << 20, ())])


def script(options):
    """It returns only integers, which are the same on every machine."""
    net, seen, first = torch.nn.Linear(1, 1), [], 0
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    scripts.seed(scripts.rank())
    loader = DataLoader(Draws(), 2, shuffle=True, num_workers=1, persistent_workers=True)
    if os.path.exists("last.pt"):
        state = torch.load("last.pt")
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["epoch"]
    for epoch in range(first, options.epochs):
        for batch in loader:
            seen += [[*batch.flatten().tolist(), random.getrandbits(20)]] * (epoch > 0)
            net(torch.ones(1)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        if epoch == first == scripts.rank() == 0:
            torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 1}, "last.pt")
        if scripts.size() > 1:
            torch.distributed.barrier()
    return seen


def add(name, size):
    folder = GOLDEN / f"{name}-{size}"
    endings = starts.start(script, Options(), size, directory=f"/tmp/golden-{size}").endings
    shutil.copytree(f"/tmp/golden-{size}", folder, ignore=shutil.ignore_patterns("log-*", "runs", "*.checks", ".notes"))
    (folder / "expected.json").write_text(json.dumps(endings))
    shutil.rmtree(f"/tmp/golden-{size}")


for size in (1, 2) if "RNGCKPT_TEST_GOLDEN" in os.environ else ():
    add(os.environ["RNGCKPT_TEST_GOLDEN"], size)


@pytest.mark.parametrize("folder", sorted(GOLDEN.iterdir()), ids=lambda folder: folder.name)
def test_an_earlier_releases_checkpoint_resumes_exactly(folder):
    expected = json.loads((folder / "expected.json").read_text())
    shutil.copytree(folder, "copy")
    resumed = [starts.start(script, Options(), len(expected), flag, "copy").endings for flag in (True, False)]
    assert resumed[0] == expected != resumed[1]
