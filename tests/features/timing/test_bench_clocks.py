"""`bench` on a virtual clock, where every answer is known exactly."""

import itertools
import random

import pytest
from pytest import approx

import truelap
from tests.helpers import codes, words
from tests.virtual import EVENTS, LAUNCH, WAKE_UP
from truelap.measure.host_clock import sample_pipelined
from truelap.measure.workload import Workload
from truelap.system.nvml import Health


def test_four_clocks(gpu):
    timing = truelap.bench(lambda: (gpu.work(300e-6), gpu.launch(1e-3)))
    assert timing.host.median == approx(300e-6 + LAUNCH, rel=1e-3)
    assert timing.wall.median == approx(1.3e-3 + LAUNCH + WAKE_UP, rel=1e-3)
    assert timing.pipelined.median == approx(1e-3, rel=1e-3)
    assert timing.device.median == approx(1e-3)
    assert (timing.verdict, timing.findings, timing.hardware) == ("device-bound", (), "Virtual A")


def test_one_slow_single_call_does_not_make_pipelined_time_vanish(gpu):
    workload = Workload(gpu.launch, (0.05,), backend=gpu)
    assert min(sample_pipelined(workload, [0.25], calls=2, limit=1)) > 0.03


def test_host_time_moves_wall_and_not_device(gpu):
    bare = truelap.bench(gpu.launch, 2e-6)
    late = truelap.bench(lambda: (gpu.work(50e-6), gpu.launch(2e-6)))
    assert late.device.median == approx(bare.device.median)
    assert late.wall.median - bare.wall.median == approx(50e-6)


def test_host_clocks_run_after_tracing_has_been_undone(gpu):
    assert truelap.bench(gpu.launch, 1e-6).host.median == approx(LAUNCH, rel=0.01)
    assert not gpu.attached


def test_a_tracer_that_has_to_stay_is_named(gpu):
    gpu.detach = lambda: "another profiler has used it"
    timing = truelap.bench(gpu.launch, 1e-6)
    assert "CUPTI still attached" in timing.methods["host"]
    assert "still attached" in words(timing)


def test_first_call_stands_apart_and_is_not_charged_for_earlier_work(gpu):
    calls = itertools.count()
    gpu.launch(7.0)
    timing = truelap.bench(lambda: gpu.launch(1e-4 if next(calls) else 3.0))
    assert timing.first_call == approx(3.0, rel=1e-3)
    assert max(timing.wall.samples) < 2e-4
    assert len(timing.wall.samples) >= 20


def test_overlapping_streams_count_once(gpu):
    timing = truelap.bench(lambda: [gpu.launch(1e-3, stream=s) for s in (1, 2)])
    assert timing.device.median == approx(1e-3, rel=0.01)
    assert sorted(k.stream for k in timing.kernels) == [1, 2]


def test_kernel_table_is_for_one_call_and_longest_first(gpu):
    def fn():
        for _ in range(3):
            gpu.launch(10e-6, "_Z5smallPf")
        gpu.launch(100e-6, "big")

    rows = [(k.name, k.count, k.time) for k in truelap.bench(fn).kernels]
    assert rows == [("big", 1, approx(100e-6)), ("small", 3, approx(30e-6))]


def test_each_gpu_has_its_own_device_time(gpu):
    def fn():
        gpu.launch(1e-3)
        gpu.launch(3e-3, device="cuda:1")

    timing = truelap.bench(fn)
    medians = {name: time.median for name, time in timing.devices.items()}
    assert medians == {"cuda:0": approx(1e-3), "cuda:1": approx(3e-3)}
    assert timing.device.median == approx(3e-3)
    assert "cuda:1" in str(timing)
    named = truelap.bench(fn, device="cuda:0")
    assert (named.device.median, named.wall.median) == approx((1e-3, 3e-3), rel=0.01)


def test_naming_a_gpu_that_the_call_does_not_use(gpu):
    timing = truelap.bench(gpu.launch, 1e-3, device=1)
    assert timing.device is None
    assert timing.methods["device"] == "the call ran on cuda:0, not on cuda:1"
    assert timing.wall.median > 1e-3


@pytest.mark.slow
def test_cpu_code_beside_a_gpu_is_not_charged_for_waiting(gpu):
    timing = truelap.bench(gpu.work, 40e-9)
    assert timing.wall.median == approx(40e-9, rel=0.01)
    assert (timing.device, timing.verdict) == (None, "cpu")
    assert "not measured: the call did no GPU work" in str(timing)


def test_setup_alternates_with_calls_outside_every_clock(gpu):
    order = []

    def setup():
        order.append("setup")
        gpu.work(2e-3)
        gpu.launch(1e-3, stream=4)
        return (1e-4,)

    timing = truelap.bench(lambda t: (order.append("call"), gpu.launch(t)), setup=setup)
    assert order == ["setup", "call"] * (len(order) // 2)
    for clock in (timing.wall, timing.pipelined, timing.device):
        assert clock.median == approx(1e-4, rel=0.1)
    assert timing.first_call == approx(1e-4, rel=0.1)
    assert timing.findings == ()


def test_cold_cache_is_flushed_before_every_call(gpu):
    seen = []
    timing = truelap.bench(lambda: (seen.append(gpu.flushes), gpu.launch(1e-5)), cache="cold")
    assert seen == list(range(1, len(seen) + 1))
    assert timing.wall.median == approx(1e-5 + LAUNCH + WAKE_UP, rel=0.01)
    assert timing.cache == "cold"


@pytest.mark.parametrize(
    ("verdict", "code"),
    [
        ("device-bound", lambda g: g.launch(1e-3)),
        ("transfer-bound", lambda g: g.launch(1e-3, kind="transfer")),
        ("launch-bound", lambda g: [g.launch(1e-6) for _ in range(50)]),
        ("host-bound", lambda g: (g.work(5e-3), g.launch(1e-5))),
        ("sync-bound", lambda g: (g.launch(1e-3), g.synchronize(), g.work(1e-3))),
    ],
)
def test_verdicts(gpu, verdict, code):
    timing = truelap.bench(code, gpu)
    assert timing.verdict == verdict
    assert f"\n{verdict.capitalize()}: " in str(timing)


@pytest.mark.parametrize("period", [4, 80])
def test_gpu_work_on_some_calls_only(gpu, period):
    calls = itertools.count(1)
    timing = truelap.bench(lambda: gpu.work(1e-6) if next(calls) % period else gpu.launch(2e-3))
    assert timing.device.mean == approx(2e-3 / period, rel=0.3)
    assert timing.verdict == "device-bound"
    assert "(on average)" in str(timing)


def test_a_cost_that_comes_now_and_then_counts_towards_throughput(cpu):
    calls = itertools.count(1)
    timing = truelap.bench(lambda: cpu.work(1e-4 if next(calls) % 10 else 1e-2))
    assert (timing.wall.median, timing.pipelined.median) == approx((1e-4, 1.09e-3), rel=0.2)
    assert str(timing).endswith("on average.")


class TestWarmupAndBudget:
    def test_falling_times_extend_the_warm_up(self, cpu):
        timing = truelap.bench(lambda: cpu.work(1e-4 * (1 + 3 * 0.5 ** (cpu.clock[0] / 0.025))))
        assert timing.wall.median == approx(1e-4, rel=0.02)
        assert max(timing.warmup) > 3e-4
        assert timing.findings == ()

    def test_a_slow_phase_that_ends_during_sampling_is_set_aside(self, cpu):
        timing = truelap.bench(lambda: cpu.work(2e-3 if cpu.clock[0] < 0.16 else 1e-3))
        assert (timing.wall.low, timing.wall.high) == approx((1e-3, 1e-3), rel=0.01)
        assert timing.findings == ()

    def test_a_rising_clock_extends_the_warm_up(self, gpu):
        def fn():
            gpu.mhz = min(2000, 300 + int(gpu.clock[0] * 50_000))
            gpu.launch(50e-6)

        assert sum(truelap.bench(fn).warmup) > 0.03

    def test_compiling_again_on_later_calls_does_not_use_up_the_samples(self, gpu):
        calls = itertools.count()

        def fn():
            if next(calls) < 3:
                gpu.counts["compiling"] += 1
                gpu.work(4.0)
            gpu.launch(1e-4)

        timing = truelap.bench(fn)
        assert max(timing.wall.samples) < 2e-4
        assert len(timing.wall.samples) >= 20
        assert timing.findings == ()

    @pytest.mark.parametrize("call", [1e-6, 1e-4, 1e-2, 5e-2])
    @pytest.mark.parametrize("budget", [0.5, 3])
    def test_the_budget_is_kept(self, gpu, call, budget):
        noise = random.Random(0)
        timing = truelap.bench(lambda: gpu.launch(call * noise.uniform(0.9, 1.1)), budget=budget)
        assert gpu.clock[0] - timing.first_call < 1.1 * budget

    def test_a_call_that_is_tiny_as_a_rule_does_not_overrun_in_batches(self, cpu):
        calls = itertools.count(1)
        truelap.bench(lambda: cpu.work(1e-7 if next(calls) % 5 else 0.02))
        assert cpu.clock[0] < 1.1

    def test_quick_kernels_need_little_of_the_budget(self, gpu):
        truelap.bench(gpu.launch, 100e-6)
        assert gpu.clock[0] < 0.025

    def test_noise_gets_more_samples(self, cpu):
        noise = random.Random(0)
        quiet = truelap.bench(cpu.work, 8e-3)
        noisy = truelap.bench(lambda: cpu.work(8e-3 * noise.uniform(0.5, 1.5)))
        assert len(noisy.wall.samples) > 2 * len(quiet.wall.samples)

    @pytest.mark.parametrize("budget", [0, 1])
    def test_a_call_slower_than_the_budget(self, gpu, budget):
        timing = truelap.bench(lambda: (gpu.work(2.0), gpu.launch(3.0)), budget=budget)
        figures = timing.wall.median, timing.pipelined.median, timing.device.median
        assert figures == approx((5.0, 3.0, 3.0), rel=1e-3)
        assert codes(timing) == {"few-samples"}
        assert "few samples" in str(timing)
        assert gpu.clock[0] < 6 * 5.0

    def test_a_chosen_warm_up(self, cpu):
        assert sum(truelap.bench(cpu.work, 1e-3, warmup=2).warmup) == approx(2, rel=0.01)
        assert truelap.bench(cpu.work, 1e-3, warmup=0).warmup == ()


class TestFindings:
    def test_side_stream_unless_joined(self, gpu):
        loose = truelap.bench(lambda: gpu.launch(5e-3, stream=3))
        joined = truelap.bench(lambda: (gpu.launch(5e-3, stream=3), gpu.join(3)))
        assert (loose.wall.median, loose.device.median) == approx((5e-3, 5e-3), rel=0.01)
        assert (codes(loose), codes(joined)) == ({"side-stream"}, set())

    def test_synchronizes(self, gpu):
        timing = truelap.bench(lambda: [(gpu.launch(1e-4), gpu.synchronize()) for _ in range(2)])
        assert codes(timing) == {"synchronizes"}
        assert "2 times" in timing.findings[0].message

    @pytest.mark.parametrize(("start", "growth"), [(1e-3, 2e-5), (1e-7, 5e-9)])
    def test_ever_slower_calls_are_not_steady(self, cpu, start, growth):
        calls = itertools.count()
        timing = truelap.bench(lambda: cpu.work(start + growth * next(calls)))
        assert codes(timing) == {"not-steady"}
        assert "rose" in timing.findings[0].message

    def test_a_host_that_changes_speed_widens_the_interval_without_blame(self, cpu):
        def fn():
            cpu.slowness = 1 + 3 * cpu.clock[0]
            cpu.work(1e-2)

        timing = truelap.bench(fn)
        assert timing.findings == ()
        assert timing.wall.high > 1.2 * timing.wall.low

    def test_endless_allocation_is_not_steady(self, gpu):
        def leaks():
            gpu.counts["allocating"] += 1
            gpu.launch(1e-3)

        assert "still allocating" in truelap.bench(leaks).findings[0].message

    def test_passes_that_contradict_each_other_are_not_steady(self, gpu):
        timing = truelap.bench(lambda: gpu.launch(2e-3 if gpu.tracing else 1e-3))
        assert codes(timing) == {"not-steady", "slower-when-traced"}

    @pytest.mark.parametrize(("traced", "flagged"), [(285e-6, True), (250e-6, False)])
    def test_a_kernel_that_tracing_slows_is_flagged_though_wall_time_hides_it(
        self, gpu, traced, flagged
    ):
        def fn():
            gpu.work(60e-6)
            gpu.launch(traced if gpu.tracing else 235e-6)

        timing = truelap.bench(fn)
        assert codes(timing) == ({"slower-when-traced"} if flagged else set())
        assert ("285 µs (read too high)" in words(timing)) == flagged

    def test_calls_that_overlap_on_streams_are_not_blamed_on_tracing(self, gpu):
        streams = itertools.cycle(range(1, 5))
        timing = truelap.bench(lambda: gpu.launch(1e-3, stream=next(streams)))
        assert timing.pipelined.high < timing.device.low / 2
        assert codes(timing) == {"side-stream"}

    def test_uneven_work_is_not_blamed_on_tracing(self, gpu):
        lengths = itertools.cycle([1e-3, 1e-3, 1e-3, 1e-5])
        timing = truelap.bench(lambda: gpu.launch(next(lengths)))
        assert timing.pipelined.median < 0.9 * timing.device.median
        assert "slower-when-traced" not in codes(timing)

    def test_noise_alone_is_rarely_called_unsteady(self, cpu):
        noise = random.Random(1)
        runs = [
            truelap.bench(lambda: cpu.work(0.02 * noise.lognormvariate(0, 0.3))) for _ in range(200)
        ]
        assert sum(bool(run.findings) for run in runs) <= 6

    @pytest.mark.parametrize(
        ("health", "expected"),
        [
            (Health(1450, 1980, ("power cap",), 0), {"throttled"}),
            (Health(1980, 1980, ("power cap",), 0), set()),
            (Health(345, 1980, (), 0), set()),
            (Health(1980, 1980, (), 2), {"shared-device"}),
            (Health(), set()),
        ],
    )
    def test_health_of_the_gpu_in_use_only(self, gpu, health, expected):
        gpu.state = {"cuda:0": health, "cuda:1": Health(500, 1980, ("power cap",), 5)}
        assert codes(truelap.bench(gpu.launch, 1e-4)) == expected


def test_a_power_cap_is_not_blamed_on_code_that_leaves_the_gpu_idle(gpu):
    for reason, expected in (("power cap", set()), ("hardware slowdown", {"throttled"})):
        gpu.state = {"cuda:0": Health(1450, 1980, (reason,), 0)}
        assert codes(truelap.bench(gpu.launch, 1e-6)) == expected


class TestFallback:
    @pytest.fixture(autouse=True)
    def _untraceable(self, gpu):
        gpu.traceable = False

    def test_events_leave_out_host_delays(self, gpu):
        timing = truelap.bench(lambda: (gpu.launch(2e-5), gpu.work(3e-4), gpu.launch(2e-5)))
        assert timing.device.median == approx(4e-5 + EVENTS)
        assert codes(timing) == {"tracing-unavailable"}
        assert "events" in timing.methods["device"]

    @pytest.mark.parametrize(
        ("code", "reason", "also"),
        [
            (lambda g: (g.launch(1e-4), g.synchronize()), "host's delays", {"synchronizes"}),
            (lambda g: (g.launch(1e-5), g.launch(5e-3, stream=1)), "another", {"side-stream"}),
            (lambda g: (g.launch(1e-6), g.launch(12e-5, stream=1)), "than the wall clock", set()),
            (lambda g: g.work(1e-4), "no work", set()),
        ],
    )
    def test_what_events_would_get_wrong_is_not_measured(self, gpu, code, reason, also):
        timing = truelap.bench(code, gpu)
        assert (timing.device, timing.verdict) == (None, "unknown")
        assert reason in timing.methods["device"]
        assert codes(timing) == {"tracing-unavailable", *also}


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_exception_at_any_call_comes_through_with_tracing_off(gpu, kind):
    def fail_at(when, calls):
        gpu.launch(0.02)
        if next(calls) == when:
            raise error

    error, counted = kind(), itertools.count()
    truelap.bench(fail_at, -1, counted)
    for when in range(next(counted) - 1):
        with pytest.raises(kind) as caught:
            truelap.bench(fail_at, when, itertools.count())
        assert caught.value is error
        assert error.__context__ is None
        assert (gpu.tracing, gpu.attached) == (False, False)


def test_the_timeline_shows_a_calls_work_gaps_and_waits(gpu):
    def fn():
        gpu.launch(1e-3, "first")
        gpu.synchronize()
        gpu.work(2e-3)
        gpu.launch(3e-3, "second", stream=5)

    tracks = {
        track.name: [(name, round(1e3 * start), round(1e3 * end)) for name, start, end in track]
        for track in truelap.bench(fn).timeline.tracks
    }
    assert tracks == {
        "host": [("the call", 0, 3)],
        "host waits": [("waiting for the GPU", 0, 1)],
        "cuda:0 stream 0": [("first", 0, 1)],
        "cuda:0 stream 5": [("second", 3, 6)],
    }


def test_a_timeline_has_a_limit_and_says_so(gpu):
    timeline = truelap.bench(lambda: [gpu.launch(1e-6) for _ in range(4321)], budget=0).timeline
    assert (len(timeline.tracks[1].starts), "4,321 launches" in timeline.method) == (4000, True)
