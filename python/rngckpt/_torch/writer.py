"""Makes the local checkpoints of Lightning and Fabric atomic and durable.

Lightning 2.2 writes in place, later releases copy from $TMPDIR, and none calls fsync.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

import torch

from .._base import files
from .._base.guard import theirs
from .._base.patches import Function, Patches

if TYPE_CHECKING:
    from lightning.fabric.plugins import CheckpointIO
    from lightning.fabric.strategies import Strategy


def _write(original: Function, checkpoint: object, path: str, storage_options: object = None) -> None:
    local = files.local_path(path)
    if local is None or storage_options is not None or not files.is_replaceable(local):
        original(checkpoint, path, storage_options=storage_options)
    else:
        theirs(files.replace, local, lambda file: torch.save(checkpoint, file))  # a full disk is the job's to hear of


def plugin_of(strategy: Strategy) -> CheckpointIO:
    plugin = strategy.checkpoint_io
    while inner := getattr(plugin, "checkpoint_io", None):  # AsyncCheckpointIO wraps the one that writes
        plugin = inner
    return plugin


def is_stock(strategy: Strategy, package: ModuleType) -> bool:
    """A plugin of the user's own is left to write as it likes."""
    stock = package.plugins.TorchCheckpointIO.save_checkpoint
    return getattr(plugin_of(strategy).save_checkpoint, "__func__", None) is stock


def install(patches: Patches, strategy: Strategy, package: ModuleType) -> None:
    if is_stock(strategy, package):
        patches.wrap(plugin_of(strategy), "save_checkpoint", _write)
