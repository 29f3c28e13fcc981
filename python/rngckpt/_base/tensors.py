"""Tensors and memory as bytes. torch is imported only to rebuild a tensor that was saved."""

from __future__ import annotations

import ctypes
import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def memory(address: int | None, size: int) -> bytes:
    """A copy of memory. Unlike ctypes.string_at, it is right past 2 GiB."""
    return bytes((ctypes.c_char * size).from_address(address)) if address and size else b""


def is_dense(value: Any) -> bool:
    """Whether it is a tensor whose bytes, type, shape and strides say all about it."""
    torch = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return False
    return not (value.is_nested or value.is_quantized or value.is_meta or is_overwritten(value))


def is_overwritten(tensor: Tensor) -> bool:
    """Whether its memory is no longer its own, as for an output of mode="reduce-overhead" after the next run."""
    try:
        if has_address(tensor):
            tensor.data_ptr()
    except RuntimeError:
        return True
    return False


def has_address(tensor: Tensor) -> bool:
    """On other devices a tensor may be only a node of a graph."""
    return bool(tensor.is_cpu or tensor.is_cuda)


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor."""
    return hasattr(type(tensor), "to_local")


def own_part(tensor: Tensor) -> Any:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def to_bytes(tensor: Tensor) -> bytes:
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return memory(flat.data_ptr(), flat.numel() * flat.element_size())


def from_bytes(data: bytes) -> Any:
    torch = importlib.import_module("torch")
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def strides(tensor: Tensor) -> list[int]:
    """The strides of a copy in the same memory format, which decides the kernels that run on it."""
    return list(sys.modules["torch"].empty_like(tensor, device="meta").stride())


def rebuild(name: str, shape: list[int], device: str, data: bytes, layout: list[int] | None = None) -> Any:
    torch = importlib.import_module("torch")
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"it holds the unknown tensor type {name!r}")
    tensor = (from_bytes(data).view(dtype) if data else torch.empty(0, dtype=dtype, device="cpu")).reshape(shape)
    if data and layout and layout != list(tensor.stride()):
        if 1 + sum((size - 1) * step for size, step in zip(shape, layout)) != tensor.numel():
            raise ValueError("a tensor's strides do not fit its shape")
        tensor = torch.empty_strided(shape, layout, dtype=dtype, device="cpu").copy_(tensor)
    return tensor if device == "cpu" else tensor.to(device_here(device))


def device_name(tensor: Tensor) -> str:
    """Without the index of the current GPU, so that the ranks' equal tensors are stored as equal bytes."""
    is_current = tensor.is_cuda and tensor.device.index == sys.modules["torch"].cuda.current_device()
    return "cuda" if is_current else str(tensor.device)


def device_here(saved: str) -> object:
    """The device itself if this process uses it, or else the current one of its type, or else the CPU."""
    torch = sys.modules["torch"]
    device = torch.device(saved)
    device = device if device.type == "cuda" and device.index in cuda_devices() else torch.device(device.type)
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError):  # each backend has its own way to say that it is absent
        return torch.device("cpu")


def cuda_devices() -> list[int]:
    """Those on which this process may have had a tensor. Asking starts nothing on the others."""
    cuda = sys.modules["torch"].cuda
    every = range(cuda.device_count() if cuda.is_initialized() else 0)
    try:
        return [index for index in every if cuda.max_memory_reserved(index)]
    except (RuntimeError, KeyError):  # an allocator without statistics
        return list(every)


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Reading a tensor or a generator would then end the job."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def wait_for_gpu() -> None:
    """Waits for what this thread has queued. Until then, an NCCL call that has returned may not even have begun."""
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized() and not is_capturing():
        for index in cuda_devices():
            cuda.current_stream(index).synchronize()
