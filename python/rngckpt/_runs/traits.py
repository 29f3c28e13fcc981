"""Describes a program's settings, model and data as traits. It reads attributes, and calls nothing of the user's."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import datetime
import functools
import itertools
import os
import re
import sys
import time
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._base import plain, tensors
from .._native.run import Trait, Weight

_RECENT = datetime.timedelta(days=31)
_DATE = re.compile(r"(?<!\d)(20\d\d)[-_./]?(\d\d)[-_./]?(\d\d)(?:[-_./T ]?\d\d(?:[-_.:hm]?\d\d){1,2}(?:[-_.,]?\d+)?)?")
_EPOCH = re.compile(r"(?<![\d.])(\d{10})(?:\.?\d+)?")
_BY_CHANCE = re.compile(
    r"(?<!\d)[0-2]\d([-_:])[0-5]\d\1[0-5]\d(?!\d)|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}|\btmp\.?\w{6,10}\b| at 0x\w+"
)
_SAMPLES = 256
_WIDTH, _DEPTH, _MOST = 100, 7, 500
_SCALARS = (bool, int, float, str, type(None))


def mask(text: str) -> str:
    """Without what looks like a recent reading of the clock, a random name, or the job's id."""

    def date(match: re.Match[str]) -> str:
        with contextlib.suppress(ValueError):
            if abs(datetime.date.today() - datetime.date(*map(int, match.groups()))) < _RECENT:
                return "*"
        return match[0]

    text = _EPOCH.sub(
        lambda match: "*" if abs(time.time() - int(match[1])) < _RECENT.total_seconds() else match[0], text
    )
    text = _BY_CHANCE.sub("*", _DATE.sub(date, text))
    job = os.environ.get("SLURM_JOB_ID", "")
    return re.sub(rf"(?<!\d){job}(?!\d)", "*", text) if job.isdecimal() and len(job) > 3 else text


def trait(name: str, value: Any, weight: Weight) -> Trait:
    return Trait(name, str(value), mask(str(value)), weight)


def literal(name: str, value: Any, weight: Weight) -> Trait:
    return Trait(name, str(value), str(value), weight)


def sample(array: Any) -> str:
    """The shape and some elements of a tensor or a NumPy array, from at most a few places in memory."""
    if sys.modules["torch"].is_tensor(array) and not tensors.is_dense(array := tensors.own_part(array)):
        return type(array).__name__
    shape = array.shape
    part = array[tuple(slice(None, None, max(1, size // round(_SAMPLES ** (1 / len(shape))))) for size in shape)]
    if tensors.is_dense(array):
        return f"{shape} {tensors.to_bytes(part).hex()}"
    return f"{shape} {part.tolist() if array.dtype.kind in 'biufcSU' else ''}"


def _is_transform(value: Any) -> bool:
    """Or any other small object of the user's."""
    return plain.is_record_class(type(value)) or (callable(value) and "transform" in type(value).__module__)


def _walk(name: str, value: Any, numbers: Weight, drawn: Weight, depth: int) -> Iterator[Trait]:
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    data = torch.utils.data
    holders = (dict, data.Dataset, data.DataLoader, data.Sampler, argparse.Namespace, types.SimpleNamespace)
    configuration = type(value).__module__.startswith("omegaconf.")
    contents = drawn if name.endswith(".indices") else Weight.DETAIL
    if isinstance(value, (str, os.PathLike)):
        yield trait(name, value, Weight.HINT if os.sep in str(value) else Weight.DETAIL)
    elif isinstance(value, _SCALARS) or (numpy and isinstance(value, numpy.number)):
        yield trait(name, value, Weight.DETAIL if value is None or "workers" in name else numbers)
    elif torch.is_tensor(value) or (numpy and isinstance(value, numpy.ndarray)):
        yield literal(name, sample(value), contents)
    elif type(value) in (list, tuple, range) or (configuration and isinstance(value, Sequence)):
        some = value[:: max(1, len(value) // _SAMPLES)]
        if all(isinstance(each, _SCALARS) for each in some):
            yield trait(name, (len(value), some), contents)
        else:
            yield literal(name, len(value), Weight.DETAIL)
            yield from _within(name, value, numbers, drawn, depth)
    elif isinstance(value, functools.partial):
        yield from _within(name, {"func": value.func, "args": value.args, **value.keywords}, numbers, drawn, depth)
    elif isinstance(value, (type, types.FunctionType)):
        yield literal(name, value.__qualname__, numbers)
    elif depth and _is_transform(value):
        yield literal(name, type(value).__qualname__, Weight.DETAIL)
        yield from _within(name, value, Weight.DETAIL, drawn, depth)
    elif depth == 0 or configuration or isinstance(value, holders) or dataclasses.is_dataclass(value):
        yield from _within(name, value, numbers, drawn, depth)


def _within(name: str, value: Any, numbers: Weight, drawn: Weight, depth: int) -> Iterator[Trait]:
    if not isinstance(value, (Mapping, Sequence)) or isinstance(value, sys.modules["torch"].utils.data.Dataset):
        value = {key: item for key, item in getattr(value, "__dict__", {}).items() if not key.startswith("_")}
    keys = itertools.islice(value, _WIDTH) if isinstance(value, Mapping) else range(min(len(value), 16))
    for key in list(keys) if depth < _DEPTH else ():
        with contextlib.suppress(Exception):  # as from a configuration's value that is missing
            if isinstance(key, (str, int)):
                yield from _walk(f"{name}.{key}", value[key], numbers, drawn, depth + 1)


def describe(name: str, value: Any, numbers: Weight, drawn: Weight) -> list[Trait]:
    """`numbers` is the weight of a number, and `drawn` that of a split's indices."""
    return list(itertools.islice(_walk(name, value, numbers, drawn, 0), _MOST))
