"""The one thread that finishes a periodic save while training goes on. Every later save waits for it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

_running: list[threading.Thread] = []
os.register_at_fork(after_in_child=_running.clear)


def wait() -> None:
    """Do not hold the process's lock: the thread needs it to record the checkpoint."""
    for thread in list(_running):
        thread.join()
    _running[:] = [each for each in _running if each.is_alive()]


def is_busy() -> bool:
    return any(each.is_alive() for each in _running)


def start(work: Callable[[], None]) -> None:
    """`work` reports its own failure. Python waits for it as it exits."""
    wait()
    thread = threading.Thread(target=work, name="rng-ckpt")
    try:
        thread.start()
    except RuntimeError:  # no more threads are allowed
        work()
    else:
        _running.append(thread)
