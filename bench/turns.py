"""Times both sides of a ratio one after the other, in turns, so that a drifting machine affects both alike."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from typing import Any

Pairs = list[tuple[Any, Any]]


def begin(description: str) -> int:
    """Print the head of the table, and return the number of rounds that the command line asks for."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15, choices=range(2, 1000), metavar="N")
    rounds: int = parser.parse_args().rounds
    print("| A against B | A, ms | B, ms | median ratio | quartiles |\n|---|---|---|---|---|", flush=True)
    return rounds


def in_turns(rounds: int, measure: Callable[[Any], Any], first: object, second: object) -> Pairs:
    """A pair of times for each round, after one round that warms up."""
    pairs = []
    for number in range(rounds + 1):
        times = {side: measure(side) for side in ((first, second) if number % 2 else (second, first))}
        pairs.append((times[first], times[second]))
    return pairs[1:]


def report(what: str, pairs: Pairs) -> None:
    low, median, high = statistics.quantiles([first / second for first, second in pairs], n=4)
    first, second = (1000 * statistics.median(side) for side in zip(*pairs))
    print(f"| {what} | {first:.2f} | {second:.2f} | {median:.3f} | {low:.3f} to {high:.3f} |", flush=True)
