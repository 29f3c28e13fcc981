"""Saving and fetching on one rank, without the others. rngckpt.h explains shares and references."""

from __future__ import annotations

from collections.abc import Sequence

from .._base.risks import Risk
from .._native.context import Context, Digest
from .snapshot import Saved, Snapshot, unpack
from .stores import Store


def write(
    context: Context, name: str, step: int, steps_since: int, snapshot: Snapshot, digests: Sequence[Digest]
) -> list[Risk]:
    """Store this rank's share of the save `name`."""
    states, _, risks = snapshot.pack(snapshot.digests(), {}, Store(), context.rank, context.world_size)
    context.put(states)
    context.put_digests(digests)
    context.save_apart(name, step, steps_since)
    return risks


def read(context: Context, manifest: bytes, directory: str | None) -> Saved:
    """`manifest` may be a reference. `directory` is the checkpoint, if it is one."""
    store = Store()
    store.directory = directory
    return unpack(context.fetch_apart(manifest), store, context.rank)
