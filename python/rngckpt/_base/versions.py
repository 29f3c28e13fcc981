"""The releases of a framework that an integration is tested with, and the private names that it relies on."""

from __future__ import annotations

import functools
import operator
import re
import sys
from typing import Any, NamedTuple

from .errors import say


class Missing(Exception):
    """A framework lacks a private name."""


class Tested(NamedTuple):
    package: str
    oldest: str
    newest: str

    @property
    def release(self) -> str:
        return f"{self.package} {getattr(sys.modules.get(self.package), '__version__', '')}".strip()

    def require(self, root: Any, paths: str) -> None:
        """Check dotted names before anything depends on them. Assigning to a renamed one would not even fail."""
        for path in paths.split():
            try:
                operator.attrgetter(path)(root)
            except AttributeError:
                raise Missing(
                    f"{self.release} has no {getattr(root, '__name__', type(root).__name__)}.{path}"
                ) from None

    def assign(self, owner: Any, **values: Any) -> None:
        self.require(owner, " ".join(values))
        for name, value in values.items():
            setattr(owner, name, value)


@functools.cache
def note_if_newer(tested: Tested) -> None:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)[:2]]

    if numbers(tested.release) > numbers(tested.newest):
        say(f"{tested.release} is newer than the releases that are tested, {tested.oldest} to {tested.newest}")
