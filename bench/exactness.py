"""Which ways of resuming are exact: stop each job at each of its checkpoints, and compare bits with an unbroken run.

    ./dev cluster exec python bench/exactness.py [--only TEXT] [--jobs N]

It prints Markdown tables, and exits with 1 unless rng-ckpt is exact in every row. The jobs are those of the tests.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import importlib.metadata
import multiprocessing
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning
import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "python"))

import cases
import loops
import ranks
from rngckpt.lightning import RNGCheckpoint

OURS = "rng-ckpt"
PACKAGES = ("torch", "pytorch_lightning", "torchdata", "accelerate", "transformers")


class GatherAndRestore(pytorch_lightning.Callback):  # type: ignore[misc]
    """The callback that people write: gather the global generators and the module's, and set them at the load.

    Setting them in on_train_start is worse: by then Lightning has made the iterator, which draws.
    """

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        name, keys, *rest = np.random.get_state()
        mine = random.getstate(), (name, keys.tolist(), *rest), torch.get_rng_state(), module.rng.bit_generator.state
        everyone = [mine] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(everyone, mine)
        checkpoint["generators"] = everyone

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint["generators"][trainer.global_rank]
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        module.rng.bit_generator.state = states[3]


CALLBACKS: dict[str, Callable[[Any], list[Any]]] = {
    OURS: lambda _: [RNGCheckpoint()],
    "plain Lightning": lambda _: [],
    "gather and restore": lambda _: [GatherAndRestore()],
}


class Cell(NamedTuple):
    text: str
    exact: bool


def summary(per_rank: list[Any]) -> Cell:
    outcomes = cases.merged([outcomes for _, outcomes in per_rank])
    exact = sum(outcome.exact for outcome in outcomes)
    if outcomes and exact == len(outcomes):
        return Cell(f"**exact** {exact}/{exact}", True)
    raised = sum(any(text.startswith("Traceback") for text in outcome.warnings) for outcome in outcomes)
    return Cell(f"no {exact}/{len(outcomes)}" + f", {raised} raised" * bool(raised), False)


def row(size: int, checks: dict[str, Callable[[Path], Any] | None], pairs: dict[str, str]) -> list[Cell]:
    """`pairs` maps each column of ours to the one whose unbroken run it must leave unchanged."""
    results: dict[str, list[Any]] = {}
    cells = {}
    for name, check in checks.items():
        if check is None:
            cells[name] = Cell("n/a", True)
            continue
        with tempfile.TemporaryDirectory() as directory:
            try:
                results[name] = ranks.run(size, lambda _, run, path: run(Path(path)), check, directory)
                cells[name] = summary(results[name])
            except AssertionError as error:
                print(error, file=sys.__stderr__)
                cells[name] = Cell("fails", False)
    for ours, without in pairs.items():
        if {ours, without} <= set(results) and [r[0] for r in results[ours]] != [r[0] for r in results[without]]:
            cells[ours] = Cell("changes the unbroken run", False)
    return [cell if name in pairs else cell._replace(exact=True) for name, cell in cells.items()]


def lightning_row(name: str) -> list[Cell]:
    case = cases.NAMED[name]
    checks: dict[str, Any] = {key: functools.partial(cases.check_here, case, make) for key, make in CALLBACKS.items()}
    return row(case.ranks, checks, {OURS: "plain Lightning"})


def loop_columns() -> dict[str, tuple[str, bool]]:
    columns = {f"{framework} + {OURS}": (framework, True) for framework in loops.FRAMEWORKS}
    return columns | {framework: (framework, False) for framework in loops.FRAMEWORKS}


def loop_row(name: str) -> list[Cell]:
    job = loops.NAMED[name]
    checks: dict[str, Any] = {
        column: functools.partial(loops.check_here, framework, job, ours) if loops.can_run(framework, job) else None
        for column, (framework, ours) in loop_columns().items()
    }
    return row(job.ranks, checks, {f"{framework} + {OURS}": framework for framework in loops.FRAMEWORKS})


def hush() -> None:
    """The frameworks print as they like; the tables go to the parent's standard output."""
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names contain this")
    parser.add_argument("--jobs", type=int, default=2, help="cases to run at once")
    args = parser.parse_args()
    tables = [
        (lightning_row, list(CALLBACKS), [name for name in cases.NAMED if args.only in name]),
        (loop_row, list(loop_columns()), [name for name in loops.NAMED if args.only in name]),
    ]
    if args.jobs < 1 or not any(names for _, _, names in tables):
        parser.error("--jobs must be 1 or more, and --only must match a case")
    loops.preload()
    for module in ("torchmetrics", "torchdata.stateful_dataloader"):
        importlib.import_module(module)
    # Without this, Trainer raises on every resume on several CPU ranks, and the table would show only that.
    torch.serialization.register_package(12, lambda _: None, lambda data, at: data if at == "cpu:0" else None)

    all_exact = True
    with concurrent.futures.ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork"), hush) as pool:
        for make_row, columns, names in (table for table in tables if table[2]):
            print(f"| case | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
            for name, cells in zip(names, pool.map(make_row, names)):
                print(f"| {name} | {' | '.join(cell.text for cell in cells)} |", flush=True)
                all_exact &= all(cell.exact for cell in cells)
            print()
    print(", ".join(f"{package} {importlib.metadata.version(package)}" for package in PACKAGES))
    return 0 if all_exact else 1


if __name__ == "__main__":
    sys.exit(main())
