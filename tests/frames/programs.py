"""Loops of many shapes. Each calls `tick` where a script would make a step, and returns all that it has seen."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator

Log = list[object]
PROGRAMS: list[Callable[[], object]] = []
on_tick: list[Callable[[], None]] = []


def tick(value: object = None) -> object:
    if on_tick:
        on_tick[0]()
    return value


def program(function: Callable[[], object]) -> Callable[[], object]:
    PROGRAMS.append(function)
    return function


def train(log: Log, steps: int = 3, *, scale: int = 1) -> int:
    total = 0
    for step in range(steps):
        total += scale * step + len(log)
        log.append(tick(total))
    return total


@program
def nested_for() -> object:
    rng, log, last = random.Random(1), [], None
    for epoch in range(3):
        for index, item in enumerate(rng.sample(range(9), 3)):
            log.append((epoch, index, item, last is None, tick(rng.random())))
            last = None if last else item
    return log


@program
def while_loops() -> object:
    log, count = [], 0
    while count < 6:
        count += 1
        log.append(tick(count))
        if count % 2:
            continue
        log.append("even")
    while True:
        count -= 2
        if count < 0:
            break
        log.append(tick(count))
    return log


@program
def step_in_the_condition() -> object:
    log: Log = []
    while tick(len(log)) != 4:
        log.append(len(log))
    return log


@program
def comprehensions() -> object:
    log: Log = []
    pairs = [(tick(row), column) for row in range(2) for column in range(2)]
    return pairs, {name: train(log, 2) for name in "ab"}, {tick(n) % 2 for n in range(3)}, log


@contextlib.contextmanager
def scope(log: Log) -> Iterator[int]:
    log.append("in")
    try:
        yield len(log)
    finally:
        log.append("out")


@program
def with_and_finally() -> object:
    log: Log = []
    for fold in range(2):
        with scope(log) as first, contextlib.suppress(KeyError):
            try:
                for step in range(4):
                    log.append(tick((first, step)))
                    if step == 2:
                        raise KeyError(step)
            finally:
                log.append(train(log, 2, scale=fold))
    return log


@program
def in_except_blocks() -> object:
    log: Log = []
    for attempt in range(3):
        try:
            log.append(1 // (attempt - 1))
        except ZeroDivisionError:
            log.append(tick("retried"))
        log.append(tick(attempt))
    try:
        try:
            raise KeyError("first")
        except KeyError:
            train(log)
            log.append(repr(sys.exc_info()[1]))
            raise
    except KeyError as error:
        log.append(error.args)
    return log, sys.exc_info()[1]


@program
def closures() -> object:
    def fit(total: int) -> int:
        def add(value: int) -> None:
            nonlocal total
            total = 31 * total + value + offset

        for value in range(3):
            add(value)
            tick()
        return total

    offset = 5
    first = fit(1)
    offset = first % 7
    return first, fit(2)


def passing_on(function: Callable[..., object]) -> Callable[..., object]:
    return lambda *arguments, **keywords: function(*arguments, **keywords)


class Trainer:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.score = train(log, 2)

    def __call__(self, steps: int) -> int:
        return train(self.log, steps)

    def fit(self, steps: int) -> int:
        return 1 + train(self.log, steps, scale=self.score)


class Derived(Trainer):
    @passing_on
    def __init__(self, log: Log) -> None:
        super().__init__(log)


@program
def kinds_of_call() -> object:
    log: Log = []
    trainer = Trainer(log)
    fit = trainer.fit
    return [
        Derived(log).score,
        trainer(2),
        trainer.fit(2),
        fit(2),
        fit(steps=2),
        functools.partial(train, log)(2),
        functools.partial(train, log, scale=3)(steps=2),
        train(*(log, 2)),
        train(*(log,), **{"steps": 2}),  # noqa: PIE804
        max(len(log), train(log, 2)),
        log,
    ]


def batches(rng: random.Random) -> Iterator[list[int]]:
    def indices() -> Iterator[int]:
        yield from rng.sample(range(9), 6)

    batch = []
    for index in indices():
        batch.append(index)
        if len(batch) == 2:
            yield batch
            batch = []


@program
def suspended_generators() -> object:
    rng, log = random.Random(2), []
    unstarted, finished = batches(rng), batches(rng)
    list(finished)
    for _ in range(2):
        for batch in batches(rng):
            log.append(tick(batch))
    return log, list(unstarted), list(finished)


def epochs(log: Log) -> Iterator[int]:
    for _ in range(2):
        yield train(log, 2)
        for step in range(2):
            log.append(tick(step))


def delegating(log: Log) -> Iterator[int]:
    yield from epochs(log)
    yield -1


class Epochs:
    def __init__(self, log: Log) -> None:
        self.log, self.left = log, 2

    def __iter__(self) -> Epochs:
        return self

    def __next__(self) -> int:
        if not self.left:
            raise StopIteration
        self.left -= 1
        return train(self.log, 2)


@program
def running_generators() -> object:
    log: Log = []
    for score in epochs(log):
        log.append(score)
    for pair in enumerate(delegating(log)):
        log.append(pair)
    engine = epochs(log)
    log += [next(engine), engine.send("sent"), next(engine, "no more")]  # type: ignore[attr-defined]
    for score in Epochs(log):
        log.append(score)
    return log


# The formatter would spread the first over several lines. The second needs EXTENDED_ARG for its jumps and variables.
exec(
    "@program\n"
    "def one_line_loops():\n"
    "    log = []\n"
    "    for i in range(3): log.append(tick(i))\n"
    "    while len(log) < 6: log.append(tick(len(log)))\n"
    "    return log\n"
    "@program\n"
    "def long_loop():\n"
    "    log, v0 = [], 1\n"
    "    for epoch in range(2):\n"
    "        for step in range(2):\n"
    + "".join(f"            v{n + 1} = v{n} + step\n" for n in range(300))
    + "            v0 = tick(v300) + train(log, 2)\n"
    "    return log, v0\n"
)
