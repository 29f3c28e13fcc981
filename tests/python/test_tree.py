"""Nested values survive the trip through bytes, and no bytes can do more than fail."""

import pickle
import random

import numpy as np
import pytest
import torch

import rngckpt
from rngckpt import _tree

VALUES = {
    "plain": [None, True, 2**130, -0.0, float("inf"), 0.1, "é\0\ud800", b"\0\xff", (), {}, [[]]],
    "keys": {1: "a", (2, "b"): None, "bytes": [1, 2], b"k": {"dict": 0}},
    "numpy": [np.arange(6, dtype=">u4").reshape(2, 3).T, np.float32(0.1), np.zeros((0, 2)), np.array("x")],
}


@pytest.mark.parametrize("name", VALUES)
def test_values_come_back_with_their_types(name):
    assert repr(_tree.decode(_tree.encode(VALUES[name]))) == repr(VALUES[name])


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.int64, torch.complex64])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_tensors_come_back(dtype, shape):
    tensor = torch.from_numpy(np.asarray(np.arange(np.prod(shape)).reshape(shape) / 3)).to(dtype).t()
    back = _tree.decode(_tree.encode(tensor))
    assert (back.dtype, back.shape, back.tolist()) == (dtype, tensor.shape, tensor.tolist())


def test_an_object_is_refused_by_its_type():
    with pytest.raises(rngckpt.Error, match="a set cannot be saved"):
        _tree.encode({"seen": {1}})


def test_a_pickle_is_not_loaded():
    with pytest.raises(rngckpt.Error, match="cannot be read"):
        _tree.decode(pickle.dumps([1, 2, 3]))


def test_every_cut_is_refused():
    data = _tree.encode([b"abc", np.arange(3), torch.ones(2)])
    for size in range(len(data)):
        with pytest.raises(rngckpt.Error, match="cannot be read"):
            _tree.decode(data[:size])


def test_altered_bytes_give_a_value_or_our_error():
    rng, refused = random.Random(1), 0
    data = _tree.encode([VALUES, torch.ones(2)])
    for _ in range(2000):
        altered = bytearray(data)
        altered[rng.randrange(len(data))] = rng.choice(b'0123456789"[]{},:O\xff')
        try:
            _tree.decode(bytes(altered))
        except rngckpt.Error:
            refused += 1
    assert refused > 1000
