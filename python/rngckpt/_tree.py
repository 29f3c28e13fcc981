"""Nested Python values as bytes, without pickle: loading a state must never run code.

Layout: the length of a JSON text as 8 little-endian bytes, that text, then the bytes it refers to. None, booleans,
numbers, strings and lists are themselves in JSON. All else is an object with one key, which names its type.
"""

from __future__ import annotations

import ctypes
import json
import re
import struct
import sys
from collections.abc import Mapping
from typing import Any

from . import _library
from ._messages import Code, Error

KIND = "rngckpt.tree.1"
_DTYPE = re.compile(r"[<>|][biufcSU][0-9]+")
_LENGTH = struct.Struct("<Q")


def is_dense(value: Any) -> bool:
    """Whether it is a tensor whose bytes, type and shape say all about it."""
    torch = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return False
    return not (value.is_nested or value.is_quantized or value.is_meta)


def tensor_bytes(tensor: Any) -> bytes:
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return _library.contents(flat.data_ptr(), flat.numel() * flat.element_size())


def bytes_tensor(data: bytes) -> Any:
    import torch

    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


class _Encoder:
    def __init__(self) -> None:
        self.offsets: dict[bytes, int] = {}
        self.size = 0

    def span(self, data: bytes) -> list[int]:
        if data not in self.offsets:
            self.offsets[data] = self.size
            self.size += len(data)
        return [self.offsets[data], len(data)]

    def node(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, bytes):
            return {"bytes": self.span(value)}
        if isinstance(value, list):
            return [self.node(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": [self.node(item) for item in value]}
        if isinstance(value, Mapping):
            return {"dict": [[self.node(key), self.node(item)] for key, item in value.items()]}
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and _DTYPE.fullmatch(value.dtype.str):
            tag = "ndarray" if isinstance(value, numpy.ndarray) else "scalar"
            return {tag: [value.dtype.str, value.shape, self.span(value.tobytes())]}
        if torch and isinstance(value, torch.Tensor) and value.is_sparse:
            from . import _torch_private

            parts = [self.node(part) for part in _torch_private.sparse_parts(value)]
            return {"sparse": [*parts, list(value.shape)]}
        if is_dense(value):
            dtype = str(value.dtype).rpartition(".")[2]
            return {"tensor": [dtype, list(value.shape), value.device.type, self.span(tensor_bytes(value))]}
        raise Error(
            f"a {type(value).__name__} cannot be saved; use numbers, strings, bytes, arrays, tensors, and lists, "
            "tuples and dicts of those"
        )


def encode(value: Any) -> bytes:
    encoder = _Encoder()
    text = json.dumps(encoder.node(value), separators=(",", ":")).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *encoder.offsets])


class _Decoder:
    def __init__(self, payload: memoryview) -> None:
        self.payload = payload

    def span(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= offset + size <= len(self.payload):
            raise ValueError("it is cut short")
        return bytes(self.payload[offset : offset + size])

    def tagged(self, node: dict[str, Any]) -> Any:
        ((tag, body),) = node.items()
        if tag == "bytes":
            return self.span(*body)
        if tag == "tuple":
            return tuple(body)
        if tag == "dict":
            return dict(body)
        if tag in ("ndarray", "scalar"):
            import numpy

            if not _DTYPE.fullmatch(body[0]):
                raise ValueError(f"it holds the unknown array type {body[0]!r}")
            array = numpy.frombuffer(self.span(*body[2]), dtype=body[0]).reshape(body[1]).copy()
            return array if tag == "ndarray" else array[()]
        if tag == "tensor":
            return self.tensor(*body)
        if tag == "sparse":
            import torch

            return torch.sparse_coo_tensor(*body, check_invariants=True)
        raise ValueError(f"it holds the unknown type {tag!r}")

    def tensor(self, name: str, shape: list[int], device: str, span: list[int]) -> Any:
        import torch

        dtype = getattr(torch, name, None)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"it holds the unknown tensor type {name!r}")
        data = self.span(*span)
        tensor = (bytes_tensor(data).view(dtype) if data else torch.empty(0, dtype=dtype, device="cpu")).reshape(shape)
        return tensor.cuda() if device == "cuda" and torch.cuda.is_available() else tensor


def decode(data: bytes) -> Any:
    try:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        if end > len(data):
            raise ValueError("it is cut short")
        return json.loads(data[_LENGTH.size : end], object_hook=_Decoder(memoryview(data)[end:]).tagged)
    except (ValueError, TypeError, LookupError, RuntimeError, struct.error) as error:
        raise Error(f"a saved state cannot be read: {error}", Code.DAMAGED) from None
