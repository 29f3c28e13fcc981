"""How the package tells the user that something went wrong."""

from __future__ import annotations

import enum
import warnings


class Code(enum.IntEnum):
    """The members of `enum rngckpt_code` that Python raises or tests for."""

    NONE = 1
    USAGE = 2
    DAMAGED = 5
    VERSION = 6
    GENERATOR = 10
    EXCHANGE = 11
    TIMEOUT = 12


class Error(RuntimeError):
    """A call failed. `code` is an `rngckpt_code`; `rank` is where it failed, or -1."""

    def __init__(self, text: str, code: int = Code.USAGE, rank: int = -1) -> None:
        super().__init__(text)
        self.code = int(code)
        self.rank = rank


class ResumeWarning(UserWarning):
    """A run goes on, but it may not end with the bits of one that never stopped."""


def warn(text: str) -> None:
    """Show a warning, whatever the filters say.

    Training scripts often ignore all warnings, which would let a run diverge in silence, or make them errors, which
    would cost a checkpoint on one rank and hang the others.
    """
    warnings.showwarning(ResumeWarning(f"rng-ckpt: {text}"), ResumeWarning, "rngckpt", 0, line="")


class WarnOnce:
    """`warn`, for texts that this object has not shown yet."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            warn(text)


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
