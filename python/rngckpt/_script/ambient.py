"""The settings of the process and of torch that a script may change as it trains. No object holds them."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from .._runs import launch
from .._torch import compat

Setting = tuple[Callable[[], object], Callable[[Any], object]]


def _dtype(get: Callable[[], object], put: Callable[[torch.dtype], object]) -> Setting:
    return lambda: str(get()).rpartition(".")[2], lambda name: put(getattr(torch, name))


def _attribute(owner: object, name: str) -> Setting:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _choices() -> dict[str, Setting]:
    """The node and the environment have a say in these, so only what training has changed is saved."""
    cuda = torch.backends.cuda
    return {
        "determinism": (
            lambda: [
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ],
            lambda mode: torch.use_deterministic_algorithms(mode[0], warn_only=mode[1]),
        ),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "mkldnn": _attribute(torch.backends.mkldnn, "enabled"),
        **{name: _attribute(torch.backends.cudnn, name) for name in ("benchmark", "deterministic")},
        **{
            f"{name} attention": (getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"))
            for name in ("flash", "mem_efficient", "math")
        },
    }


def _settings() -> dict[str, Setting]:
    found: dict[str, Setting] = {
        "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
        "default dtype": _dtype(torch.get_default_dtype, torch.set_default_dtype),
        "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "autocast cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        "autocast depth": (compat.autocast_depth, compat.set_autocast_depth),
        "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "directory": (os.getcwd, os.chdir),
    }
    found |= {name: _attribute(torch.backends.cudnn, name) for name in ("enabled", "allow_tf32")}
    for device in ("cpu", "cuda"):
        is_on, turn, dtype, set_dtype = compat.autocast_accessors(device)
        found |= {f"autocast on {device}": (is_on, turn), f"autocast dtype on {device}": _dtype(dtype, set_dtype)}
    return found | _choices()


def read() -> dict[str, object]:
    found = {}
    for name, (get, _) in _settings().items():
        with contextlib.suppress(RuntimeError, OSError):  # torch refuses the old TF32 queries once its newer are used
            found[name] = get()
    return found


def to_save(first: dict[str, object]) -> dict[str, object]:
    """`first` is what `read` gave as training began.

    Where the script has stayed in the directory that it was started in, a copy of that directory is as good.
    """
    given = {name: first.get(name) for name in _choices()} | {"directory": launch.current().top}
    return {name: each for name, each in read().items() if (name, each) not in given.items()}


def write(saved: dict[str, object]) -> None:
    """A directory that is gone was in a node's scratch."""
    settings, now = _settings(), read()
    for name in (each for each in saved.keys() & now.keys() if saved[each] != now[each]):
        with contextlib.suppress(FileNotFoundError):
            settings[name][1](saved[name])
    torch.clear_autocast_cache()
