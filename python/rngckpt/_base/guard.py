"""Keeps a bug of ours from ending the user's job.

An exception is ours unless it came through `theirs`, by which we call the framework's and the user's code.
"""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable
from typing import TypeVar

from .errors import RestoreError, describe

Result = TypeVar("Result")


def theirs(function: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
    return function(*args, **kwargs)


def is_theirs(error: BaseException) -> bool:
    return any(frame.f_code is theirs.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


class Guard:
    """As a context manager it swallows an exception of ours, and keeps the first as `fault`.

    A rank with a fault carries on, so that it makes the next collective call. That call sets `off` on all ranks.
    """

    def __init__(self, on_fault: Callable[[], None] | None = None) -> None:
        """`on_fault` is a method, held weakly: a loader's workers must not keep their session alive."""
        self.fault: str | None = None
        self.off = False
        self._on_fault = on_fault and weakref.WeakMethod(on_fault)

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, RestoreError) or is_theirs(error):
            return False
        if self.fault is None:
            self.fault = describe(error)
            if on_fault := self._on_fault and self._on_fault():
                on_fault()
        return True

    def around(
        self, wrapper: Callable[..., Result], original: Callable[..., Result], /, *args: object, **kwargs: object
    ) -> Result:
        """Call `wrapper(original, ...)`, or once rng-ckpt is off only the original."""
        return theirs(original, *args, **kwargs) if self.off else self.always(wrapper, original, *args, **kwargs)

    def always(
        self, wrapper: Callable[..., Result], original: Callable[..., Result], /, *args: object, **kwargs: object
    ) -> Result:
        """If the wrapper fails, the outcome is that of the original alone, which runs once."""
        results = []

        def call(*args: object, **kwargs: object) -> Result:
            results.append(theirs(original, *args, **kwargs))
            return results[-1]

        with self:
            return wrapper(call, *args, **kwargs)
        return results[-1] if results else call(*args, **kwargs)
