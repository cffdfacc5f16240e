"""Limits that only hardware counters show, on figures from real GPUs.

`sample-counters.csv` has figures that NVIDIA measured on an RTX A4500, for the three pairs of
sample kernels in Nsight Compute 2026.1. Where its reports lack a metric, the figure is worked out
from others: the requested bytes from the ideal sectors, and instructions from the opcodes.
"""

import csv
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ROOT
from tests.virtual import EACH_MULTIPROCESSOR, counters
from truelap.backends.cuda import metrics
from truelap.features.kernels.advice import remedy
from truelap.features.kernels.counter_rules import diagnose
from truelap.features.kernels.rules import LaunchFigures, OperatorRates
from truelap.trace.model import Activity
from truelap.trace.occupancy import Multiprocessors, residency

ROWS = list(csv.DictReader((ROOT / "tests/data/sample-counters.csv").read_text().splitlines()))
GPU = Multiprocessors(132, **EACH_MULTIPROCESSOR)
LIBRARYS = "void at::native::elementwise_kernel<128, 2>(int)"


def sample(name):
    return metrics.counters_from({row["metric"]: float(row[name]) for row in ROWS})


def judged(figures, name="own", threads=256, shared_bytes=0):
    shape = figures.blocks, threads, 32, shared_bytes
    resident = residency(Activity("kernel", name, "cuda:0", 0, 0, 1, 0, *shape), GPU)
    launch = LaunchFigures(name, figures.seconds, *shape[:3], 0, resident, OperatorRates())
    return diagnose(launch, figures, GPU)


@pytest.mark.parametrize(
    ("name", "limit", "is_done"),
    [
        ("transposeCoalesced", "bank-conflicts", False),
        ("transposeNoBankConflicts", "dram-bandwidth", True),
        # Its accesses are uncoalesced, but the caches absorb that: mending them gained 0.1%.
        ("addConstDouble3", "dram-bandwidth", True),
        ("addConstDouble", "dram-bandwidth", True),
        ("sobelDouble", "fp64-pipe", True),
        ("sobelFloat", "instruction-issue", False),
    ],
)
def test_nvidias_samples(name, limit, is_done):
    found = judged(sample(name))
    assert (found.limit, found.is_done) == (limit, is_done)


@pytest.mark.parametrize(
    ("shares", "more", "limit"),
    [  # Triton's matmuls on an H100: with large tiles, in plain float32, and with tiny tiles
        ({"l2-bandwidth": 0.83, "tensor-cores": 0.76, "l1-bandwidth": 0.63}, {}, "tensor-cores"),
        (
            {"instruction-issue": 0.77, "shared-memory-bandwidth": 0.68, "fp32-pipe": 0.67},
            {},
            "fp32-pipe",
        ),
        (
            {"l1-bandwidth": 0.82, "shared-memory-bandwidth": 0.72},
            {"shared_wavefronts": 1e8, "bank_conflicts": 0.35e8},
            "shared-memory-bandwidth",
        ),
        ({"l1-bandwidth": 0.6, "fp32-pipe": 0.45}, {}, "l1-bandwidth"),
        ({"fp32-pipe": 0.02}, {"evenness": 0.03}, "uneven-blocks"),
        ({"l2-bandwidth": 0.13}, {"host_sectors": 1e6, "global_sectors": 1e6}, "host-memory"),
        ({"l2-bandwidth": 0.13}, {"host_sectors": 1e3, "global_sectors": 1e3}, "latency"),
    ],
)
def test_the_busiest_unit_is_not_always_the_limit(shares, more, limit):
    found = judged(counters(1e-3, shares, **more))
    assert (found.limit, bool(remedy(found, "own"))) == (limit, True)


def test_what_the_replay_itself_moves_to_the_host_is_not_the_kernels():
    short = counters(10e-6, {"l2-bandwidth": 0.6}, host_sectors=39e3, global_sectors=1e5)
    assert judged(short).limit == "l2-bandwidth"


@pytest.mark.parametrize(
    ("slow", "mended"),
    [("transposeCoalesced", "transposeNoBankConflicts"), ("addConstDouble3", "addConstDouble")],
)
def test_the_most_gain_is_a_little_above_the_real_one(slow, mended):
    real = sample(slow).seconds / sample(mended).seconds
    assert real <= 1 / judged(sample(slow)).least_share < 1.15 * real


# From an H200: the times, the shares of DRAM, L1 and the busy pipe, and the one count that gives
# each fault away. The other counts follow from the kernels' source.
PLANTED = {
    "dram-bandwidth": counters(
        126e-6,
        {"dram-bandwidth": 0.88, "l1-bandwidth": 0.29, "instruction-issue": 0.16},
        dram_bytes=2**29,
        requested_bytes=2**29,
        global_requests=2**20,
        global_sectors=2**24,
    ),
    "uncoalesced": counters(
        1184e-6,
        {"dram-bandwidth": 0.81, "l1-bandwidth": 0.14},
        dram_bytes=4.6e9,
        requested_bytes=2**29,
        global_requests=2**22,
        global_sectors=36 * 2**21,
    ),
    "bank-conflicts": counters(
        536e-6,
        {"l1-bandwidth": 0.97, "shared-memory-bandwidth": 0.97},
        bank_conflicts=130e6,
        shared_wavefronts=135e6,
    ),
    "fp32-pipe": counters(286e-6, {"instruction-issue": 0.97, "fp32-pipe": 0.91}),
    "few-blocks": counters(95e-6, {"instruction-issue": 0.06}, blocks=8),
    "accidental-float64": counters(
        555e-6,
        {"special-function-pipe": 0.93, "fp64-pipe": 0.23},
        conversions=2e9,
        float64_instructions=1e9,
    ),
    "local-memory": counters(
        3850e-6,
        {"dram-bandwidth": 0.29, "l1-bandwidth": 0.16},
        dram_bytes=5.4e9,
        requested_bytes=2**22,
        global_requests=2**15,
        global_sectors=2**17,
        local_sectors=2 * 53e6,
    ),
    "divergence": counters(154e-6, {"instruction-issue": 0.95}, active_lanes=1.1),
    "atomics": counters(1844e-6, {}, atomic_sectors=1.6e6, l2_sectors=1.9e6),
    "tensor-cores": counters(
        177e-6, {"tensor-cores": 0.91, "dram-bandwidth": 0.15, "l1-bandwidth": 0.7}, occupancy=0.15
    ),
}


@pytest.mark.parametrize("limit", PLANTED)
def test_planted_limits(limit):
    found = judged(PLANTED[limit])
    is_a_ceiling = limit in ("dram-bandwidth", "fp32-pipe", "tensor-cores")
    assert (found.limit, found.is_done) == (limit, is_a_ceiling)


@pytest.mark.parametrize(
    ("fault", "limit"),
    [
        ("uncoalesced", "uncoalesced"),
        ("atomics", "atomics"),
        ("bank-conflicts", "shared-memory-bandwidth"),
        ("local-memory", "latency"),
    ],
)
def test_a_library_is_blamed_only_for_what_its_caller_can_mend(fault, limit):
    found = judged(PLANTED[fault], LIBRARYS)
    assert (found.limit, found.is_done) == (limit, False)


def test_a_librarys_wasted_work_is_not_called_done():
    found = judged(replace(PLANTED["fp32-pipe"], active_lanes=2), LIBRARYS)
    assert (found.limit, found.is_done) == ("fp32-pipe", False)


def test_a_small_block_is_not_taken_for_divergence():
    assert judged(replace(PLANTED["fp32-pipe"], active_lanes=8), threads=8).limit == "partial-warps"


@pytest.mark.parametrize(
    "harmless",
    [
        {"global_requests": 1e6, "global_sectors": 1e6, "requested_bytes": 4e6},  # broadcasts
        {"atomic_sectors": 4000, "l2_sectors": 5000},  # one for each block
        {"bank_conflicts": 900, "shared_wavefronts": 1000},
        {"active_lanes": 4},
    ],
)
def test_a_fault_that_cannot_explain_the_time_is_not_named(harmless):
    assert judged(counters(1e-3, {"l1-bandwidth": 0.2}, **harmless)).limit == "latency"


@pytest.mark.parametrize("share", [0.6, 0.9])
@pytest.mark.parametrize("unit", ["dram-bandwidth", "l2-bandwidth", "special-function-pipe"])
@pytest.mark.parametrize(
    "little",
    [
        {"global_requests": 1e4, "global_sectors": 32e4, "requested_bytes": 128e4},
        {"local_sectors": 5000},
        {"local_sectors": 1e7, "shared_wavefronts": 6e7},
        {"conversions": 2e6, "float64_instructions": 1e6},
    ],
)
def test_a_little_waste_beside_much_other_work_is_not_blamed(little, unit, share):
    found = judged(counters(1e-3, {unit: share}, dram_bytes=3e9, **little))
    assert (found.limit, found.is_done) == (unit, (unit, share) == ("dram-bandwidth", 0.9))


@pytest.mark.parametrize(("l2", "limit"), [(0.5, "dram-bandwidth"), (0.75, "uncoalesced")])
def test_waste_in_the_caches_counts_only_if_they_are_about_as_busy_as_dram(l2, limit):
    absorbed = sample("addConstDouble3")
    shares = dict(absorbed.utilization) | {"dram-bandwidth": 0.79, "l2-bandwidth": l2}
    assert judged(replace(absorbed, utilization=shares)).limit == limit


def test_flops_are_those_of_the_busiest_pipe():
    tensor = {"sm__ops_path_tensor_src_fp16.sum": 1e9, metrics.PERCENT_OF_PEAK["tensor-cores"]: 70}
    values = dict.fromkeys(metrics.REQUIRED, 45.0)
    assert metrics.counters_from(values).flops == {"float32": 4 * 45}
    assert metrics.counters_from(values | tensor).flops == {"float16": 1e9}
    halves = {"smsp__sass_thread_inst_executed_op_hfma_pred_on.sum": 1e9}
    assert metrics.counters_from(values | halves).flops is None


def test_low_occupancy_is_a_fault_only_if_nothing_is_busy():
    slow, fast = (counters(1e-3, {"tensor-cores": share}) for share in (0.2, 0.7))
    limits = [judged(each, shared_bytes=200_000).limit for each in (slow, fast)]
    assert limits == ["low-occupancy", "tensor-cores"]


@given(
    st.fixed_dictionaries(
        {
            name: st.floats(0, 100) if "pct" in name or "ratio" in name else st.integers(0, 10**9)
            for name in metrics.REQUIRED
        }
    ),
    st.sampled_from(["own", LIBRARYS]),
)
def test_any_counters_give_a_limit_with_a_remedy(values, name):
    figures = metrics.counters_from(values)
    found = judged(replace(figures, blocks=figures.blocks + 1), name)
    assert remedy(found, name).endswith(".")
    assert 0 <= (found.least_share or 0) <= 1


def test_a_counter_that_was_missed_spoils_the_launch():
    values = dict.fromkeys(metrics.REQUIRED, 1.0)
    assert metrics.counters_from(values).blocks == 1
    assert metrics.counters_from(values | {"dram__bytes.sum": float("nan")}) is None
