"""How the package tells the user that something went wrong."""

from __future__ import annotations

import contextlib
import enum
import io
import sys
import warnings
from collections.abc import Iterator


class Code(enum.IntEnum):
    """The members of `enum rngckpt_code` that Python raises or tests for."""

    NONE = 1
    USAGE = 2
    DAMAGED = 5
    VERSION = 6
    GENERATOR = 10
    EXCHANGE = 11
    TIMEOUT = 12
    INEXACT = 14


class Error(RuntimeError):
    """A call failed. `code` is an `rngckpt_code`; `rank` is where it failed, or -1."""

    step: int | None = None  # of a checkpoint that could not be restored, if it is known

    def __init__(self, text: str, code: int = Code.USAGE, rank: int = -1) -> None:
        super().__init__(text)
        self.code = int(code)
        self.rank = rank


class RestoreError(Error):
    """A checkpoint was refused on every rank. It is the only exception of ours that passes through a framework."""


class ResumeWarning(UserWarning):
    """A run goes on, but it may not end with the bits of one that never stopped."""


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def failing_to(action: str) -> Iterator[None]:
    """For a block that handles the user's data, where any exception means that the data does not fit."""
    try:
        yield
    except Exception as error:
        raise Error(f"cannot {action}: {describe(error)}", Code.GENERATOR) from error


def _line(text: str) -> str:
    return "rng-ckpt: " + "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(text: str, lead: str = "") -> None:
    print(lead + _line(text) + "\n", end="", file=sys.stderr, flush=True)


def say_verdict(text: str, fine: bool) -> None:
    """The line is the same either way. A bad one also goes to whatever records warnings."""
    say(text, "\n")  # it comes during training, when a progress bar may have left its line open
    if not fine:
        warnings.showwarning(ResumeWarning(_line(text)), ResumeWarning, "rngckpt", 0, io.StringIO(), line="")


def warn(text: str) -> None:
    """Show a warning, whatever the filters say.

    Training scripts often ignore all warnings, which would let a run diverge in silence, or make them errors, which
    would cost a checkpoint on one rank and hang the others.
    """
    warnings.showwarning(ResumeWarning(_line(text)), ResumeWarning, "rngckpt", 0, line="")
