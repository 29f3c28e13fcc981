"""`rng-ckpt doctor` of every release calls `rngckpt._library.load()`."""

from ._native.library import load

__all__ = ["load"]
