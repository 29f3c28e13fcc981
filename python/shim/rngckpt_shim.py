"""The entry point through which a Lightning Trainer gets rng-ckpt's callback, with no edit to the script.

The plugin puts this directory at the end of PYTHONPATH, for whatever Python the job runs. Lightning calls entry
points unguarded, so this file must load on any Python 3 that runs Lightning, and must never raise.
"""

import importlib
import importlib.util
import os
import sys
from typing import Any, List  # noqa: UP035

_OLDEST_PYTHON = (3, 9)
_OLDEST_LIGHTNING = (2, 2)

_warned = False


def _check_versions() -> None:
    if sys.version_info < _OLDEST_PYTHON:
        raise RuntimeError("it needs Python 3.9 or later")
    loaded = [sys.modules[name] for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    versions = [tuple(int(part) for part in each.__version__.split(".")[:2]) for each in loaded]
    if versions and max(versions) < _OLDEST_LIGHTNING:
        raise RuntimeError("it needs Lightning 2.2 or later")


def _import_package() -> None:
    """The user's own rngckpt comes first. The site's goes on sys.path, where spawned workers will find it too."""
    site = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "python")
    if "rngckpt" not in sys.modules:
        spec = importlib.util.find_spec("rngckpt")
        if spec is None or spec.origin is None:  # a directory that merely has the name has no origin
            sys.path.append(site)
    importlib.import_module("rngckpt")


def callbacks() -> List[Any]:  # noqa: UP006
    global _warned
    if not os.environ.get("RNGCKPT_DIR") or os.environ.get("RNGCKPT_DISABLE", "0") not in ("", "0"):
        return []
    try:
        _check_versions()
        _import_package()
        return [importlib.import_module("rngckpt.lightning").RNGCheckpoint()]
    except Exception as error:
        if not _warned:
            _warned = True
            print(f"rng-ckpt: a resume is not exact: random states will be neither saved nor restored: {error}", file=sys.stderr)
        return []
