"""Read, set, seed and create one generator, of any type that Python programs use.

A state is a kind, which names a layout, and bytes. NumPy and torch are imported only to restore a state of theirs.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib
import random
import struct
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from .._base import tensors, tree
from .._base.errors import Code, Error
from .._native.context import State
from . import numba

PYTHON = "python.Random"
NUMPY_LEGACY = "numpy.RandomState"
NUMPY = "numpy.Generator"
NUMPY_BITS = "numpy.BitGenerator"
TORCH = "torch.Generator."  # followed by the device's type

NUMBA = "numba.rnd_state"

OTHER_DEVICES = tuple(f"torch.cuda.{index}" for index in range(32))  # "torch.cuda" is the current one
GLOBAL_NAMES = ("python.random", "numpy.global", "torch.cpu", "torch.cuda", *numba.NAMES, *OTHER_DEVICES)

_TWISTER = struct.Struct("<625I?d")  # the words and their position, then the cached Gaussian if there is one


def types() -> tuple[type, ...]:
    """The classes of generator in the modules that the program has imported."""
    found: list[type] = [random.Random]
    if numpy := sys.modules.get("numpy.random"):
        found += [numpy.RandomState, numpy.Generator, numpy.BitGenerator]
    if torch := sys.modules.get("torch"):
        found.append(torch.Generator)
    return tuple(found)


def kind_of(generator: object) -> str | None:
    """The kind of the generator's state, or None if it is no generator that has one."""
    if generator is random or isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else PYTHON
    if isinstance(generator, numba.Twister):
        return NUMBA
    if (torch := sys.modules.get("torch")) and isinstance(generator, torch.Generator):
        return TORCH + str(generator.device.type)
    if numpy := sys.modules.get("numpy.random"):
        if generator is numpy or isinstance(generator, numpy.RandomState):
            return NUMPY_LEGACY
        if isinstance(generator, numpy.Generator):
            return NUMPY
        if isinstance(generator, numpy.BitGenerator):
            return NUMPY_BITS
    return None


def _seed_sequence(bits: object) -> Any:
    """What `spawn` counts in. NumPy has both from 1.25."""
    sequence = getattr(bits, "seed_seq", None)
    return sequence if isinstance(sequence, sys.modules["numpy.random"].SeedSequence) else None


def _memory_of(thing: object) -> bytes:
    """Without its reference count."""
    return ctypes.string_at(id(thing) + object.__basicsize__, type(thing).__basicsize__ - object.__basicsize__)


def _stamp(module: Any) -> object:
    """What changes with the state of `random` or `numpy.random`, which their objects hold inline. None if unknown."""
    if module is random:
        own: Any = random.getstate.__self__  # type: ignore[attr-defined]
        return _memory_of(own), own.gauss_next
    own, bits = module.get_state.__self__, module.get_bit_generator()
    return (_memory_of(own), _memory_of(bits)) if type(bits) is module.MT19937 else None


_last_read: dict[Any, tuple[Any, State]] = {}


def read(generator: object) -> State:
    """Some loops are read at each step, and most steps leave the twisters alone, whose getters are slow."""
    if type(generator) is not ModuleType:
        return _read(generator)
    try:
        stamp = _stamp(generator)
    except AttributeError:  # NumPy before 1.24
        stamp = None
    last = _last_read.get(generator)
    if stamp is None or last is None or last[0] != stamp:
        last = _last_read[generator] = stamp, _read(generator)
    return last[1]


def _read(generator: Any) -> State:
    kind = kind_of(generator)
    if kind is None:
        raise Error(f"a {type(generator).__name__} has no state that rng-ckpt can read", Code.GENERATOR)
    if kind == PYTHON:
        _, words, gauss = generator.getstate()
        return kind, _TWISTER.pack(*words, gauss is not None, 0.0 if gauss is None else gauss)
    if kind == NUMBA:
        return kind, generator.read()
    if kind == NUMPY_LEGACY:
        return kind, tree.encode(generator.get_state(legacy=False))
    if kind.startswith(TORCH):
        state = generator.get_state()  # bytes, on the CPU
        return kind, ctypes.string_at(state.data_ptr(), state.numel())
    bits = generator.bit_generator if kind == NUMPY else generator
    sequence = _seed_sequence(bits)
    return kind, tree.encode({"state": bits.state, "seed_sequence": sequence and sequence.state})


def _new_bits(name: str) -> Any:
    numpy = importlib.import_module("numpy.random")
    algorithm = getattr(numpy, name, None)
    if not (isinstance(algorithm, type) and issubclass(algorithm, numpy.BitGenerator)):
        raise Error(f"NumPy has no bit generator {name!r}", Code.GENERATOR)
    return algorithm(0)


def write(generator: Any, state: State) -> None:
    kind, data = state
    if kind != kind_of(generator):
        raise Error(f"it was saved as {kind}, but is now {kind_of(generator)}", Code.GENERATOR)
    if kind == PYTHON:
        *words, has_gauss, gauss = _TWISTER.unpack(data)
        generator.setstate((3, tuple(words), gauss if has_gauss else None))
    elif kind == NUMBA:
        generator.write(data)
    elif kind.startswith(TORCH):
        if read(generator) != state:  # setting even the same state makes cuDNN's RNN dropout draw a new seed
            generator.set_state(tensors.from_bytes(data))
    elif kind == NUMPY_LEGACY:
        saved = tree.decode(data)
        replaceable = generator is sys.modules["numpy.random"]
        if replaceable and generator.get_state(legacy=False)["bit_generator"] != saved["bit_generator"]:
            generator.set_bit_generator(_new_bits(saved["bit_generator"]))
        generator.set_state(saved)
    else:
        saved = tree.decode(data)
        bits = generator.bit_generator if kind == NUMPY else generator
        bits.state = saved["state"]
        if saved["seed_sequence"] and (sequence := _seed_sequence(bits)):
            sequence.__init__(**saved["seed_sequence"])  # its attributes are read-only


def create(state: State) -> Any:
    """A new generator in the given state."""
    kind, data = state
    generator: Any
    if kind == PYTHON:
        generator = random.Random(0)
    elif kind.startswith(TORCH):
        generator = importlib.import_module("torch").Generator(kind[len(TORCH) :])
    elif kind == NUMPY_LEGACY:
        bits = _new_bits(tree.decode(data)["bit_generator"])
        generator = sys.modules["numpy.random"].RandomState(bits)
    elif kind in (NUMPY, NUMPY_BITS):
        bits = _new_bits(tree.decode(data)["state"]["bit_generator"])
        generator = sys.modules["numpy.random"].Generator(bits) if kind == NUMPY else bits
    else:
        raise Error(f"its kind, {kind}, needs a newer rng-ckpt", Code.VERSION)
    write(generator, state)
    return generator


def seed(generator: Any, name: str, rank_seed: bytes) -> None:
    """Start a stream that no other name or rank has."""
    digest = hashlib.sha256(rank_seed + name.encode()).digest()
    number = int.from_bytes(digest, "little")
    kind = kind_of(generator) or ""
    if kind in (PYTHON, NUMBA):
        generator.seed(number)
    elif kind.startswith(TORCH):
        generator.manual_seed(number % 2**63)
    elif kind == NUMPY_LEGACY:
        bits = type(_new_bits(generator.get_state(legacy=False)["bit_generator"]))(number)
        generator.set_state({**bits.state, "has_gauss": 0, "gauss": 0.0})
    elif kind:
        bits = generator.bit_generator if kind == NUMPY else generator
        write(bits, read(type(bits)(number)))


def process_wide(wanted: Iterable[str] = ()) -> dict[str, object]:
    """The global generators that are in use, and those named in `wanted` if this process can have them.

    CUDA is started only for a state that is wanted. That also runs any `manual_seed` it has queued, which would
    otherwise come after the restore and undo it.
    """
    wanted = set(wanted)
    found: dict[str, Any] = {"python.random": random}
    # NumPy 2 loads numpy.random at first use.
    if sys.modules.get("numpy") or "numpy.global" in wanted:
        found["numpy.global"] = sys.modules.get("numpy.random") or importlib.import_module("numpy.random")
    if sys.modules.get("torch") or "torch.cpu" in wanted:
        torch = sys.modules.get("torch") or importlib.import_module("torch")
        found["torch.cpu"] = torch.default_generator
        if "torch.cuda" in wanted and torch.cuda.is_available():
            torch.cuda.init()
        if torch.cuda.is_initialized():
            others = dict(zip(OTHER_DEVICES, torch.cuda.default_generators))
            found["torch.cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
            found |= {name: each for name, each in others.items() if each is not found["torch.cuda"]}
    return found | numba.generators(wanted)
