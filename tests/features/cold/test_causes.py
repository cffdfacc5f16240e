import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from tests.helpers import DATA
from truelap.features.cold.analysis import split
from truelap.features.cold.messages import CauseSpan, ColdRecord, Stack, TimedPart

PLAN = ("libcufft.so.12:cufftMakePlanMany", "python3:")
# The setup's and three calls' times, and the stacks, from first calls on an H200.
RECORDED = json.loads(gzip.decompress((DATA / "first-call-stacks.json.gz").read_bytes()))


def record(edges, stacks, spans=(), tunes=False):
    setup, *calls, warm = map(TimedPart, edges, edges[1:], [0] * len(edges))
    steady = (warm.ended - warm.began,)
    return ColdRecord(0, setup, tuple(calls), warm, steady, spans, stacks, None, tunes, 0, {})


@pytest.mark.parametrize(
    ("workload", "largest"),
    [
        ("matmul", {"module loading", "handle or plan creation"}),
        ("convolution", {"library loading", "handle or plan creation"}),
        ("tuned convolution", {"compilation", "module loading"}),
        ("FFT", {"compilation", "module loading"}),
        ("sort", {"module loading", "allocator growth"}),
    ],
)
def test_real_stacks(workload, largest):
    edges, samples = RECORDED[workload]
    stacks = [Stack(began, ended, 0, tuple(frames)) for began, ended, frames in samples]
    setup, (first, *_) = split(record(edges, stacks, tunes="tuned" in workload))
    assert set(list(first.causes)[:2]) == largest
    assert first.causes["remainder"] < 0.1 * first.time
    assert ("cuDNN autotuning" in first.causes) == ("tuned" in workload)
    assert next(iter(setup.causes)) == "context creation"


def test_what_every_call_does_is_work_and_the_samplers_time_is_left_out():
    stacks = [Stack(1, 1, 0, ()), Stack(3, 4, 0, PLAN), Stack(6, 6, 0, PLAN), Stack(7, 7, 0, PLAN)]
    _, (first,) = split(record([0, 1, 6, 7], stacks))
    assert first.causes == {"handle or plan creation": 3, "the work itself": 1, "remainder": 0}


def test_the_innermost_span_wins_but_not_over_a_context():
    spans = CauseSpan(1, 9, "compilation"), CauseSpan(2, 4, "imports")
    stacks = [Stack(7, 7, 0, PLAN), Stack(8, 8, 0, ("libcuda.so.1:cuInit", "python3:"))]
    _, (first,) = split(record([0, 1, 9, 9], stacks, spans))
    assert first.causes == approx(
        {
            "compilation": 5,
            "imports": 2,
            "context creation": 1,
            "the work itself": 0,
            "remainder": 0,
        }
    )


moments = st.floats(0.001, 100)
pairs = st.lists(st.tuples(moments, moments).map(sorted), max_size=8)


@given(st.lists(moments, min_size=4, max_size=6).map(sorted), pairs, pairs, moments)
def test_parts_add_up(edges, samples, spans, faults):
    stacks = [Stack(a, b, faults, PLAN * (i % 2)) for i, (a, b) in enumerate(sorted(samples))]
    setup, calls = split(record(edges, stacks, [CauseSpan(*span, "imports") for span in spans]))
    for stage, began, ended in zip((setup, *calls), edges, edges[1:], strict=False):
        assert min(stage.causes.values()) >= 0
        assert sum(stage.causes.values()) == approx(stage.time)
        assert stage.time <= ended - began + 1e-9
