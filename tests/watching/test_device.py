"""Loops on a virtual GPU."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import truelap
from tests.helpers import codes, words
from tests.trace.test_tensor_cores import FLOAT32, TF32
from tests.watching.planted import Model, Optimizer, loader
from truelap.backends.cuda.cupti_session import SESSION
from truelap.features.training import slow_lines
from truelap.features.training.result import Line
from truelap.results.export import to_csv
from truelap.watching.gpu import follower, windows
from truelap.watching.step_clock import StepClock


def watched(clock, forward, backward=0.0, fetch=0.0, after=bool, steps=40, every=1):
    def launch(seconds):
        return partial(clock.launch, seconds) if isinstance(seconds, float) else seconds

    model = Model(launch(forward), launch(backward))
    optimizer = Optimizer(model, launch(1e-3))
    with truelap.watch() as w:
        for i, x in enumerate(loader(steps, partial(clock.work, fetch)), 1):
            model(x).backward()
            if i % every == 0:
                optimizer.step()
            after()
    assert sum(w.result.phases.values()) == pytest.approx(w.result.step.mean)
    return w.result


def on_gpu(run):
    return {phase: round(time * 1e3, 2) for phase, time in run.device.phases.items() if time > 5e-5}


def test_gpu_time_goes_to_the_phase_that_queued_it(clock, probe):
    run = watched(clock, 20e-3, 9e-3, after=clock.synchronize)
    assert on_gpu(run) == {"forward": 20, "backward": 9, "optimizer": 1}
    assert run.device.waits["other"] == pytest.approx(30e-3, rel=0.01)
    assert (run.verdict, run.hardware, round(run.idle, 2)) == ("device-bound", "Virtual A", 0)
    assert (probe.waited, clock.attached) == (0, False)


def test_short_steps_are_read_together_and_none_is_lost(clock, probe, monkeypatch):
    rounds, write = [], follower.Follower.write_finished
    monkeypatch.setattr(
        follower.Follower, "write_finished", lambda self: rounds.append(write(self))
    )
    run = watched(clock, 1e-3, after=clock.synchronize, steps=200)
    assert (run.steps, run.step.mean) == (200, pytest.approx(2e-3, rel=0.02))
    assert len(rounds) < 20


def test_the_timeline_has_the_traced_steps_kernels_and_waits(clock, probe):
    run = watched(clock, 20e-3, 9e-3, fetch=5e-3, after=clock.synchronize)
    tracks = {track.name: list(track) for track in run.timeline.tracks}
    kernels, step = tracks["cuda:0 stream 0"], tracks["steps"][3]
    assert [round(1e3 * (span.end - span.start)) for span in kernels] == [20, 9, 1] * 3
    assert (kernels[0].start, kernels[2].end) == pytest.approx((step.start + 5e-3, step.end), 0.01)
    assert len(tracks["host waits"]) == 3


def test_a_host_that_runs_ahead_is_not_taken_at_its_word_nor_made_to_wait(clock, probe):
    run = watched(clock, 20e-3, 9e-3, fetch=2e-3)
    assert run.step.median == pytest.approx(30e-3, rel=0.01)
    assert (run.steps, run.verdict, probe.waited) == (40, "device-bound", 0)
    assert "runs ahead" in words(run)


def test_a_wait_every_ten_steps_makes_no_slow_step(clock, probe):
    steps = iter(range(1, 99))
    run = watched(clock, 19e-3, after=lambda: next(steps) % 10 or clock.synchronize())
    assert run.step.mean == pytest.approx(20e-3, rel=0.01)
    assert "slow steps" not in run.apart


def test_verdicts_and_their_gains(clock, probe):
    starved = watched(clock, 4e-3, fetch=20e-3)
    assert (starved.verdict, round(starved.gain), round(starved.idle, 2)) == ("data-bound", 4, 0.75)

    small = watched(clock, lambda: [clock.launch(1e-6) for _ in range(2000)])
    assert (small.verdict, small.device.launches) == ("launch-bound", 2002)
    assert small.step.mean == pytest.approx(10e-3, rel=0.01)  # and not as it is while tracing

    def take_turns():
        clock.launch(10e-3)
        clock.synchronize()
        clock.work(7e-3)

    assert watched(clock, take_turns).verdict == "sync-bound"
    assert watched(clock, 1e-3, after=partial(clock.work, 0.02)).verdict == "host-bound"
    copying = watched(clock, 1e-3, after=partial(clock.launch, 0.02, kind="transfer"))
    assert (copying.verdict, on_gpu(copying)["transfer"]) == ("transfer-bound", 20)


def test_a_window_is_weighed_for_accumulation(clock, probe):
    run = watched(clock, 2e-3, after=clock.synchronize, every=5, steps=60)
    assert on_gpu(run) == {"forward": 2, "optimizer": 0.2}


def test_windows_become_rare(clock, probe):
    watched(clock, 2e-3, after=clock.synchronize, steps=1500)
    assert 2 <= probe.traces <= 5


def test_without_cupti_events_are_used_and_idle_time_is_not_guessed(clock, probe):
    clock.traceable = False
    run = watched(clock, 20e-3, 9e-3, after=clock.synchronize)
    assert on_gpu(run) == pytest.approx({"forward": 20, "backward": 9, "optimizer": 1}, abs=0.02)
    assert (run.idle, run.verdict, codes(run)) == (None, "device-bound", {"tracing-unavailable"})


def test_light_watching_never_attaches_cupti_and_does_not_warn_of_it(clock, probe, monkeypatch):
    monkeypatch.setattr(StepClock, "is_light", True)
    monkeypatch.setattr(probe, "attach", lambda: pytest.fail("CUPTI was attached"))
    run = watched(clock, 20e-3, 9e-3, after=clock.synchronize)
    assert on_gpu(run) == pytest.approx({"forward": 20, "backward": 9, "optimizer": 1}, abs=0.02)
    assert (run.verdict, codes(run), probe.traces) == ("device-bound", set(), 0)


def test_events_that_slow_the_host_do_not_make_a_queue(clock, probe, monkeypatch):
    monkeypatch.setattr(StepClock, "is_light", True)
    steps = iter(range(99))

    def forward():
        clock.work(4e-3 if 3 <= next(steps) < 6 else 2e-3)  # those steps have events
        clock.launch(1e-5)

    model = Model(forward, partial(clock.work, 2e-3))
    optimizer = Optimizer(model, partial(clock.work, 1e-3))
    with truelap.watch() as w:
        for x in loader(60, bool):
            model(x).backward()
            optimizer.step()
    assert (w.result.verdict, on_gpu(w.result)["forward"]) == ("unknown", pytest.approx(2, 0.03))


@pytest.mark.parametrize(("in_other_on_gpu", "is_named"), [(1e-3, False), (19e-3, True)])
def test_without_a_trace_a_line_that_may_only_wait_is_not_blamed(
    clock, probe, in_other_on_gpu, is_named
):
    clock.traceable = False
    run = watched(clock, 20e-3, after=clock.synchronize)
    device = replace(run.device, phases=run.device.phases | {"other": in_other_on_gpu})
    run = replace(run, device=device, lines=(Line("loss.item()", None, "other", 20e-3, False),))
    assert bool(list(slow_lines.about_lines(run, run.step.mean))) == is_named


def test_a_run_too_short_to_trace_says_so(clock, probe):
    run = watched(clock, 20e-3, steps=2)
    assert (run.steps, run.device, run.verdict) == (2, None, "unknown")
    assert "GPU time not measured" in words(run)


@pytest.mark.parametrize("method", ["capture_begin", "replay"])
def test_cupti_is_never_detached_once_a_graph_has_been_seen(method, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, method, lambda graph: None)
    monkeypatch.setattr(SESSION, "has_graphs", False)
    monkeypatch.setattr(SESSION, "attached", True)
    with truelap.watch():
        Model(lambda: getattr(torch.cuda.CUDAGraph, method)(None))(torch.ones(2))
    assert "CUDA graphs" in SESSION.detach((), 1 << 40)


def test_a_lap_shows_the_work_that_it_queued(clock, probe):
    with truelap.watch() as w:
        for _ in range(9):
            with truelap.lap("blur"):
                clock.launch(5e-3)
    assert w.result.laps["blur"].median < 1e-4
    assert w.result.device_laps["blur"].median == pytest.approx(5e-3, rel=0.01)


def test_the_gpus_time_for_a_check_stays_out_of_the_step(clock, probe):
    model = Model(partial(clock.launch, 5e-3), partial(clock.launch, 9e-3))
    with truelap.watch() as w:
        for i, x in enumerate(loader(40)):
            model.train()(x).backward()
            if i % 2:
                with torch.no_grad():
                    model.eval()(x)
            clock.synchronize()
    assert on_gpu(w.result) == {"forward": 5, "backward": 9}
    assert w.result.step.mean == pytest.approx(14e-3, rel=0.01)
    assert (w.result.steps, probe.waited) == (40, 0)


def test_the_top_kernels_have_their_time_in_a_step(clock, probe, tmp_path):
    def forward():
        clock.launch(4e-3, "_Z4blurPf")
        clock.launch(2e-3, "_Z4blurPf")
        for i in range(100):
            clock.launch(1e-5, f"small_{i}")

    run = watched(clock, forward, bool, after=clock.synchronize, every=5, steps=60)
    top = [(kernel.name, kernel.count, kernel.time) for kernel in run.kernels[:2]]
    assert top == [("blur", 2, pytest.approx(6e-3)), ("k", pytest.approx(0.2), pytest.approx(2e-4))]
    assert (len(run.kernels), words(run).count("small_")) == (20, 3)
    assert "blur 2 6.00 ms 83%" in words(run)
    run.save(tmp_path / "run.json")
    assert truelap.load(tmp_path / "run.json")[0].kernels == run.kernels
    assert "kernel: blur" in to_csv([run])


def test_slow_float32_is_a_finding_and_the_verdict_names_tf32(clock, probe):
    def run_of(kernel):
        return watched(clock, partial(clock.launch, 15e-3, kernel), 4e-3, after=clock.synchronize)

    slow, fast = run_of(FLOAT32), run_of(TF32)
    shares = {finding.code: finding.evidence["share"] for finding in slow.findings}
    assert shares == {"slow-precision": pytest.approx(0.75, rel=0.01)}
    assert words(slow).endswith("so try TF32.")
    assert (codes(fast), "only less work" in words(fast)) == (set(), True)
    clock.capability = "7.5"
    assert codes(run_of(FLOAT32)) == set()


def with_allocator(monkeypatch, read_peak):
    started = SimpleNamespace(cuda=SimpleNamespace(max_memory_allocated=read_peak))
    monkeypatch.setattr(windows, "pytorch", SimpleNamespace(gpu_started=lambda: started))


@pytest.mark.parametrize("peaks", [[2e9, 3e9], [3e9, 1e9]], ids=["grows", "is reset"])
def test_peak_memory_is_read_after_a_window_and_at_the_end(clock, probe, monkeypatch, peaks):
    reads = []
    with_allocator(monkeypatch, lambda gpu: reads.append(gpu) or int(peaks[len(reads) > 1]))
    run = watched(clock, 2e-3, after=clock.synchronize)
    assert (run.peak_memory, reads) == (3e9, ["cuda:0"] * (probe.traces + 1))
    assert "peak memory 3 GB" in words(run)


def test_an_allocator_without_statistics_gives_no_peak(clock, probe, monkeypatch):
    def refuse(gpu):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    with_allocator(monkeypatch, refuse)
    run = watched(clock, 2e-3, after=clock.synchronize)
    assert (run.peak_memory, codes(run), "peak memory" in words(run)) == (None, set(), False)


def test_the_report_points_to_profile_only_if_the_model_is_the_limit(clock, probe):
    busy = watched(clock, 20e-3, after=clock.synchronize)
    assert "truelap.profile(" in words(busy)
    assert "truelap profile SCRIPT" in words(replace(busy, of_script=True))
    starved = watched(clock, 4e-3, fetch=20e-3)
    elsewhere = watched(clock, 1e-3, after=partial(clock.launch, 20e-3))
    assert (elsewhere.verdict, "profile" in words(starved) + words(elsewhere)) == (
        "device-bound",
        False,
    )
