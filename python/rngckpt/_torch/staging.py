"""Copies of a checkpoint's contents in the host's memory, from which it is written while training goes on."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterator
from typing import TypeVar

import torch

from .._base import memory

Value = TypeVar("Value")

_MARGIN = 3  # a copy may take a third of the free memory


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, (dict, list, tuple)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)
    elif isinstance(value, torch.Tensor):
        yield value


def _is_plain(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_meta or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not (is_special or vars(tensor))


class Stage:
    """It keeps its buffers for the next save, since filling new pages takes longer than the copy itself."""

    def __init__(self) -> None:
        self._spare: dict[int, list[torch.Tensor]] = {}  # by size
        self._used: dict[int, list[torch.Tensor]] = collections.defaultdict(list)

    def begin(self) -> None:
        """The copies so far have been written."""
        self._spare, self._used = self._used, collections.defaultdict(list)

    def clear(self) -> None:
        self.begin()
        self.begin()

    def _buffer(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        size = storage.nbytes()
        buffer = (
            self._spare[size].pop() if self._spare.get(size) else torch.empty(size, dtype=torch.uint8, device="cpu")
        )
        self._used[size].append(buffer)
        buffer.copy_(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
        return buffer.untyped_storage()

    def copied(self, value: Value) -> Value | None:
        """None if memory is short, or `value` cannot be copied. Tensors that share a storage still do."""
        found = list(_tensors(value))
        plain = [(each, (each.device, each.untyped_storage().data_ptr())) for each in found if _is_plain(each)]
        storages = {key: each.untyped_storage() for each, key in plain}
        others = [each for each in found if not _is_plain(each)]  # deepcopy leaves them on their device
        needed = sum(each.nbytes() for each in storages.values()) + sum(e.numel() * e.element_size() for e in others)
        spare = sum(size * len(buffers) for size, buffers in self._spare.items())
        if _MARGIN * needed > memory.available() + spare or not all(each.is_cpu for each in others):
            self._spare = {}
            return None
        try:
            buffers = {key: self._buffer(each) for key, each in storages.items()}
            known = {
                id(each): torch.empty(0, dtype=each.dtype, device="cpu").set_(
                    buffers[key], each.storage_offset(), each.size(), each.stride()
                )
                for each, key in plain
            }
            return copy.deepcopy(value, known)
        except Exception:
            return None
