"""The entry point through which a Lightning Trainer gets rng-ckpt's callback, with no edit to the script.

The plugin puts this directory at the end of PYTHONPATH, for whatever Python the job runs. Lightning calls entry
points unguarded, so this file must load on any Python 3 that runs Lightning, and must never raise.
"""

import sys
from typing import Any, List  # noqa: UP035

import rngckpt_start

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


def callbacks() -> List[Any]:  # noqa: UP006
    global _warned
    if not rngckpt_start.is_wanted():
        return []
    try:
        _check_versions()
        return [rngckpt_start.load("rngckpt.lightning").RNGCheckpoint()]
    except Exception as error:
        if not _warned:
            _warned = True
            print(
                f"rng-ckpt: a resume is not exact: random states will be neither saved nor restored: {error}",
                file=sys.stderr,
            )
        return []
