"""What besides the generators decides a run's bits: versions, the device and the determinism settings."""

from __future__ import annotations

import json
import os
import platform
import sys
from typing import Any

from .._base.risks import Reason, Risk
from .._native.context import State

NAME = "rngckpt.environment"
KIND = "json"

_PACKAGES = ("numpy", "torch", "lightning", "pytorch_lightning", "transformers", "accelerate", "torchdata")


def _torch_settings(torch: Any) -> dict[str, Any]:
    probes = {
        "CPU instructions": lambda: torch.backends.cpu.get_cpu_capability(),
        "CPU threads": torch.get_num_threads,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
        "float32 matmul precision": torch.get_float32_matmul_precision,
        "device": lambda: torch.cuda.get_device_name() if torch.cuda.is_initialized() else "cpu",
    }
    if torch.cuda.is_initialized():
        probes |= {
            "CUDA": lambda: torch.version.cuda,
            "cuDNN": torch.backends.cudnn.version,
            "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
            "cudnn.deterministic": lambda: torch.backends.cudnn.deterministic,
            "cudnn.allow_tf32": lambda: torch.backends.cudnn.allow_tf32,
            "CUBLAS_WORKSPACE_CONFIG": lambda: os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        }
    settings = {}
    for name, probe in probes.items():
        try:
            settings[name] = probe()
        except (AttributeError, RuntimeError):  # torch refuses the old TF32 queries once its newer settings are used
            settings[name] = "unknown"
    return settings


def _settings() -> dict[str, Any]:
    settings: dict[str, Any] = {"Python": ".".join(platform.python_version_tuple()[:2])}
    for package in _PACKAGES:
        if version := getattr(sys.modules.get(package), "__version__", None):
            settings[package] = str(version)
    if torch := sys.modules.get("torch"):
        settings |= _torch_settings(torch)
    return settings


def read() -> State:
    return KIND, json.dumps(_settings(), sort_keys=True).encode()


def risks(saved: State | None) -> list[Risk]:
    if saved is None or saved[0] != KIND:
        return []
    then, now = json.loads(saved[1]), _settings()
    changes = [
        f"{name} was {then[name]} and is {now[name]}" for name in then if now.get(name, then[name]) != then[name]
    ]
    return [Reason.SETTINGS(", ".join(changes))] if changes else []
