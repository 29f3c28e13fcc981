"""Nested values survive the trip through bytes, and no bytes can do more than fail."""

import collections
import pickle
import random

import numpy as np
import pytest
import torch

import rngckpt
from rngckpt._base import tree

Pair = collections.namedtuple("Pair", "left right")

VALUES = {
    "plain": [None, True, 2**130, -0.0, float("inf"), 0.1, "é\0\ud800", b"\0\xff", (), {}, [[]]],
    "keys": {1: "a", (2, "b"): None, "bytes": [1, 2], b"k": {"dict": 0}},
    "containers": [{1, 2.5}, frozenset([(1, 2)]), collections.deque([1], 3), collections.OrderedDict(b=1, a=2)],
    "subclasses": [Pair(1, [2]), collections.Counter("aab"), collections.defaultdict(list, a=[1]), torch.Size([2])],
    "numpy": [np.arange(6, dtype=">u4").reshape(2, 3).T, np.float32(0.1), np.zeros((0, 2)), np.array("x")],
}


@pytest.mark.parametrize("name", VALUES)
def test_values_come_back_with_their_types(name):
    assert repr(tree.decode(tree.encode(VALUES[name]))) == repr(VALUES[name])


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.int64, torch.complex64])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_tensors_come_back(dtype, shape):
    tensor = torch.from_numpy(np.asarray(np.arange(np.prod(shape)).reshape(shape) / 3)).to(dtype).t()
    back = tree.decode(tree.encode(tensor))
    assert (back.dtype, back.shape, back.tolist()) == (dtype, tensor.shape, tensor.tolist())


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 4, 4), (2, 3, 1, 1)])
def test_a_tensor_keeps_its_memory_format(shape):
    tensor = torch.arange(np.prod(shape)).reshape(shape).to(memory_format=torch.channels_last)
    back = tree.decode(tree.encode(tensor))
    assert (back.stride(), back.tolist()) == (tensor.stride(), tensor.tolist())


def test_a_named_tuple_whose_class_is_local_keeps_its_fields():
    assert tree.decode(tree.encode(collections.namedtuple("Local", "a b")(1, 2))).b == 2


def test_a_defaultdict_whose_factory_is_code_gets_that_of_the_present_value():
    def make():
        return {"table": collections.defaultdict(lambda: collections.defaultdict(lambda: 7))}

    saved = make()
    saved["table"]["a"]["b"] = 1
    back = tree.adopt_factories(tree.decode(tree.encode(saved)), make())["table"]
    assert (back["a"]["b"], back["a"]["new"], back["new"]["new"]) == (1, 7, 7)


def test_no_constructor_runs():
    class Trap(dict):
        def __init__(self):
            raise AssertionError

    globals()["Trap"], Trap.__qualname__ = Trap, "Trap"
    assert type(tree.decode(tree.encode(dict.__new__(Trap)))) is Trap


def test_an_object_is_refused_by_its_type():
    with pytest.raises(rngckpt.Error, match="a range cannot be saved"):
        tree.encode({"seen": range(1)})


def test_a_pickle_is_not_loaded():
    with pytest.raises(rngckpt.Error, match="cannot be read"):
        tree.decode(pickle.dumps([1, 2, 3]))


def test_every_cut_is_refused():
    data = tree.encode([b"abc", np.arange(3), torch.ones(2)])
    for size in range(len(data)):
        with pytest.raises(rngckpt.Error, match="cannot be read"):
            tree.decode(data[:size])


def test_altered_bytes_give_a_value_or_our_error():
    rng, refused = random.Random(1), 0
    data = tree.encode([VALUES, torch.ones(2)])
    for _ in range(2000):
        altered = bytearray(data)
        altered[rng.randrange(len(data))] = rng.choice(b'0123456789"[]{},:O\xff')
        try:
            tree.decode(bytes(altered))
        except rngckpt.Error:
            refused += 1
    assert refused > 1000
