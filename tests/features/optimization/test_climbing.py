"""The search, on programs whose speed-ups are made up."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from truelap.features.optimization.climbing import Climb, in_order
from truelap.features.optimization.investigation import geometric_estimate
from truelap.features.optimization.remedies import CATALOGUE, named

ON_A_GPU = ["tf32", "bfloat16", "channels-last", "fused-optimizer", "compile", "compile-graphs"]


class MadeUp:
    def __init__(self, speed, seconds=math.inf):
        self.speed, self.seconds, self.tried = speed, min(seconds, 1e9), {}

    def seconds_for(self, stack):
        return 10 + 40 * any(CATALOGUE[name].compiles for name in stack)

    def seconds_left(self):
        return self.seconds

    def attempt(self, stack):
        named(stack)  # which refuses remedies that exclude each other
        if stack not in self.tried and self.seconds_for(stack) <= self.seconds:
            self.seconds -= self.seconds_for(stack)
            self.tried[stack] = self.speed(stack)
        return self.tried.get(stack)


def best(speed, names=ON_A_GPU, seconds=math.inf, causes=()):
    laboratory = MadeUp(speed, seconds)
    remedies = in_order([r for r in CATALOGUE.values() if r.name in names], dict(causes))
    return Climb(remedies, laboratory).run(), list(laboratory.tried)


def transformer(stack):
    """The GPU's time and the host's, of which the longer counts."""
    gpu = 56 / (2.6 if "bfloat16" in stack else 2 if "tf32" in stack else 1)
    gpu /= 1.7 if stack & {"compile", "compile-graphs"} else 1
    host = 1 if stack & {"cuda-graph", "model-graphs"} else 9 if "compile-graphs" in stack else 20
    return 56 / max(gpu, host)


def test_what_adds_nothing_is_dropped():
    assert best(transformer)[0] == {"bfloat16", "compile-graphs"}


def test_a_graph_comes_with_what_it_needs_and_compiling_goes_inside_it():
    stack, tried = best(transformer, [*ON_A_GPU, "cuda-graph"])
    assert stack == {"bfloat16", "compile", "fused-optimizer", "cuda-graph"}
    assert "compile" in next(each for each in tried if any("compile" in name for name in each))


@pytest.mark.parametrize("alone", [1.0, 0.75])
@pytest.mark.parametrize("pair", [{"bfloat16", "channels-last"}, {"bfloat16", "compile"}])
def test_remedies_that_pay_only_together(pair, alone):
    assert best(lambda stack: 2 if pair <= stack else alone ** len(pair & stack))[0] == pair


def test_a_wrong_remedy_does_not_take_its_group_with_it():
    speed = lambda stack: None if "bfloat16" in stack else transformer(stack)  # noqa: E731
    assert best(speed, seconds=190)[0] >= {"tf32", "compile-graphs"}


def test_a_short_budget_tries_cheap_remedies_together_and_still_compiles():
    stack, tried = best(transformer, seconds=70)
    assert (len(tried[0]), stack >= {"bfloat16", "compile-graphs"}) == (3, True)


def test_the_diagnosis_says_what_comes_first():
    names = [*ON_A_GPU, "no-cudnn-attention", "loader-workers"]
    for cause, first in (("shape-search", "no-cudnn-attention"), ("data-bound", "loader-workers")):
        assert best(lambda _: 1, names, causes={cause: 0.7, "device-bound": 0.2})[1][0] == {first}


def test_kernels_are_tuned_once_a_graph_has_freed_the_host():
    def speed(stack):  # casts cost launches, so bfloat16 loses until there is a graph
        is_slowed = "bfloat16" in stack and "cuda-graph" not in stack
        return 0.5 if is_slowed else transformer(stack)

    stack, tried = best(speed, [*ON_A_GPU, "cuda-graph"])
    assert stack >= {"bfloat16", "compile", "cuda-graph"}
    assert next(each for each in tried if "compile" in each) >= stack


def test_a_remedy_that_may_slow_a_program_has_to_gain():
    speed = lambda stack: transformer(stack) * (0.97 if "efficient-attention" in stack else 1)  # noqa: E731
    _, tried = best(speed, [*ON_A_GPU, "efficient-attention"])
    assert sum("efficient-attention" in each for each in tried) == 1


def test_nothing_helps():
    assert best(lambda stack: 1.01)[0] == set()


@given(st.randoms(use_true_random=False), st.floats(0, 900))
def test_the_winner_has_passed_and_is_no_slower_than_the_original(draw, seconds):
    speeds = {}

    def speed(stack):
        return speeds.setdefault(stack, draw.choice([None, 0.5, 0.97, 1, 1.03, 1.5, 4]))

    stack, _ = best(speed, CATALOGUE, seconds)
    assert not stack or speeds[stack] >= 1


@pytest.mark.filterwarnings("ignore:Precision loss")
@given(st.lists(st.floats(0.2, 20), min_size=2, max_size=12))
def test_the_interval_is_students(ratios):
    found, logs = geometric_estimate(ratios), [math.log(ratio) for ratio in ratios]
    margin = stats.t.ppf(0.975, len(logs) - 1) * stats.tstd(logs) / math.sqrt(len(logs))
    assert math.log(found.high / found.median) == pytest.approx(margin, rel=0.01, abs=1e-9)
    assert found.median == pytest.approx(stats.gmean(ratios))
