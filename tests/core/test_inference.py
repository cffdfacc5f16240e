import random

import pytest
import scipy.stats
from hypothesis import assume, given
from hypothesis import strategies as st
from pytest import approx

from truelap.core.stats.groups import adjusted_difference, difference, holm, upper_tail
from truelap.core.stats.sequential import anytime_interval, droppable, fewest_samples


def test_known_cuts():
    assert [droppable(n, 0.05) for n in (1, 14, 15, 50, 200)] == [None, None, 0, 13, 78]
    assert fewest_samples(0.05) == 15


@given(st.integers(1, 3000), st.floats(0.001, 0.2))
def test_the_cut_is_more_careful_than_that_for_one_look(n, alpha):
    k = droppable(n, alpha)
    assert k is None or 2 * scipy.stats.binom.cdf(k, n, 0.5) <= alpha


def test_looking_after_every_sample_keeps_the_coverage():
    def ever_misses(noise):
        samples = [noise.lognormvariate(0, 1) for _ in range(150)]
        intervals = (anytime_interval(samples[:n], 0.05) for n in range(15, 151))
        return any(not low <= 1 <= high for low, high in intervals)

    assert sum(ever_misses(random.Random(seed)) for seed in range(200)) <= 10


@given(st.floats(-300, 300), st.floats(1, 300))
def test_students_tail(t, freedom):
    assert upper_tail(t, freedom) == approx(scipy.stats.t.sf(t, freedom), rel=0.01, abs=1e-7)


groups = st.lists(st.integers(-100, 100).map(float), min_size=2, max_size=12)


@given(groups, groups)
@pytest.mark.slow
def test_welch(old, new):
    assume(len(set(old)) > 1 and len(set(new)) > 1)
    found = difference(old, new)
    interval = scipy.stats.ttest_ind(new, old, equal_var=False).confidence_interval(0.95)
    margin = found.margin(0.05)
    assert (found.value - margin, found.value + margin) == approx(interval, abs=0.01 * margin)


@pytest.mark.parametrize("slope", [0, 0.5, 1])
def test_what_a_covariate_explains_is_taken_out(slope):
    noise = random.Random(0)
    old, new = (
        [(x, shift + slope * x + noise.gauss(0, 0.003)) for x in xs]
        for shift, xs in ((0, [0, 0, 0, 0, 0.7]), (0.1, [0, 0.7, 0.7, 0.7, 0.7]))
    )
    found = adjusted_difference(old, new)
    assert found.value == approx(0.1, abs=0.01)
    assert found.margin(0.05) < 0.02


def test_a_covariate_that_differs_only_between_the_groups_leaves_doubt():
    found = adjusted_difference([(0, 0), (0, 0.001), (0, 0)], [(0.7, 0.7), (0.7, 0.701)])
    assert found.chance_of(abs(found.value)) > 0.1


def test_holm_steps_down_and_stops():
    assert holm([0.04, 0.001, 0.03, 0.012], 0.05) == [False, True, False, True]
