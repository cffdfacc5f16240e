"""Kernels' limits, from calls that `tests/gpu/record_limits.py` recorded on an H200."""

import gzip
import json
from collections import defaultdict
from dataclasses import replace

import pytest

from benchmarks.kernel_limits import outcome
from tests.helpers import ROOT
from truelap.features.kernels.analysis import bound_of
from truelap.features.timing.demand import Demand
from truelap.features.timing.kernel_rates import TypicalCall, explained
from truelap.system.environment import Ceilings
from truelap.trace.counters import Counters
from truelap.trace.kernel_table import kernel_table, with_launches
from truelap.trace.limits import Limit
from truelap.trace.model import Activity, HostCall, OperatorWork, Trace

CALLS, WITH_COUNTERS = (
    json.loads(gzip.decompress((ROOT / f"tests/data/kernel-{name}.json.gz").read_bytes()))
    for name in ("limits", "counters")
)
NEED_COUNTERS = ("uncoalesced", "bank-conflicts", "divergence", "atomics", "accidental-float64")
CONVOLUTION = "demo: Conv2d(3, 256, 5) on 1x3x224x224"


def trace_of(saved):
    kinds = {"activities": Activity, "waits": HostCall, "api_calls": HostCall}
    return Trace(**saved | {k: tuple(kind(*row) for row in saved[k]) for k, kind in kinds.items()})


def counters_of(saved):
    utilization = {Limit(unit): share for unit, share in saved["utilization"].items()}
    return Counters(**saved | {"utilization": utilization})


def call_of(name, calls=CALLS):
    saved, demand = calls[name], calls[name]["demand"]
    demand = demand | {
        "operators": tuple(OperatorWork(*row) for row in demand["operators"]),
        "counted_call": demand["counted_call"] and trace_of(demand["counted_call"]),
    }
    ceilings = saved["ceilings"] and Ceilings(**saved["ceilings"])
    counters = {Activity(*launch): counters_of(own) for launch, own in saved.get("counters", ())}
    trace = trace_of(saved["trace"])
    return TypicalCall(trace, Demand(**demand), ceilings, saved["card"], False, counters)


def kernels_of(call):
    call = call_of(call) if isinstance(call, str) else call
    table = with_launches(kernel_table([call.trace]), call.trace, {"cuda:0": call.card})
    return explained(table, call)


def test_no_limit_is_named_wrongly_and_no_healthy_kernel_is_blamed():
    found = defaultdict(list)
    for name, saved in CALLS.items():
        if "known" in saved:
            found[outcome(saved["known"], kernels_of(name))].append(saved["known"])
    assert found.keys() == {"right", "vague", "not known", "healthy"}
    assert (found["vague"], set(found["not known"])) == (["fp32-pipe"], set(NEED_COUNTERS))


@pytest.mark.parametrize("name", [name for name in WITH_COUNTERS if "known" in WITH_COUNTERS[name]])
def test_with_counters_each_limit_is_named_and_no_healthy_kernel_is_blamed(name):
    kernels = kernels_of(call_of(name, WITH_COUNTERS))
    assert outcome(WITH_COUNTERS[name]["known"], kernels) in ("right", "healthy")
    assert kernels[0].limit


@pytest.mark.parametrize("name", [name for name in WITH_COUNTERS if name.startswith("demo")])
def test_with_counters_every_kernel_of_the_demo_has_a_limit(name):
    assert all(kernel.limit for kernel in kernels_of(call_of(name, WITH_COUNTERS)) if kernel.blocks)


@pytest.mark.parametrize(
    ("name", "is_done"),
    [
        ("copy", True),
        ("matmul, bfloat16", True),
        ("stride of 33", False),
        ("one lane of 32", False),
    ],
)
def test_only_useful_work_at_a_peak_is_done(name, is_done):
    kernel = kernels_of(call_of(name, WITH_COUNTERS))[0]
    assert (max(kernel.utilization.values()) > 0.85, kernel.is_done) == (True, is_done)


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("demo: matmul, 10000x500 by 500x200", "compute-bound"),
        (CONVOLUTION, "compute-bound"),
        ("softmax of four rows", "underfilled"),
        ("rereading 8 MB", "memory-bound"),
        ("one bank", None),
    ],
)
def test_the_verdict_follows_from_the_kernels(name, verdict):
    assert bound_of(kernels_of(name)) == verdict


def test_a_convolution_and_its_bias_add_are_judged_apart():
    product, bias, _ = kernels_of("convolution with a bias")
    assert (product.limit, product.is_done) == ("tensor-cores", True)
    assert (bias.operator, bias.limit) == ("the bias add of aten::convolution", None)
    assert bias.evidence["per_second"] == pytest.approx(4 * 64 * 256 * 54**2 / bias.time)


def test_tf32_is_not_advised_where_it_is_allowed_already():
    assert kernels_of(CONVOLUTION)[0].remedy.startswith("TF32 is allowed, but")
    assert kernels_of("float32 matmul")[0].remedy.startswith("Allow TF32")


def test_a_gain_is_capped_by_the_roofline_and_by_the_kernels_share():
    (norm,) = kernels_of("layer norm")
    assert norm.gain == pytest.approx(1 / norm.evidence["share"])
    kernels = kernels_of(CONVOLUTION)
    assert 1 < kernels[0].gain < sum(each.time for each in kernels) / kernels[1].time


def test_local_memory_is_the_kernels_own():
    """The second ran after the first, in a context that had grown its reserve for that one."""
    names = "an array for each thread", "one value for each thread"
    assert [kernels_of(name)[0].local_bytes for name in names] == [256 * 4, 0]


def test_kernels_that_differ_from_the_counted_call_get_no_operator():
    call = call_of("convolution with a bias")
    other = tuple(each._replace(blocks=2 * each.blocks) for each in call.trace.activities)
    kernels = kernels_of(replace(call, trace=replace(call.trace, activities=other)))
    assert {kernel.operator for kernel in kernels} == {None}


@pytest.mark.parametrize(
    ("name", "description"),
    [
        ("float32 matmul", "float32 matmul, no tensor cores"),
        ("matmul, bfloat16", "bfloat16 matmul, tensor cores"),
        ("matmul, float16", "float16 matmul, tensor cores"),
        ("matmul, float64", "float64 matmul, tensor cores"),
        ("convolution with a bias", "float16 convolution, tensor cores"),
        (CONVOLUTION, "float32 convolution, no tensor cores"),
        ("attention", "attention"),
        ("matrix by vector", "matrix by vector"),
        ("Triton matmul", None),
        ("add", None),
    ],
)
def test_cryptic_names_are_described(name, description):
    assert kernels_of(name)[0].description == description
