import itertools
import math
import random
from statistics import median

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from truelap.core.stats.groups import fit_line
from truelap.core.stats.series import (
    drift,
    median_interval,
    merged,
    quantile,
    samples_needed,
    union_length,
)

times = st.lists(st.floats(1e-9, 1e3), min_size=1, max_size=80)


@given(times)
def test_interval_holds_the_median_and_lies_within_the_samples(samples):
    low, high = median_interval(samples)
    assert min(samples) <= low <= median(samples) <= high <= max(samples)
    if len(samples) < 10:
        assert (low, high) == (min(samples), max(samples))


def test_interval_of_ten_is_the_sign_tests():
    samples = random.Random(0).sample(range(100), 10)
    assert median_interval(samples) == tuple(
        scipy.stats.quantile_test(samples).confidence_interval()
    )


@pytest.mark.parametrize(("correlation", "count"), [(0, 20), (0.9, 1000)])
def test_interval_covers_the_true_median_of_correlated_samples(correlation, count):
    noise, covered = random.Random(0), 0
    for _ in range(400):
        samples = [noise.gauss(0, 1 / math.sqrt(1 - correlation**2))]
        while len(samples) < count:
            samples.append(correlation * samples[-1] + noise.gauss(0, 1))
        low, high = median_interval(samples)
        covered += low <= 0 <= high
    assert 0.95 <= covered / 400 < 1


@given(times, st.floats(0, 1))
def test_quantile_is_numpys(samples, share):
    assert quantile(samples, share) == pytest.approx(np.quantile(samples, share), abs=1e-9)


@given(st.integers(12, 300), st.floats(0.2, 5))
def test_drift_finds_a_step_in_the_middle(count, factor):
    samples = [1.0] * (count // 2) + [factor] * (count - count // 2)
    assert drift(samples) == pytest.approx(factor - 1)


def test_drift_ignores_outliers_and_periodic_costs():
    assert drift([50.0] + [1.0] * 59) == drift([1.0, 1.0, 9.0] * 20) == drift([0.0] * 20) == 0


def test_samples_needed_gives_the_precision_asked_for():
    noise = random.Random(0)
    count = samples_needed([noise.gauss(1, 0.05) for _ in range(2000)], 0.01)
    errors = [abs(median(noise.gauss(1, 0.05) for _ in range(count)) - 1) for _ in range(500)]
    assert quantile(errors, 0.95) == pytest.approx(0.01, rel=0.15)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20))))
def test_union_counts_each_covered_unit_once(starts_and_lengths):
    spans = [(start, start + length) for start, length in starts_and_lengths]
    assert union_length(spans) == len({t for start, end in spans for t in range(start, end)})


@given(st.lists(st.floats(1e-6, 1e-2), min_size=2, max_size=8))
def test_a_fitted_line_agrees_with_numpys_weighted_fit(ys):
    xs = [2**power for power in range(len(ys))]
    slope, intercept = np.polyfit(xs, ys, 1, w=1 / np.array(ys))
    assert fit_line(xs, ys) == pytest.approx((intercept, slope), rel=1e-5, abs=1e-10)


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)).map(sorted)), st.integers(0, 9))
def test_merged_spans_cover_the_same_and_lie_apart(spans, gap):
    runs = merged(spans, gap)
    assert all(any(a <= start and end <= b for a, b in runs) for start, end in spans)
    assert all(later[0] - earlier[1] > gap for earlier, later in itertools.pairwise(runs))
    assert union_length(merged(spans, 0)) == union_length(spans)
