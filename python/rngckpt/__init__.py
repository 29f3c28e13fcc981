"""Save every rank's random state with a checkpoint, and put it back on a restart.

Importing this package loads neither librngckpt nor any framework.
"""

import importlib
from typing import Any

from ._api import fingerprint, latest, register, restore, save, should_stop
from ._base.errors import Error, ResumeWarning

__all__ = ["Error", "ResumeWarning", "fingerprint", "latest", "register", "restore", "save", "should_stop"]

_FRAMEWORKS = ("accelerate", "fabric", "lightning", "pytorch", "transformers")


def __getattr__(name: str) -> Any:
    if name in _FRAMEWORKS:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
