"""Tensors as nodes, and every other use that the walk makes of a private part of torch."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Any

from .._base import plain, tensors
from .blocks import Memory
from .graph import META, Parts

if TYPE_CHECKING:
    import torch

GRADIENT, HOOKS, CONTEXT, INNER = META + "grad", META + "hooks", META + "context", META + "inner."


def _torch() -> Any:
    return sys.modules["torch"]


def plain_tensors() -> contextlib.AbstractContextManager[object]:
    """In the block, no subclass of Tensor and no mode runs code of its own."""
    return _torch()._C.DisableTorchFunction() if "torch" in sys.modules else contextlib.nullcontext()


@plain.per_class
def is_tensor_class(cls: type) -> bool:
    return "torch" in sys.modules and issubclass(cls, _torch().Tensor)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether other tensors hold its data, as in a DTensor."""
    return hasattr(type(tensor), "__tensor_flatten__")


def is_empty_shell(tensor: torch.Tensor) -> bool:
    return bool(_torch().nn.parameter.is_lazy(tensor) or tensor.is_meta)


def has_memory(tensor: torch.Tensor) -> bool:
    is_odd = tensor.is_quantized or tensor.is_nested or is_wrapper(tensor) or is_empty_shell(tensor)
    return not is_odd and tensor.layout == _torch().strided and tensors.has_address(tensor)


def place(tensor: torch.Tensor) -> tuple[str, int, tuple[int, ...], tuple[int, ...]]:
    dtype = str(tensor.dtype).rpartition(".")[2]
    return dtype, tensor.storage_offset(), tuple(tensor.shape), tuple(tensor.stride())


def flags(tensor: torch.Tensor) -> tuple[bool, bool, bool]:
    return tensor.is_leaf, tensor.requires_grad, tensor.is_conj()


def autograd_parts(tensor: torch.Tensor) -> Parts:
    return ({GRADIENT: tensor.grad} if tensor.is_leaf and tensor.grad is not None else {}) | hook_parts(tensor)


def hook_parts(tensor: torch.Tensor) -> Parts:
    return {} if tensor._backward_hooks is None else {HOOKS: tensor._backward_hooks}


def wrapped_parts(tensor: torch.Tensor) -> Parts:
    names, context = tensor.__tensor_flatten__()
    return {CONTEXT: context} | {INNER + name: getattr(tensor, name) for name in names}


def sparse_parts(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced()


def sparse(indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...], is_coalesced: bool) -> torch.Tensor:
    return _torch().sparse_coo_tensor(indices, values, shape, check_invariants=True)._coalesced_(is_coalesced)


def view(memory: Memory, where: tuple[str, int, tuple[int, ...], tuple[int, ...]], conj: bool) -> torch.Tensor:
    whole, dtype = memory.tensor(), getattr(_torch(), where[0])
    last = where[1] + sum((size - 1) * step for size, step in zip(where[2], where[3]))
    if 0 not in where[2] and (last + 1) * dtype.itemsize > memory.size > 0:  # FSDP leaves tensors with no memory
        raise ValueError("a tensor does not fit its memory")
    tensor = _torch().empty(0, dtype=dtype, device=whole.device).set_(whole.untyped_storage(), *where[1:])
    return tensor.conj() if conj else tensor


def as_class(cls: type, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if cls is _torch().Tensor else _torch().Tensor._make_subclass(cls, tensor)


def set_hooks(tensor: torch.Tensor, hooks: object) -> None:
    if hooks is not None and hooks is not tensor._backward_hooks:
        tensor._backward_hooks = hooks


def script_tensors(layer: object) -> list[object] | None:
    """Those that a layer of TorchScript keeps in C++."""
    is_script = "torch" in sys.modules and isinstance(layer, _torch().jit.ScriptModule)
    return [*layer.parameters(), *layer.buffers()] if is_script else None  # type: ignore[attr-defined]


def hooks_made() -> int:
    return int(_torch().utils.hooks.RemovableHandle.next_id) if "torch" in sys.modules else 0


def skip_hook_ids(count: int) -> None:
    """A new hook must not get the id of one that was restored."""
    if count > hooks_made():
        _torch().utils.hooks.RemovableHandle.next_id = count
