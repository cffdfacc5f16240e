"""`explain`, `flops`, `nbytes` and `sustain`, on a virtual GPU with known ceilings."""

import inspect
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx

import truelap
from tests.helpers import codes
from tests.virtual import L2_BYTES
from truelap.core import log
from truelap.system.environment import FLOAT16_SUMS, Ceilings
from truelap.system.nvml import Health
from truelap.trace.model import TO_HOST

HALF, SINGLE = np.zeros(1, "f2"), np.zeros(1, "f4")
SMALL, LARGE = np.empty(L2_BYTES // 4, "u1"), np.empty(4 * L2_BYTES, "u1")


def flat(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize(
    ("data", "counts", "verdict", "ceiling"),
    [
        (SINGLE, {"flops": 8e9}, "compute-bound", "80% of its ceiling (float32)"),
        (SINGLE, {"flops": 8e10}, "compute-bound", "80% of its ceiling (tf32)"),
        (HALF, {"flops": 8e9}, "device-bound", "4% of 200 TFLOP/s (float16)"),
        ([SINGLE, HALF], {"flops": 8e9}, "device-bound", "(float16)"),
        (None, {"flops": 8e9}, "device-bound", "(fastest dtype)"),
        (np.zeros(1), {"flops": 8e9}, "device-bound", "there is none for float64"),
        (LARGE, {"nbytes": 9e8}, "memory-bound", "90% of its ceiling (GPU memory)"),
        (SMALL, {"nbytes": 9e8}, "device-bound", "30% of 3 TB/s (L2 cache)"),
        (SMALL, {"nbytes": 2.4e9}, "memory-bound", "80% of its ceiling (L2 cache)"),
        (SINGLE, {"flops": 6e9, "nbytes": 2.7e9}, "memory-bound", "90% of its ceiling"),
    ],
)
def test_rates_meet_the_ceiling_that_applies(gpu, data, counts, verdict, ceiling):
    timing = truelap.bench(lambda _: gpu.launch(1e-3), data, **counts)
    assert (timing.verdict, timing.findings) == (verdict, ())
    assert ceiling in flat(timing)


@pytest.mark.parametrize(
    ("flops", "name", "share"),
    [(9e10, "float16", 0.9), (1.8e11, FLOAT16_SUMS, 0.9), (4e11, FLOAT16_SUMS, 2)],
)
def test_float16_sums_explain_a_rate_that_float32_sums_cannot(gpu, flops, name, share):
    rates = {"float32": 1e13, "float16": 1e14, FLOAT16_SUMS: 2e14}
    gpu.ceilings = lambda device: Ceilings(rates, memory=1e12, l2=3e12)
    timing = truelap.bench(lambda _: gpu.launch(1e-3), HALF, flops=flops)
    compute = timing.roofline.compute
    assert (compute.ceiling_name, compute.share) == (name, pytest.approx(share, rel=0.01))
    assert ("above-ceiling" in codes(timing)) == (share > 1)


@pytest.mark.parametrize("counts", [{"flops": 2e10}, {"nbytes": 2e9}])
def test_a_rate_above_the_ceiling_is_a_finding_and_no_verdict(gpu, counts):
    timing = truelap.bench(lambda *_: gpu.launch(1e-3, "sgemm"), SINGLE, LARGE, **counts)
    assert (timing.verdict, codes(timing)) == ("device-bound", {"above-ceiling"})
    assert "2.0x" in timing.findings[0].message


def test_many_small_kernels_may_beat_memory_through_l2(gpu):
    timing = truelap.bench(lambda _: [gpu.launch(1e-5) for _ in range(100)], LARGE, nbytes=2e9)
    assert (timing.verdict, timing.findings) == ("memory-bound", ())


@pytest.mark.parametrize(("streams", "verdict"), [(1, "underfilled"), (4, "device-bound")])
def test_small_grids_underfill_unless_they_overlap(gpu, streams, verdict):
    def fn():
        for stream in range(streams):
            gpu.launch(1e-3, stream=stream, blocks=20)

    timing = truelap.bench(fn, explain=True)
    assert (timing.verdict, timing.roofline.fill) == (verdict, approx(0.2 * streams, rel=0.03))
    assert "give flops or nbytes" in flat(timing)


def test_copies_to_the_host_occupy_no_multiprocessors(gpu):
    def fn():
        gpu.launch(1e-3, blocks=20)
        gpu.launch(8e-4, kind="transfer")

    assert truelap.bench(fn, explain=True).roofline.fill == approx(0.2)


def test_plain_bench_explains_nothing(gpu):
    gpu.ceilings = None
    timing = truelap.bench(lambda: gpu.launch(1e-3, blocks=1))
    assert (timing.verdict, timing.roofline, timing.memory) == ("device-bound", None, None)


def test_no_roofline_without_one_gpus_time(gpu):
    both = truelap.bench(lambda: [gpu.launch(1e-3, device=d) for d in gpu.gpus()], flops=1)
    gpu.traceable = False
    untimed = truelap.bench(lambda: (gpu.launch(1e-3), gpu.synchronize()), flops=1, explain=True)
    assert (both.roofline, untimed.roofline) == (None, None)
    assert "not measured: the call uses several GPUs" in flat(both)


def adds(gpu, count, seconds=1e-6):
    for _ in range(count):
        gpu.launch(seconds)


def blocking_copy(gpu):
    gpu.launch(2e-6, TO_HOST, kind="transfer")
    gpu.wait()
    gpu.synchronize()


@pytest.mark.parametrize(
    ("verdict", "code"),
    [
        ("host-bound", lambda g: (g.work(3e-3), adds(g, 100))),
        ("host-bound", lambda g: (adds(g, 1), g.synchronize(), g.work(3e-3))),
        ("launch-bound", lambda g: (adds(g, 200, 2e-6), g.synchronize())),
        ("sync-bound", lambda g: [(adds(g, 2), g.synchronize()) for _ in range(20)]),
        ("sync-bound", lambda g: (g.launch(1e-3), blocking_copy(g), g.work(1e-3))),
        ("device-bound", lambda g: (g.launch(1e-3), g.synchronize())),
    ],
)
def test_verdicts_that_counting_launches_would_get_wrong(gpu, verdict, code):
    assert truelap.bench(code, gpu).verdict == verdict


def test_the_waiting_lines_are_named_and_a_tracer_is_put_back(gpu):
    first = inspect.currentframe().f_lineno

    def fn():
        for _ in range(2):
            gpu.launch(1e-4)
            wait()
        gpu.launch(1e-4)
        wait()

    # The virtual GPU's own code stands in for a framework's.
    framework = {"gpu": gpu}
    source = "def wait(): t = gpu.clock[0]; gpu.clock[0] += 1e-4; gpu.note_wait(t)"
    exec(compile(source, np.__file__, "exec"), framework)
    wait, before = framework["wait"], sys.gettrace()
    (finding,) = truelap.bench(fn).findings
    here = "at test_explain.py"
    assert f"2 {here}:{first + 5} `wait()`, 1 {here}:{first + 7} `wait()`." in finding.message
    assert sys.gettrace() is before


def test_a_line_of_the_users_is_not_repeated_for_each_wait_in_a_library(gpu):
    library, wait = {"gpu": gpu}, "; t = gpu.clock[0]; gpu.clock[0] += 1; gpu.note_wait(t)"
    source = f"def run():\n gpu.launch(1e-4){wait}\n gpu.launch(1e-4){wait}"
    exec(compile(source, pytest.__file__, "exec"), library)
    finding = truelap.bench(lambda: library["run"](), budget=99).findings[-1]
    assert (finding.message.count("test_explain"), finding.message.count("__init__")) == (1, 2)


@pytest.mark.parametrize(("call", "count"), [("cudaMalloc", 1), ("cudaMallocAsync", 0)])
def test_allocations_from_the_driver(gpu, call, count):
    timing = truelap.bench(lambda: (gpu.api_calls.append(call), gpu.launch(1e-3)), explain=True)
    assert (timing.memory.driver_allocations, timing.memory.peak) == (count, None)
    assert codes(timing) == ({"allocates"} if count else set())
    assert not gpu.attached


def test_a_graph_that_cannot_be_had_says_why(gpu):
    timing = truelap.bench(adds, gpu, 50, explain=True)
    assert (timing.verdict, timing.graph) == ("launch-bound", None)
    assert "as a graph not measured: only PyTorch code" in flat(timing)


class TestSustain:
    @pytest.fixture
    def heating(self, gpu):
        """Slows by a quarter after 0.2 s without a rest."""
        state = SimpleNamespace(since=0.0, last=0.0)

        def fn():
            now = gpu.clock[0]
            state.since, state.last = now if now - state.last > 0.1 else state.since, now
            hot = now - state.since > 0.2
            gpu.state = {"cuda:0": Health(1600 if hot else 2000, 2000, ("power cap",) * hot)}
            gpu.launch(1.25e-3 if hot else 1e-3)

        return fn

    def test_burst_beside_sustained(self, heating, tmp_path):
        timing = truelap.bench(heating, sustain=3)
        burst, sustained = timing.burst, timing.sustained
        assert (burst.time.median, sustained.time.median) == approx((1e-3, 1.25e-3), rel=0.01)
        assert (burst.clock_mhz, burst.throttle_reasons, burst.watts) == (2000, (), None)
        assert (sustained.clock_mhz, sustained.throttle_reasons) == (1600, ("power cap",))
        assert sustained.joules == approx(300 * 1.25e-3, rel=0.01)
        assert "375 mJ a call" in str(timing)
        timing.save(tmp_path / "t.json")
        assert truelap.load(tmp_path / "t.json") == [timing]

    @pytest.mark.parametrize(
        ("options", "why"),
        [({"sustain": 0.5}, "reading lags"), ({"sustain": 3, "setup": tuple}, "setup")],
    )
    def test_power_that_would_be_wrong_is_not_given(self, heating, options, why):
        timing = truelap.bench(heating, **options)
        assert (timing.sustained.watts, timing.sustained.joules) == (None, None)
        assert why in timing.methods["sustained"]


@pytest.mark.parametrize(
    "option",
    [
        {"sustain": 0},
        {"sustain": "2s"},
        {"threads": 0},
        {"threads": 2.5},
        {"flops": -1},
        {"nbytes": float("nan")},
        {"explain": "no"},
    ],
    ids=str,
)
def test_bad_options_are_named_before_any_call(option):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(option))} must be"):
        truelap.bench(pytest.fail, **option)


def test_items_give_a_throughput(gpu):
    timing = truelap.bench(gpu.launch, 2e-3, items=64)
    assert timing.items_per_second == approx(32_000, rel=0.02)
    assert ("items/s" in flat(timing), truelap.bench(gpu.launch, 2e-3).items_per_second) == (
        True,
        None,
    )
    with pytest.raises(ValueError, match="items"):
        truelap.bench(gpu.launch, 2e-3, items=-1)


def test_a_long_call_is_made_only_a_few_times_and_shows_progress(gpu, monkeypatch, capsys):
    def generate():
        calls.append(1)
        for _ in range(2):
            gpu.work(1.4)
            gpu.launch(0.05)
            gpu.synchronize()

    calls = []
    monkeypatch.setattr(log, "time", SimpleNamespace(monotonic=gpu.now))
    truelap.bench(generate, explain=True, name="tokens")
    assert len(calls) <= 9  # one of them for hardware counters
    assert "truelap: 3 s into tokens, the next stage is: warming up" in capsys.readouterr().err
    truelap.bench(gpu.launch, 1e-3, explain=True)
    assert capsys.readouterr().err == ""
