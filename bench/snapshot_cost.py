"""What snapshots cost a plain loop, and what the walk costs a save.

    python bench/snapshot_cost.py [--rounds N]

Each measurement is a script of its own, which prints the pairs of times that it has taken in turns.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from turns import begin, in_turns, report

HERE = Path(__file__).resolve().parent
PYTHON_PATH = os.pathsep.join(str(HERE.parent / each) for each in ("python/shim", "python"))


def run(directory: str, script: str, *arguments: object, every: str | None) -> list[float]:
    """The numbers on the script's last line. With no value for `every`, it runs without rng-ckpt."""
    flag = {"PYTHONPATH": PYTHON_PATH, "RNGCKPT_DIR": "dir", "RNGCKPT_EVERY": every} if every else {}
    command = [sys.executable, str(HERE / "loops" / script), *map(str, arguments)]
    done = subprocess.run(command, cwd=directory, env=os.environ | flag, capture_output=True, text=True, check=False)
    if not done.stdout:
        raise RuntimeError(done.stderr)
    numbers: list[float] = json.loads(done.stdout.splitlines()[-1])
    return numbers


def once(script: str, *arguments: object, every: str | None) -> list[float]:
    with tempfile.TemporaryDirectory() as directory:
        return run(directory, script, *arguments, every=every)


def resume_time(batch: int) -> float:
    with tempfile.TemporaryDirectory() as directory:
        run(directory, "far.py", batch, every=f"{batch}steps")
        return run(directory, "far.py", batch, every=f"{batch}steps")[0]


def main() -> None:
    rounds = begin(__doc__)
    steps = in_turns(rounds, lambda every: once("steps.py", every=every)[0], "3600", None)
    report("a step of 10 ms, against the same without the flag", steps)
    *large, peak = once("large.py", rounds, every="1steps")
    report("the stall for a snapshot of 400 MB, against torch.save and fsync", list(zip(large[::3], large[2::3])))
    report("the time until it is durable, against the same", list(zip(large[1::3], large[2::3])))
    growth = peak - once("large.py", 1, every=None)[-1]
    print(f"| growth of the peak memory, against what changed | {growth / 1e6:.0f} MB | 400 MB | {growth / 4e8:.2f}x |")

    def stall(size: tuple[int, int]) -> float:
        return once("wide.py", *size, every="1steps")[0]

    report("a snapshot with 1,000 submodules, against 10", in_turns(rounds, stall, (1000, 0), (10, 0)))
    report(
        "a snapshot beside 5 million paths, against 500,000", in_turns(rounds, stall, (10, 5 * 10**6), (10, 500_000))
    )
    report("a resume at batch 10,000, against one at batch 10", in_turns(rounds, resume_time, 10_000, 10))


if __name__ == "__main__":
    main()
