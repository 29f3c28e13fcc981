"""The releases of a framework that an integration is tested with, and the private names that it relies on."""

from __future__ import annotations

import operator
import platform
import re
import sys
from typing import NamedTuple

from .errors import say

# The oldest and the newest release, by the module whose import shows that the package takes part in training.
RANGES = {
    "Python": ("3.9", "3.14"),
    "torch": ("2.3", "2.14"),
    "lightning": ("2.2", "2.6"),
    "lightning_fabric": ("2.2", "2.6"),
    "pytorch_lightning": ("2.2", "2.6"),
    "transformers.trainer": ("4.57", "5.17"),
    "accelerate.accelerator": ("1.13", "1.13"),
}

_said: set[str] = set()


class Missing(Exception):
    """A framework lacks a private name."""


class Tested(NamedTuple):
    package: str

    @property
    def release(self) -> str:
        return f"{self.package} {getattr(sys.modules.get(self.package), '__version__', '')}".strip()

    def require(self, root: object, paths: str) -> None:
        """Check dotted names before anything depends on them. Assigning to a renamed one would not even fail."""
        for path in paths.split():
            try:
                operator.attrgetter(path)(root)
            except AttributeError:
                raise Missing(
                    f"{self.release} has no {getattr(root, '__name__', type(root).__name__)}.{path}"
                ) from None

    def assign(self, owner: object, **values: object) -> None:
        self.require(owner, " ".join(values))
        for name, value in values.items():
            setattr(owner, name, value)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]


def untested() -> list[str]:
    """A sentence for Python, and for each framework in use, whose release is not among those that are tested."""
    versions = {"Python": platform.python_version()}
    for module in RANGES.keys() & sys.modules.keys():
        versions[module] = str(getattr(sys.modules[module.partition(".")[0]], "__version__", ""))
    if "pytorch_lightning" in versions:  # which comes with Fabric
        versions.pop("lightning_fabric", None)
    sentences = []
    for module, version in sorted(versions.items()):
        oldest, newest = RANGES[module]
        if _numbers(version) and not _numbers(oldest) <= _numbers(version) <= _numbers(newest):
            age = "older" if _numbers(version) < _numbers(oldest) else "newer"
            name = module.partition(".")[0]
            sentences.append(f"{name} {version} is {age} than the releases that are tested, {oldest} to {newest}")
    return sentences


def note_untested() -> None:
    for sentence in untested():
        if sentence not in _said:
            _said.add(sentence)
            say(sentence)
