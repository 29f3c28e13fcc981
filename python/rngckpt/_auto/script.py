"""The generators in the variables of the script's running functions."""

from __future__ import annotations

import contextlib
import types

from .._generators import kinds
from .._state import variables

PREFIX = "script: "


def generators() -> dict[str, object]:
    script, found = variables.read(), {}
    for name, value in [pair for space in script.globals for pair in space.items()] + list(script.local.items()):
        with contextlib.suppress(ValueError):  # an empty cell
            value = value.cell_contents if type(value) is types.CellType else value
        if issubclass(type(value), kinds.types()):
            found[PREFIX + name.replace("().", ".")] = value
    return found
