"""What the flag costs a script that never names rng-ckpt: the start of Python, and a step of 10 ms.

    ./dev cluster exec python bench/unedited_cost.py [--rounds N]

The scripts are those of tests/unedited. Two processes import the frameworks, one with the shim and one without, and
fork the ranks of each run. The steps that are timed follow a save and the steps that are checked after it.
"""

from __future__ import annotations

import compileall
import concurrent.futures
import functools
import importlib
import itertools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import Any

from turns import begin, in_turns, report

ROOT = Path(__file__).resolve().parents[1]
SHIM = ROOT / "python" / "shim"
STEP_SECONDS = 0.010
CHECKED_STEPS, STEPS = 14, 60
STARTS = 20  # of Python, in each round
KINDS = ("plain", "accelerate", "fabric", "trainer")


def start_time(shim: str) -> float:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"PYTHONPATH": shim, "RNGCKPT_DIR": "/nowhere", "PYTHONDONTWRITEBYTECODE": "1"} if shim else {}
    begun = time.perf_counter()
    for _ in range(STARTS):
        subprocess.run([sys.executable, "-c", ""], env=environment, check=True)
    return (time.perf_counter() - begun) / STARTS


def report_starts(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as shim:
        shutil.copytree(SHIM, shim, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        report("the start of a Python that imports nothing", in_turns(rounds, start_time, shim, ""))
        compileall.compile_dir(shim, quiet=1)
        report("the same, with the shim byte-compiled", in_turns(rounds, start_time, shim, ""))


def prepare(flag: bool) -> None:
    sys.path += [str(SHIM), str(ROOT / "tests" / "python"), str(ROOT / "tests" / "unedited")]
    if flag:
        os.environ["RNGCKPT_DIR"] = "/nowhere"  # each run has its own
        importlib.import_module("rngckpt_start").watch()
    for module in ("torch._dynamo", "transformers.trainer", "lightning.fabric", "starts"):
        importlib.import_module(module)


def timed_steps(kind: str, draws: bool, options: Any) -> list[float]:
    """Seconds of a step in wall time, and in this thread's CPU time. Unless it `draws`, only dropout is random."""
    scripts, clocks = sys.modules["scripts"], []
    forward = scripts.Net.forward

    def slow(net: Any, x: Any, return_loss: bool = True) -> Any:
        clocks.append((time.perf_counter(), time.thread_time()))
        while time.thread_time() < clocks[-1][1] + STEP_SECONDS:
            pass
        return forward(net, x)

    scripts.Net.forward = slow
    if not draws:
        scripts.random = types.SimpleNamespace(random=float, seed=id)
        scripts.Points.__getitem__ = lambda data, index: {"x": data.points[index]}
    getattr(scripts, kind)(options)
    return [(last - first) / STEPS for first, last in zip(clocks[-1 - STEPS], clocks[-1])]


def step_time(kind: str, size: int, draws: bool, flag: bool) -> Any:
    options = sys.modules["scripts"].Options(epochs=2, batches=CHECKED_STEPS + STEPS + 1)
    with tempfile.TemporaryDirectory() as directory:
        start = sys.modules["starts"].start
        run = start(
            functools.partial(timed_steps, kind, draws), options, size, flag, directory, RNGCKPT_STOP_INTERVAL="0.5"
        )
        if run.said or Path(directory, "job").exists() != flag:
            raise RuntimeError(f"{kind} did not run as it should: {run.said}")
    return run.endings[0]


def main() -> None:
    rounds = begin(__doc__)
    report_starts(rounds)
    spawn = multiprocessing.get_context("spawn")
    sides = {flag: concurrent.futures.ProcessPoolExecutor(1, spawn, prepare, (flag,)) for flag in (True, False)}
    for kind, (size, draws) in itertools.product(KINDS, ((1, False), (2, False), (2, True))):

        def measure(flag: bool, case: tuple[str, int, bool] = (kind, size, draws)) -> Any:
            return sides[flag].submit(step_time, *case, flag).result()

        pairs = in_turns(rounds, measure, True, False)
        what = f"a step, {kind}, {size} rank{'s' * (size > 1)}{', every generator drawn from' * draws}"
        for index, clock in enumerate(("wall", "CPU")):
            report(f"{what}: {clock} time", [(first[index], second[index]) for first, second in pairs])


if __name__ == "__main__":
    main()
