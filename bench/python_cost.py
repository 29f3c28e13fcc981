"""What rngckpt.save and rngckpt.restore cost, against the two ways that people write by hand.

    ./dev cluster exec python bench/python_cost.py [--ranks 4 8] [--rounds 50] [--directory DIR] [--profile]

All three keep the generators of random, NumPy and torch, under a new name at each save, and write through a temporary
file, fsync, a rename and fsync of the directory. A round times a block of saves and a block of restores for each way,
in rotating order, from one barrier until the slowest rank is done. A ratio is taken within each round.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

BLOCK = 20
OURS = "rng-ckpt"

Operation = Callable[[Path, int], object]
Times = dict[str, dict[str, list[float]]]  # seconds for a call, by operation, way and round


def ways(rank: int, size: int) -> dict[str, dict[str, Operation]]:
    import numpy as np
    import torch
    import torch.distributed as dist

    import rngckpt

    def read() -> tuple[Any, ...]:
        return random.getstate(), np.random.get_state(), torch.get_rng_state()

    def put_back(states: tuple[Any, ...]) -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])

    def write(value: Any, path: str) -> None:
        with open(f"{path}.tmp", "wb") as file:
            torch.save(value, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
        directory = os.open(os.path.dirname(path), os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)

    def gather(path: Path, _step: int) -> None:
        everyone = [None] * size if rank == 0 else None
        dist.gather_object(read(), everyone)
        if rank == 0:
            write(everyone, f"{path}.all")

    return {
        "save": {
            OURS: rngckpt.save,
            "a file for each rank": lambda path, _: write(read(), f"{path}.{rank}"),
            "gather_object": gather,
        },
        "restore": {
            OURS: rngckpt.restore,
            "a file for each rank": lambda path, _: put_back(torch.load(f"{path}.{rank}", weights_only=False)),
            "gather_object": lambda path, _: put_back(torch.load(f"{path}.all", weights_only=False)[rank]),
        },
    }


def split(call: Operation, directory: Path, count: int) -> str:
    """Where a call's time goes. cProfile loses the frames that lie around gloo's calls, so this takes its own times."""
    from rngckpt._native.context import Context

    collective, inside = Context._call, []

    def timed(*arguments: Any) -> None:
        start = time.perf_counter()
        collective(*arguments)
        inside.append(time.perf_counter() - start)

    Context._call = timed
    start = time.perf_counter()
    for step in range(count):
        call(directory / f"step-{step}", step)
    total = time.perf_counter() - start
    Context._call = collective
    library, python = 1000 * sum(inside) / count, 1000 * (total - sum(inside)) / count
    return f"{python:.2f} ms on the generators, {library:.2f} ms in the library, the exchange and waiting for ranks"


def measure(directory: Path, rounds: int, profile: bool) -> None:
    """One rank's part."""
    import numpy as np
    import torch
    import torch.distributed as dist

    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=size)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank)
    operations = ways(rank, size)
    names = list(operations["save"])
    times: Times = {operation: {name: [] for name in names} for operation in operations}
    for number in range(rounds):
        folder = directory / str(number)
        folder.mkdir(exist_ok=True)
        before = torch.get_rng_state()
        for operation, calls in operations.items():
            for name in names[number % 3 :] + names[: number % 3]:
                if operation == "restore":
                    torch.rand(1)
                dist.barrier()
                start = time.perf_counter()
                for step in range(BLOCK):
                    calls[name](folder / f"step-{step}", step)
                slowest = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
                dist.all_reduce(slowest, dist.ReduceOp.MAX)
                times[operation][name].append(slowest.item() / BLOCK)
                if not torch.equal(before, torch.get_rng_state()):
                    sys.exit(f"{name} did not keep torch's generator")
        torch.rand(1)
        if rank == 0:
            shutil.rmtree(folder)
    if rank == 0:
        (directory / "times.json").write_text(json.dumps(times))
    for operation, calls in operations.items() if profile else ():
        shares = split(calls[OURS], directory, rounds * BLOCK)
        if rank == 0:
            print(f"{size} ranks, {operation}, on rank 0: {shares}")
    dist.destroy_process_group()


def spread(values: list[float]) -> str:
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def rows(size: int, times: Times) -> list[list[str]]:
    saves, restores = times["save"], times["restore"]
    both = {name: [a + b for a, b in zip(saves[name], restores[name])] for name in saves}
    return [
        [
            str(size),
            operation,
            spread([1000 * each for each in by_way[OURS]]),
            *(spread([a / b for a, b in zip(by_way[OURS], by_way[name])]) for name in by_way if name != OURS),
        ]
        for operation, by_way in {**times, "one of each": both}.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8])
    parser.add_argument("--rounds", type=int, default=50, help=f"of {BLOCK} calls each")
    parser.add_argument("--directory", default=".", help="on the file system to be measured")
    parser.add_argument("--profile", action="store_true", help="then say where rank 0's time goes, on standard error")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        measure(Path(args.directory), args.rounds, args.profile)
        return
    if args.rounds < 2 or min(args.ranks) < 2 or not os.path.isdir(args.directory):
        parser.error("it takes 2 rounds or more, 2 ranks or more, and a directory that exists")
    if not shutil.which("srun"):
        parser.error("there is no srun; run this under ./dev cluster exec")
    table = [["ranks", "call", "rng-ckpt, ms", "against a file for each rank", "against gather_object"], ["---"] * 5]
    for size in args.ranks:
        with tempfile.TemporaryDirectory(dir=os.path.abspath(args.directory)) as directory:
            options = [f"--rng-ckpt={directory.replace('%', '%%')}/job", "--overcommit", f"-N1-{size}", f"-n{size}"]
            rank = [sys.executable, __file__, "--as-rank", f"--rounds={args.rounds}", f"--directory={directory}"]
            subprocess.run(["srun", *options, *rank, *["--profile"] * args.profile], check=True, stdout=sys.stderr)
            table += rows(size, json.loads(Path(directory, "times.json").read_text()))
    print("\n".join(f"| {' | '.join(row)} |" for row in table))
    print(f"\nMedian and quartiles of {args.rounds} rounds of {BLOCK} calls. A ratio below 1 means rng-ckpt is faster.")


if __name__ == "__main__":
    main()
