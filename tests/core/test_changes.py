import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truelap.core.stats import changes
from truelap.core.units import long_duration


def noisy(levels, seed, noise=0.03):
    draw = random.Random(seed)
    return [level * draw.lognormvariate(0, noise) for level in levels]


def points(values):
    return changes.change_points(changes.without_spikes(values))


@given(st.lists(st.floats(0, 1e3), max_size=200))
def test_stretches_are_in_order_and_long_enough(values):
    ends = [0, *points(values), len(values)]
    assert len(ends) == 2 or min(map(int.__sub__, ends[1:], ends)) >= changes.SHORTEST


@given(st.integers(10, 90), st.sampled_from([1.2, 0.8, 5]), st.integers(0, 99))
def test_a_jump_is_placed_despite_stalls(at, ratio, seed):
    values = noisy([1] * at + [ratio] * (100 - at), seed)
    values[3::17] = [20] * len(values[3::17])
    assert points(values) == [pytest.approx(at, abs=2)]


@given(st.integers(0, 999), st.integers(2, 40), st.sampled_from([0.01, 0.05]))
def test_noise_and_cycles_are_even(seed, period, noise):
    levels = [20 if i % period == 0 else 1 for i in range(10 * period + 100)]
    assert changes.change_points(noisy(levels, seed, noise)) == []


def test_a_stretch_in_the_middle():
    assert points(noisy([1] * 60 + [2] * 20 + [1] * 60, 0)) == [60, 80]


def test_a_creep_has_a_start_and_is_no_jump():
    values = noisy([1 + max(0, i - 80) / 40 for i in range(200)], 0)
    turn, first, last, _ = changes.fit_creep(range(200), values)
    assert (turn, (first, last)) == (pytest.approx(80, abs=4), pytest.approx((1, 4), rel=0.05))
    assert not changes.is_jump(values[80:140], values[140:])
    assert changes.is_jump([1] * 20, [2] * 20)


def test_long_durations():
    shown = map(long_duration, (1, 100, 150, 3 * 3600, 5e6))
    assert list(shown) == ["1 second", "100 seconds", "2.5 minutes", "3 hours", "58 days"]
