"""What a Lightning save and a step cost with every check on, for a large model and for many objects.

./dev cluster exec python bench/checks_cost.py [--rounds N]
"""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_cost import BATCH, STEP_SECONDS, Model, Samples, fit, ranks
from torch.utils.data import DataLoader
from turns import begin, in_turns, report

from rngckpt.lightning import RNGCheckpoint

MEGABYTES = 400
CHECKED_STEPS, STEPS = 10, 50


class Listed(Samples):
    def __init__(self) -> None:
        super().__init__()
        self.items = [(f"{index}.jpg", index % 1000) for index in range(1_000_000)]


class Timed(pl.Callback):
    """The first save warms up. Without rng-ckpt, it is made as durable as with it."""

    def __init__(self, syncs: bool) -> None:
        self.syncs, self.seconds = syncs, 0.0

    def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:
        if trainer.global_step in (1, 2):
            path, begun = Path(trainer.default_root_dir, f"{trainer.global_step}.ckpt"), time.perf_counter()
            trainer.save_checkpoint(path)
            if self.syncs:
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            self.seconds = time.perf_counter() - begun


def one_fit(ours: bool, submodules: int, steps: int) -> tuple[float, float]:
    """Seconds of a save, and of a step after the checked ones. The weights are frozen, so that a step stays short."""
    model, timed = Model(STEP_SECONDS), Timed(syncs=not ours)
    model.more = torch.nn.ModuleList(torch.nn.Linear(1, 1, bias=False) for _ in range(submodules))
    for each in model.more:
        each.weight = torch.nn.Parameter(torch.rand(MEGABYTES * 10**6 // 4 // submodules), requires_grad=False)
    loader = DataLoader(Listed() if submodules > 10 else Samples(), BATCH, shuffle=True)
    with tempfile.TemporaryDirectory(dir=".") as directory:
        os.environ.update({"RNGCKPT_DIR": f"{directory}/job"} if ours else {})
        fit(directory, model, loader, [timed, *[RNGCheckpoint()] * ours], CHECKED_STEPS + steps + 1)
    return timed.seconds, (model.starts[-1] - model.starts[CHECKED_STEPS]) / steps


def main() -> None:
    rounds = begin(__doc__)
    for what, submodules in (("10 submodules", 10), ("1,000 submodules and a list of a million items", 1000)):

        def measure(ours: bool, submodules: int = submodules) -> Any:
            return ranks.alone(one_fit, ours, submodules, STEPS)

        pairs = in_turns(rounds, measure, True, False)
        for index, part in enumerate((f"a save of {MEGABYTES} MB against Lightning's with an fsync", "a step")):
            report(f"{what}: {part}", [(first[index], second[index]) for first, second in pairs])


if __name__ == "__main__":
    main()
