"""The folder in which a resumed run's checkpoints go on, when the script names a new one at each start."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from .._session.session import Session


def _choose(first: str, now: str, own: Sequence[str]) -> str:
    is_copy = own and all(os.path.exists(os.path.join(now, name)) for name in own)
    if is_copy or os.path.realpath(first) == os.path.realpath(now) or not os.path.isdir(os.path.dirname(first)):
        return now
    with contextlib.suppress(OSError):  # the script may look for a checkpoint where it asked for it
        os.makedirs(first, exist_ok=True)
        os.makedirs(os.path.dirname(os.path.abspath(now)), exist_ok=True)
        os.symlink(first, os.path.abspath(now))
    return first if os.access(first, os.W_OK) else now


def chosen(session: Session, first: str | None, now: str, own: Sequence[str] = ()) -> str:
    """Collective. The `first` start's, unless that is gone, or the run's `own` files have been copied to `now`."""
    return str((first and session.decide(lambda _: _choose(first, now, own))) or now)
