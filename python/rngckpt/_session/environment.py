"""What besides the generators decides a run's bits: versions, the device and the determinism settings."""

from __future__ import annotations

import functools
import json
import os
import platform
import sys
from typing import TYPE_CHECKING, Any

from .._base.risks import Reason, Risk
from .._native.context import State

if TYPE_CHECKING:
    from types import ModuleType

NAME = "rngckpt.environment"
KIND = "json"

_PACKAGES = ("numpy", "torch", "lightning", "pytorch_lightning", "transformers", "accelerate", "torchdata")
_ATTENTION = ("flash", "mem_efficient", "cudnn", "math")
# What decides the order in which NCCL adds. The last two give the ranks on a node.
_SUMMING = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE", "LOCAL_WORLD_SIZE", "SLURM_STEP_TASKS_PER_NODE")


def _torch_settings(torch: ModuleType) -> dict[str, object]:
    probes = {
        "CPU instructions": lambda: torch.backends.cpu.get_cpu_capability(),
        "CPU threads": torch.get_num_threads,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
        "float32 matmul precision": torch.get_float32_matmul_precision,
        "mkldnn.enabled": lambda: torch.backends.mkldnn.enabled,
        "attention": lambda: [each for each in _ATTENTION if getattr(torch.backends.cuda, f"{each}_sdp_enabled")()],
        "device": lambda: torch.cuda.get_device_name() if torch.cuda.is_initialized() else "cpu",
    }
    if torch.cuda.is_initialized():
        probes |= {
            "CUDA": lambda: torch.version.cuda,
            "cuDNN": torch.backends.cudnn.version,
            "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
            "cudnn.deterministic": lambda: torch.backends.cudnn.deterministic,
            "cudnn.allow_tf32": lambda: torch.backends.cudnn.allow_tf32,
            "warn_only": torch.is_deterministic_algorithms_warn_only_enabled,
            "CUBLAS_WORKSPACE_CONFIG": lambda: os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        }
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            probes["NCCL"] = lambda: str(torch.cuda.nccl.version())
            probes |= {name: functools.partial(os.environ.get, name) for name in _SUMMING}
    settings = {}
    for name, probe in probes.items():
        try:
            settings[name] = probe()
        except (AttributeError, RuntimeError):  # torch refuses the old TF32 queries once its newer settings are used
            settings[name] = "unknown"
    return settings


def _settings() -> dict[str, object]:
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
    changed = [name for name in then if now.get(name, then[name]) != then[name]]
    found = []
    if "device" in changed and "cpu" not in (then["device"], now["device"]):
        changed.remove("device")
        found.append(Reason.OTHER_GPU(f"{then['device']} to {now['device']}"))
    changes = ", ".join(f"{name} was {then[name]} and is {now[name]}" for name in changed)
    return found + [Reason.SETTINGS(changes)] * bool(changes)
