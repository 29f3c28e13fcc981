"""Checksums. `digest` is the one for bytes. That of tensors serves the fingerprints: it covers all elements, is reduced
on the tensor's own device, and is read later.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from .tensors import has_address, is_overwritten

if TYPE_CHECKING:
    from torch import Tensor

Pieces = list[Any]  # bytes, and words that are still on their devices

_WIDTH = 1021  # a prime, so that rows which have changed places fall into other columns
_JOINED_BYTES = 4 << 20
_SMALL_BYTES = 256 << 10


def digest(data: bytes | bytearray | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of_pieces(pieces: Iterable[bytes | bytearray | memoryview]) -> str:
    """The `digest` of them all, joined."""
    state = hashlib.sha256()
    for piece in pieces:
        state.update(piece)
    return state.hexdigest()


def _local(tensor: Tensor) -> Iterator[Any]:
    """The plain tensors that hold this rank's part of it."""
    torch = sys.modules["torch"]
    if hasattr(type(tensor), "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if torch.is_tensor(inner := getattr(tensor, name)):
                yield from _local(inner)
    elif torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    elif tensor.is_nested:
        yield from tensor.detach().unbind()
    elif tensor.is_quantized:
        yield tensor.int_repr()
    elif tensor.is_sparse:
        yield from (tensor._indices(), tensor._values())
    elif not has_address(tensor):
        yield tensor.detach().cpu()
    elif tensor.layout == torch.strided and not is_overwritten(tensor) and tensor.data_ptr():
        yield tensor if type(tensor) in (torch.Tensor, torch.nn.Parameter) else tensor.as_subclass(torch.Tensor)


@functools.cache
def _factors(device: object) -> Any:
    torch = sys.modules["torch"]
    return torch.arange(1, 3 * _WIDTH + 9, dtype=torch.int64, device=device) * 0x5851F42D4C957F2D | 1


def _word(data: Any) -> Any:
    """One pass over the bytes. The rows are odd in number, so that equal changes in all of them cannot cancel."""
    torch = sys.modules["torch"]
    data = data.clone() if data.storage_offset() % 8 else data
    whole = len(data) // 8 * 8
    words = data[:whole].view(torch.int64) if whole else data[:0].long()
    summed = max((len(words) // _WIDTH - 1) | 1, 0) * _WIDTH
    mixed = torch.cat([words[:summed].view(-1, _WIDTH).sum(0), words[summed:], data[whole:].long()])
    factors = _factors(data.device)[: len(mixed)]
    mixed = (mixed ^ (mixed >> 32)) * factors
    return ((mixed ^ (mixed >> 29)) * factors).sum()


def of_tensors(tensors: Iterable[Tensor]) -> Pieces:
    """Small ones are joined first, since each reduction costs several calls."""
    torch, words, joined, size = sys.modules["torch"], [], list[Any](), 0
    for tensor in (part for each in tensors for part in _local(each) if part.numel()):
        flat = tensor.detach()
        flat = (flat.resolve_conj().resolve_neg() if flat.is_conj() or flat.is_neg() else flat).contiguous()
        data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
        if data.numel() > _SMALL_BYTES:
            words.append(_word(data))
            continue
        if joined and (size > _JOINED_BYTES or data.device != joined[0].device):
            words.append(_word(torch.cat(joined)))
            joined, size = [], 0
        joined.append(data)
        size += data.numel()
    return [*words, _word(torch.cat(joined))] if joined else words


def read(checksums: Sequence[Pieces]) -> list[bytes]:
    """Eight bytes for each. It waits once for each device."""
    words = collections.defaultdict(list)
    for piece in (piece for pieces in checksums for piece in pieces if type(piece) is not bytes):
        words[piece.device].append(piece)
    numbers = {device: iter(sys.modules["torch"].stack(each).tolist()) for device, each in words.items()}
    texts = (
        b"\0".join(piece if type(piece) is bytes else b"%d" % next(numbers[piece.device]) for piece in pieces)
        for pieces in checksums
    )
    return [hashlib.blake2b(text, digest_size=8).digest() for text in texts]
