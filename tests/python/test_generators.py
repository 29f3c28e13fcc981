"""Each kind of generator is read without a draw and comes back whole, and is found wherever it is held."""

import collections
import functools
import random

import numpy as np
import pytest
import torch

import ranks
import rngckpt
from rngckpt._generators import kinds
from rngckpt._generators.group import Generators

# How to make one from a seed, and a draw that leaves something cached if anything can be.
KINDS = {
    "Random": (random.Random, lambda g: g.gauss(0, 1)),
    "RandomState": (np.random.RandomState, lambda g: g.randn()),
    "RandomState on PCG64": (lambda seed: np.random.RandomState(np.random.PCG64(seed)), lambda g: g.randn()),
    "Generator": (np.random.default_rng, lambda g: (g.integers(9**9, dtype="u4"), g.spawn(1)[0].random())),
    "Philox": (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.integers(9**9, dtype="u4")),
    "MT19937": (lambda seed: np.random.Generator(np.random.MT19937(seed)), lambda g: g.random()),
    "BitGenerator": (np.random.SFC64, lambda g: g.random_raw()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.randn((), generator=g).item()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_goes_on_where_it_was_read(kind):
    make, draw = KINDS[kind]
    read, untouched, other = make(1), make(1), make(2)
    assert draw(read) == draw(untouched) != draw(other)
    state = kinds.read(read)
    kinds.write(other, state)
    streams = [[draw(each) for _ in range(3)] for each in (read, other, kinds.create(state))]
    assert streams == [[draw(untouched) for _ in range(3)]] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_new_ranks_get_repeatable_and_distinct_streams(kind):
    make, draw = KINDS[kind]

    def first(start, name, rank_seed):
        generator = make(start)
        draw(generator)
        kinds.seed(generator, name, rank_seed)
        return draw(generator)

    assert first(1, "a", b"1") == first(2, "a", b"1")
    assert len({first(1, "a", b"1"), first(1, "b", b"1"), first(1, "a", b"2")}) == 3


def test_a_global_generator_is_never_read_stale():
    """A cached Gaussian is used up without moving the twister."""
    chooser, first = random.Random(0), (random.getstate(), np.random.get_state())
    moves = [random.random, np.random.rand, np.random.randn, lambda: random.gauss(0, 1), lambda: None]
    moves += [lambda: random.seed(1), lambda: np.random.seed(1), lambda: np.random.rand(312)]
    moves += [lambda: random.setstate(first[0]), lambda: np.random.set_state(first[1])]
    for _ in range(1000):
        chooser.choice(moves)()
        assert [kinds.read(each) for each in (random, np.random)] == [kinds._read(each) for each in (random, np.random)]


def test_another_kind_is_refused():
    with pytest.raises(rngckpt.Error, match=r"saved as python\.Random, but is now numpy\.Generator"):
        kinds.write(np.random.default_rng(), kinds.read(random.Random()))


def test_numpys_replaced_bit_generator_comes_back():
    def check():
        np.random.set_bit_generator(np.random.PCG64(5))
        states = Generators({}).read()
        expected = np.random.rand()
        np.random.set_bit_generator(np.random.MT19937(0))
        Generators({}).write(states)
        return np.random.rand() == expected

    assert ranks.alone(check)


SHARED = random.Random(3)


def _shared_noise():
    return SHARED.random()


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __getattr__(self, name):
        raise AssertionError(f"the search asked for {name}")


class Slotted:
    __slots__ = ("rng", "unset")

    def __init__(self):
        self.rng = random.Random(1)


class UsesGlobal:
    def __call__(self):
        return _shared_noise()


def _closure():
    rng = random.Random(1)
    return lambda: rng.random()


def _layers():
    model = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(300)))
    model[299].rng = random.Random(1)
    return model


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Holder(a=Holder(rng=random.Random(1))), "root.a.rng"),
        (lambda: {"k": [0, (random.Random(1),)]}, "root[k][1][0]"),
        (lambda: collections.defaultdict(list, k=collections.deque([random.Random(1)])), "root[k][0]"),
        (lambda: functools.partial(print, rng=random.Random(1)), "root.keywords[rng]"),
        (Slotted, "root.rng"),
        (_closure, "root.rng"),
        (UsesGlobal, "test_generators.SHARED"),
        (_layers, "root.299.rng"),
    ],
)
def test_a_generator_is_found(make, name):
    assert Generators({"root": make()}).found() == [name]


def test_cycles_aliases_and_the_global_generators_are_not_counted_twice():
    rng = random.Random(1)
    root = Holder(first=rng, second=rng, shared=torch.default_generator)
    root.again = root
    assert Generators({"root": root}).found() == ["root.first"]


def test_a_generator_that_is_made_at_first_use_is_created():
    states = Generators({"root": Holder(rng=np.random.default_rng(4))}).read(["root.rng"])
    fresh = Holder(rng=None)
    assert Generators({"root": fresh}).write(states) == []
    assert fresh.rng.random() == np.random.default_rng(4).random()


class Mute(random.Random):
    def getstate(self):
        raise NotImplementedError


@pytest.mark.parametrize("make", [random.SystemRandom, Mute])
def test_a_generator_with_no_state_is_a_risk(make):
    generators = Generators({"root": Holder(rng=make())})
    assert "root.rng" not in generators.read()
    assert [risk.split()[1].rstrip(",") for risk in generators.risks] == ["root.rng"]
