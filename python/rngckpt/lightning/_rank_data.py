"""Carries each rank's own tensors into the checkpoint, which only rank 0 writes.

They can be as large as the model, so they bypass the manifest, which gets their SHA-256. The checkpoint holds each
distinct value once, under its digest.
"""

from __future__ import annotations

import hashlib
from typing import Any

from .. import _tree
from .._exchange import Group
from .._messages import Code, Error

MAX_BYTES = 16 << 30  # from all ranks together; rank 0 holds it in memory


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def collect(
    group: Group | None, data: dict[str, bytes], buffers: dict[str, bytes]
) -> tuple[dict[str, str] | None, dict[str, Any]]:
    """Return this rank's digests by name, or None if there is too much, and on rank 0 every rank's values by digest.

    Buffers are left out where they equal rank 0's, which are in the checkpoint already. Collective.
    """
    everything = {**data, **buffers}
    digests = {name: _digest(value) for name, value in everything.items()}
    rank, size = (group.rank, group.world_size) if group else (0, 1)
    first = _tree.decode(group.scatter([_tree.encode(digests)] * size)) if group else digests
    digests = {name: digest for name, digest in digests.items() if name in data or first.get(name) != digest}
    mine = {digest: everything[name] for name, digest in digests.items() if rank == 0 or first.get(name) != digest}
    fits = rank == 0 or sum(map(len, mine.values())) <= MAX_BYTES // size
    if group:
        for part in group.gather(_tree.encode(mine if rank and fits else {})):
            mine.update(_tree.decode(part))
    values = {digest: _tree.bytes_tensor(value) for digest, value in mine.items()} if rank == 0 else {}
    return digests if fits else None, values


def pick(digests: dict[str, str], values: Any) -> dict[str, bytes]:
    data = {}
    for name, digest in digests.items():
        value = values.get(digest) if isinstance(values, dict) else None
        data[name] = _tree.tensor_bytes(value) if hasattr(value, "data_ptr") else b""
        if _digest(data[name]) != digest:
            raise Error(f'"{name}" is missing or damaged; resume from an earlier checkpoint', Code.DAMAGED)
    return data
