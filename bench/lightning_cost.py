"""What the Lightning callback costs, as two kinds of ratio, and where the time goes in the dearest case.

./dev cluster exec python bench/lightning_cost.py [--rounds N]
"""

from __future__ import annotations

import contextlib
import io
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader, Dataset, IterableDataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "python"))

from turns import Pairs, begin, in_turns, report

import cases
import ranks
from rngckpt._generators.group import Generators
from rngckpt._torch.data import recording
from rngckpt.lightning import RNGCheckpoint, _stops

BATCH = 16
EARLY, LATE = 10, 10_000
SAMPLE_SECONDS = 0.001
STEP_SECONDS = 0.010
STEPS = 50
PROFILED_STEPS = 1000


class Samples(Dataset):
    seconds = 0.0  # of the class: a resume with another value in the dataset itself would be a changed run

    def __len__(self) -> int:
        return (LATE + 100) * BATCH

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.seconds:
            time.sleep(self.seconds)
        return torch.rand(4)


class Stream(IterableDataset):
    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            yield torch.rand(4)


class Model(pl.LightningModule):
    def __init__(self, seconds: float = 0.0) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        self.seconds = seconds
        self.starts = []
        self.cpu_starts = []

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        self.starts.append(time.perf_counter())
        self.cpu_starts.append(time.thread_time())
        while time.thread_time() < self.cpu_starts[-1] + self.seconds:
            pass
        return self.net(batch).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-6)


class Requeueing(LightningEnvironment):
    """Has the ranks ask each other about the stop signal, as they do under Slurm."""

    auto_requeue = True
    requeue_signal = signal.SIGUSR1


class Saver(pl.Callback):
    def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:
        if trainer.global_step in (EARLY, LATE):
            trainer.save_checkpoint(Path(trainer.default_root_dir, f"{trainer.global_step}.ckpt"))


class Getters(pl.Callback):
    """The least that tells a dataset's draws from the step's: each global generator's own getter, twice a step."""

    def on_train_batch_end(self, *_: object) -> None:
        for _reading in range(2):
            random.getstate()
            np.random.get_state()
            torch.get_rng_state()


def fit(
    directory: str,
    model: Model,
    loader: DataLoader,
    callbacks: list[pl.Callback],
    steps: int,
    checkpoint: str | None = None,
    size: int = 1,
) -> None:
    options = {"callbacks": callbacks, "max_steps": steps, "enable_checkpointing": False, "plugins": [Requeueing()]}
    with ranks.heard() as warnings:
        cases.make_trainer(pl, size, directory, **options).fit(model, loader, ckpt_path=checkpoint)
    if warnings:
        raise RuntimeError(warnings)


def resume_times(directory: str, rounds: int, workers: int) -> Pairs:
    def loader(seconds: float) -> DataLoader:
        Samples.seconds = seconds
        return DataLoader(Samples(), BATCH, shuffle=True, num_workers=workers)

    def to_first_step(batch: int) -> float:
        model, begun = Model(), time.perf_counter()
        fit(directory, model, loader(SAMPLE_SECONDS), [RNGCheckpoint()], batch + 1, f"{directory}/{batch}.ckpt")
        return model.starts[-1] - begun  # the resume has put back the starts before it

    fit(directory, Model(), loader(0), [RNGCheckpoint(), Saver()], LATE + 1)
    return in_turns(rounds, to_first_step, LATE, EARLY)


class Rotating(pl.Callback):
    """Saves under a new name at each step and removes the last file, and ends the program after `saves` of them."""

    def __init__(self, saves: int) -> None:
        self.saves = saves

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        if trainer.global_step == self.saves:
            raise ranks.Killed

    def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:
        trainer.save_checkpoint(Path(trainer.default_root_dir, f"{trainer.global_step}.ckpt"))
        Path(trainer.default_root_dir, f"{trainer.global_step - 1}.ckpt").unlink(missing_ok=True)


def start_times(directory: str, rounds: int) -> Pairs:
    """A start that finds its own checkpoint among LATE saves on record, against one that is given its path."""

    def to_first_step(path: str | None) -> float:
        torch.manual_seed(0)
        begun = time.perf_counter()
        with contextlib.suppress(ranks.Killed), contextlib.redirect_stderr(io.StringIO()):
            fit(
                f"{directory}/saves",
                Model(),
                DataLoader(Samples(), 1),
                [RNGCheckpoint(), Rotating(LATE)],
                2 * LATE,
                path,
            )
        return time.perf_counter() - begun

    def start(path: str | None) -> float:
        return ranks.alone(to_first_step, path, environment={} if path else {"RNGCKPT_DIR": f"{directory}/job"})

    start(None)
    return in_turns(rounds, start, None, f"{directory}/saves/{LATE}.ckpt")


def step_times(directory: str, rounds: int, make_loader: Callable[[], DataLoader], size: int) -> Pairs:
    def mean_step(ours: bool) -> list[float]:
        model = Model(STEP_SECONDS)
        fit(directory, model, make_loader(), [RNGCheckpoint()] * ours, STEPS + 11, size=size)
        return [(starts[-1] - starts[10]) / STEPS for starts in (model.starts, model.cpu_starts)]

    return in_turns(rounds, mean_step, True, False)


def step_profile(directory: str) -> dict[str, float]:
    """Seconds of each step with an IterableDataset. The parts are timed in place, since a tight loop runs warmer."""
    spent: dict[str, float] = {}

    def time_calls(label: str, owner: Any, name: str) -> None:
        function, spent[label] = getattr(owner, name), 0.0

        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            spent[label] += (time.perf_counter() - start) / PROFILED_STEPS
            return result

        setattr(owner, name, timed)

    time_calls("reading and encoding the generators", Generators, "read")
    time_calls("the batch's fingerprint", recording, "fingerprint")
    time_calls("asking whether to stop", _stops.Stops, "_after_batch")
    time_calls("without rng-ckpt, the generators' own getters", Getters, "on_train_batch_end")
    for callback in (RNGCheckpoint(), Getters()):
        fit(directory, Model(STEP_SECONDS), DataLoader(Stream(), BATCH), [callback], PROFILED_STEPS)
    return spent


def main() -> None:
    rounds = begin(__doc__)
    loaders = {
        "map-style": (lambda: DataLoader(Samples(), BATCH, shuffle=True), 1),
        "map-style, 1 worker": (lambda: DataLoader(Samples(), BATCH, shuffle=True, num_workers=1), 1),
        "map-style, 2 ranks": (lambda: DataLoader(Samples(), BATCH, shuffle=True), 2),
        "iterable, 1 worker": (lambda: DataLoader(Stream(), BATCH, num_workers=1), 1),
        "iterable": (lambda: DataLoader(Stream(), BATCH), 1),
    }
    with tempfile.TemporaryDirectory() as directory:
        for workers in (0, 2):
            pairs = ranks.alone(resume_times, directory, rounds, workers)
            report(f"first step after a resume at batch {LATE:,} against {EARLY}, {workers} workers", pairs)
        report(
            f"a start that finds its checkpoint among {LATE:,} saves, against one given it",
            start_times(directory, rounds),
        )
        for name, (make, size) in loaders.items():
            pairs = ranks.run(size, lambda _rank, *args: step_times(*args), directory, rounds, make, size)[0]
            for index, clock in enumerate(("wall", "CPU")):
                times = [(first[index], second[index]) for first, second in pairs]
                report(f"a step with the callback against without, {name}: {clock} time", times)
        print("\n| in a step with an IterableDataset and no worker | ms |\n|---|---|")
        for label, seconds in ranks.alone(step_profile, directory).items():
            print(f"| {label} | {1000 * seconds:.2f} |")


if __name__ == "__main__":
    main()
