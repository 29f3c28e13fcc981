"""One run in the logs: at a later start, each logger goes on in the run and the folder that it had at the first."""

from __future__ import annotations

import importlib
import sys

from .._session.logs import flush

__all__ = ["flush", "imported"]

_ADAPTERS = {"torch": "tensorboard", "wandb": "wandb", "mlflow": "mlflow"}  # by package; the others are Lightning's


def imported(name: str) -> None:
    """The shim calls this as the import of a logger's module ends."""
    adapter = _ADAPTERS.get(name.partition(".")[0], "lightning_compat")
    importlib.import_module(f"{__name__}.{adapter}").install(sys.modules[name])
