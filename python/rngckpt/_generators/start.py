"""Gives the global generators the same first states at every start of a job, unless the script has seeded them."""

from __future__ import annotations

import hashlib
import importlib
import random
import sys
from collections.abc import Mapping
from typing import Any

_BLOCK = 624 * 4  # a Mersenne Twister changes its words only after so many bytes


def _seed(secret: str, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{secret} {name}".encode()).digest(), "little")


def _python_is_unseeded(at_import: Any) -> bool:
    twin = random.Random(0)
    twin.setstate(at_import)
    twin.randbytes(_BLOCK)
    return random.getstate()[1][:-1] in (at_import[1][:-1], twin.getstate()[1][:-1])


def _numpy_is_unseeded(module: Any, at_import: Any) -> bool:
    twin = module.RandomState(0)
    twin.set_state(at_import)
    twin.bytes(_BLOCK)
    return list(module.get_state(legacy=False)["state"].get("key", ())) in (
        list(at_import[1]),
        list(twin.get_state()[1]),
    )


def seed_unseeded(secret: str, at_import: Mapping[str, object]) -> None:
    """Call it as torch's import ends. `at_import` has the states with which `random` and `numpy.random` began.

    A generator counts as unseeded after a few draws too, which libraries make as they load.
    """
    sys.modules["torch"].manual_seed(_seed(secret, "torch") >> 203)  # 53 bits, as torch's own
    if "random" in at_import and _python_is_unseeded(at_import["random"]):
        random.seed(_seed(secret, "random"))
    if "numpy" in sys.modules:
        loaded, module = "numpy.random" in sys.modules, importlib.import_module("numpy.random")
        if not loaded or ("numpy.random" in at_import and _numpy_is_unseeded(module, at_import["numpy.random"])):
            module.seed(divmod(_seed(secret, "numpy") >> 192, 1 << 32))
