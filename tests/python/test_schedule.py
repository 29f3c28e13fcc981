"""When periodic saves are due, against a clock that the test moves."""

import types

import pytest

import rngckpt
from rngckpt._native.run import policy
from rngckpt._runs import schedule


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(schedule, "time", clock)
    return clock


def make(monkeypatch, every):
    monkeypatch.setenv("RNGCKPT_EVERY", every)
    return schedule.Schedule(policy())


@pytest.mark.parametrize(("every", "stall", "interval"), [("", 0.1, 60), ("", 3, 300), ("20", 3, 20), ("900", 0, 900)])
def test_the_interval_tunes_itself_unless_it_is_given(monkeypatch, clock, every, stall, interval):
    saves = make(monkeypatch, every)
    saves.saved(5, stall)
    saves.saved(6, 0)
    clock.now += interval - 1
    assert not saves.is_due(10**6)
    clock.now += 2
    assert saves.is_due(7)


def test_steps_are_counted_from_the_last_save(monkeypatch, clock):
    saves = make(monkeypatch, "3steps")
    saves.saved(10, 9)
    clock.now += 10**6
    assert saves.by_steps
    assert [saves.is_due(step) for step in range(11, 15)] == [False, False, True, True]


@pytest.mark.parametrize("every", ["0", "0steps"])
def test_zero_turns_it_off(monkeypatch, clock, every):
    saves = make(monkeypatch, every)
    clock.now += 10**6
    assert saves.is_off
    assert not saves.is_due(10**6)


@pytest.mark.parametrize("every", ["steps", "-3steps", "1.5steps", "3 steps", "3step", "99999999999steps"])
def test_a_bad_interval_is_refused(monkeypatch, every):
    with pytest.raises(rngckpt.Error, match="100steps"):
        make(monkeypatch, every)


def test_five_seconds_of_saving_are_free_and_then_one_percent(monkeypatch, clock):
    saves = make(monkeypatch, "")
    saves.saved(1, 2)
    assert saves.can_afford()
    saves.saved(2, 2)
    assert not saves.can_afford()
    clock.now += 101
    assert saves.can_afford()
