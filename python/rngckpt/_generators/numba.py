"""The two generators of Numba's compiled code, behind its np.random and its random. Each thread has its own."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import sys
from collections.abc import Collection
from typing import Any

from .._base import tensors

_GETTERS = {"numba.numpy": "rnd_get_np_state_ptr", "numba.python": "rnd_get_py_state_ptr"}
NAMES = tuple(_GETTERS)

_HELPER = "numba._helperlib"
_SIZE = 2512  # of rnd_state_t up to its cached Gaussian, which Numba's own getter leaves out


class Twister:
    def __init__(self, helper: Any, getter: str) -> None:
        self._helper, self._address = helper, getattr(helper, getter)()

    def read(self) -> bytes:
        return tensors.memory(self._address, _SIZE)

    def write(self, data: bytes) -> None:
        if len(data) != _SIZE or not 0 <= int.from_bytes(data[:4], sys.byteorder) <= 624:
            raise ValueError("it is no state of Numba's")
        ctypes.memmove(self._address, data, _SIZE)

    def seed(self, number: int) -> None:
        self._helper.rnd_seed(self._address, number % 2**32)


def generators(wanted: Collection[str]) -> dict[str, Twister]:
    if _HELPER not in sys.modules and NAMES[0] in wanted:
        with contextlib.suppress(ImportError):
            importlib.import_module(_HELPER)
    helper = sys.modules.get(_HELPER)
    return {name: Twister(helper, getter) for name, getter in _GETTERS.items() if hasattr(helper, getter)}
