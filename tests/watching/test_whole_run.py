"""Runs that are not steady, on a virtual clock. Planted times are in milliseconds."""

import itertools
from functools import partial

import pytest
import torch
from pytest import approx

import truelap
from tests.helpers import DATA, codes, words
from tests.watching.planted import Model, Optimizer, apart, loader, split, train
from truelap.cli import main
from truelap.features.training import host_noise
from truelap.features.training.analysis import summarise
from truelap.introspect.vitals import Vitals
from truelap.watching import journal, session
from truelap.watching.journal import COLUMNS, Journal, StepSums

X = torch.ones(3, 2)


def run_with(ms, steps, forward=lambda step: 10, after=lambda step: 0):
    calls, ends = itertools.count(), itertools.count()
    model = Model(lambda: ms(forward(next(calls)))())
    with truelap.watch() as w:
        train(model, Optimizer(model), loader(steps), lambda: ms(after(next(ends)))())
    return w.result


def evidence(run, code):
    return [finding.evidence for finding in run.findings if finding.code == code]


def test_every_second_is_in_one_row(ms, clock):
    model, steps, began = Model(ms(10)), itertools.count(), clock.now()
    with truelap.watch() as w:
        for _ in range(3):
            train(model, Optimizer(model), loader(21, ms(1)), lambda: next(steps) % 9 or ms(90)())
            with torch.no_grad():
                for x in loader(4, ms(7)):
                    model(x)
            ms(500)()
    run = w.result
    rows = run.steady.time + sum(group.time for group in run.apart.values()) + run.after_loop
    assert (rows, run.after_loop) == approx((clock.now() - began, 0.5), abs=1e-3)
    assert sum(cause.share for cause in run.causes) == approx(1)


def test_checkpoints_that_take_most_of_the_run_are_the_verdict(ms):
    run = run_with(ms, 81, after=lambda step: 330 * (step % 10 == 9))
    assert (run.verdict, split(run), run.gain) == ("host-bound", {"forward": 10}, approx(4.3, 0.01))
    assert [(cause.name, cause.outside) for cause in run.causes] == [
        ("host-bound", "slow steps"),
        ("compute-bound", None),
    ]
    assert "next, the model and its optimizer take 23.3% of the run" in words(run)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_rollout_is_bound_by_its_environment(ms, clock, request, on_gpu):
    work = ms
    if on_gpu:
        request.getfixturevalue("probe")
        work = lambda time: partial(clock.launch, time / 1e3)  # noqa: E731
    model = Model(work(1), work(5))
    optimizer = Optimizer(model)
    with truelap.watch() as w:
        for _ in range(15):
            for _ in range(32):
                with torch.no_grad():
                    model(X)
                clock.synchronize()
                ms(4)()
            train(model, optimizer, [X] * 4, clock.synchronize)
    assert (w.result.verdict, w.result.gain) == ("host-bound", approx(184 / 56, rel=0.05))


def test_on_a_gpu_waiting_for_validation_is_not_the_hosts_time(clock, probe):
    model = Model(partial(clock.launch, 10e-3))
    with truelap.watch() as w:
        for _ in range(3):
            train(model, Optimizer(model), loader(15), clock.synchronize)
            with torch.no_grad():
                for x in loader(40):
                    model(x)
                    clock.synchronize()
    assert [cause.name for cause in w.result.causes] == ["compute-bound", "device-bound"]


@pytest.mark.parametrize(("stall", "verdict"), [(20, "device-bound"), (90, "host-bound")])
def test_a_busy_gpu_and_checkpoints(clock, probe, stall, verdict):
    model, steps = Model(partial(clock.launch, 10e-3)), itertools.count(1)
    with truelap.watch() as w:
        train(
            model,
            Optimizer(model),
            loader(200),
            lambda: next(steps) % 20 or (clock.synchronize(), clock.work(stall / 1e3)),
        )
    assert w.result.verdict == verdict


def test_a_file_from_before_causes_is_judged_anew():
    (run,) = truelap.load(DATA / "v1-run-timeline.json")
    assert "Launch-bound: the GPU waits while the host spends 64.1 ms" in words(run)
    assert "next, the loop waits 19.7 ms of a 97.7 ms step for data" in words(run)


@pytest.mark.parametrize(("at", "to"), [(50, 60), (88, 60), (40, 12), (40, 8)])
def test_a_jump(ms, at, to):
    run = run_with(ms, 100, lambda step: 10 if step < at else to)
    stretches = [(each.first_step, each.steps, round(1e3 * each.step)) for each in run.segments]
    assert stretches == [(0, at, 10), (at, 100 - at, to)]
    (found,) = evidence(run, "speed-changed")
    assert (found["how"], found["step"], found["phase"]) == ("jump", at, "forward")
    assert ("slow steps" in run.apart, f"steps {at} to 99" in words(run)) == (False, True)


def test_a_creep(ms):
    run = run_with(ms, 200, after=lambda step: max(0, step - 60) / 4)
    (found,) = evidence(run, "speed-changed")
    assert (found["how"], found["step"], found["phase"]) == ("creep", approx(60, abs=3), "other")
    assert (found["before"], found["after"]) == approx((0.01, 0.045), rel=0.05)


@pytest.mark.parametrize(("first", "last", "found"), [(12.5, 10, 0), (10, 12.5, 1), (30, 10, 1)])
def test_a_slight_creep_from_the_start_is_named_only_if_it_slows(ms, first, last, found):
    run = run_with(ms, 100, lambda step: first + (last - first) * step / 100)
    assert len(evidence(run, "speed-changed")) == found


def test_a_slow_start_is_warm_up_and_a_brief_slow_patch_no_finding(ms):
    run = run_with(ms, 200, lambda step: 20 if step < 15 else 13 if 90 < step < 105 else 10)
    assert (apart(run)["warm-up"], codes(run)) == (14, set())


@pytest.mark.parametrize("ratio", [1.2, 5])
def test_a_jump_late_in_a_long_run(ms, ratio):
    recorded = Journal()
    line = session.Recorder(recorded.add, lambda _: None, bool)
    for i in range(50_000):
        line.next_step()
        line.step.note_backward()
        ms(900 if i % 5000 == 9 else 10 * (ratio if i >= 31_234 else 1))()
    line.finish()
    run = summarise(recorded, "long")
    assert [each.first_step for each in run.segments] == [0, approx(31_234, abs=1)]
    assert apart(run)["slow steps"] == 10


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.slow
def test_each_number_of_workers_is_a_segment(ms):
    model = Model(ms(10))
    with truelap.watch() as w:
        for workers, wait in ((0, 30), (1, 5), (2, 5)):
            train(model, Optimizer(model), loader(20, num_workers=workers), ms(wait))
    found = [(each.first_step, each.workers, round(1e3 * each.step)) for each in w.result.segments]
    assert found == [(0, 0, 40), (20, 1, 15), (40, 2, 15)]
    assert [each["workers"] for each in evidence(w.result, "speed-changed")] == [[0, 1]]


def test_each_batch_size_is_a_segment_with_its_throughput(ms):
    model = Model()
    with truelap.watch() as w:
        for size, step in ((2, 10), (8, 10), (32, 20)):
            train(model, Optimizer(model), loader(20 * size, batch_size=size), ms(step))
    assert [(each.first_step, each.samples) for each in w.result.segments] == [
        (0, 2),
        (20, 8),
        (40, 32),
    ]
    assert "batches went from 8 to 32 samples (800 to 1,600 samples/s)" in words(w.result)


def test_a_costly_slow_start_is_a_segment_and_fails_the_gate(ms, tmp_path):
    run = run_with(ms, 100, lambda step: 60 if step < 22 else 10)
    assert [each.first_step for each in run.segments] == [0, 22]
    assert gate(tmp_path, run_with(ms, 100), run) == 1


def test_a_burst_of_a_few_steps_is_slow_steps(ms):
    run = run_with(ms, 120, lambda step: 100 if 60 <= step < 66 else 7)
    assert (len(run.segments), apart(run)["slow steps"]) == (1, 6)


def test_work_that_grows_on_the_gpu_is_traced_again(clock, probe):
    calls = itertools.count()
    model = Model(lambda: clock.launch(10e-3 if next(calls) < 100 else 30e-3))
    with truelap.watch() as w:
        train(model, Optimizer(model), loader(200), clock.synchronize)
    (found,) = evidence(w.result, "speed-changed")
    assert (found["step"], found["phase"], found["on_gpu"]) == (100, "forward", True)
    assert (w.result.verdict, w.result.idle) == ("device-bound", approx(0, abs=0.05))


@pytest.mark.parametrize(
    ("later", "on_core", "queued", "is_hosts"),
    [
        ((2, 8, 8, 2), 1, 0, True),
        ((1, 14, 4, 1), 1, 0, False),
        ((2, 8, 8, 2), 0, 0, False),
        ((1, 14, 4, 1), 0, 0.5, True),
    ],
    ids=["all phases compute longer", "one does", "all wait longer", "the core is taken"],
)
def test_what_the_host_explains(later, on_core, queued, is_hosts):
    def rows(first, times):
        sums = [0.0] * COLUMNS
        for phase, time in zip((0, 2, 3, 5), times, strict=True):
            sums[phase] = time
        return [StepSums(journal.TRAINING, "", first + i, 1, sums, {}) for i in range(10)]

    spans = (0, 0, 0), (10, 100, 0), (20, 300, 200 * queued)
    vitals = [
        Vitals(done, time, 0, 0, 0, on_core * time, 0, waited) for done, time, waited in spans
    ]
    assert host_noise.explains(rows(0, (1, 4, 4, 1)), rows(10, later), vitals) == is_hosts


def test_laps_leave_out_the_traced_steps(clock, probe):
    model = Model(lambda: [clock.launch(1e-6) for _ in range(2000)])
    optimizer = Optimizer(model)
    with truelap.watch() as w:
        for x in loader(30):
            with truelap.lap("model"):
                model(x).backward()
            optimizer.step()
    lap = w.result.laps["model"]
    assert (lap.mean, w.result.lap_counts["model"]) == (approx(10e-3, rel=0.01), 30)


def test_short_steps_share_their_marks_and_keep_their_own_times(clock, probe, monkeypatch):
    marks, mark, steps = [], probe.mark, itertools.count()
    monkeypatch.setattr(probe, "mark", lambda stream: marks.append(1) or mark(stream))
    model = Model(lambda: (clock.launch(1e-5), clock.work(1e-3)))
    with truelap.watch() as w:
        train(
            model, Optimizer(model), loader(1000), lambda: next(steps) == 700 and clock.work(0.05)
        )
    assert (w.result.step.mean, w.result.apart["slow steps"].time) == approx((1e-3, 0.051), 0.02)
    assert len(marks) < 400


def gate(tmp_path, old, new):
    old.save(tmp_path / "old.json")
    new.save(tmp_path / "new.json")
    return main(["diff", str(tmp_path / "old.json"), str(tmp_path / "new.json")])


@pytest.mark.parametrize(
    ("after", "status"),
    [
        (lambda step: 300 * (step % 8 == 7), 1),
        (lambda step: 50 * (step > 40), 1),
        (lambda step: 60 * (step % 4 == 0), 1),
        (lambda step: 400 * (step == 30), 0),
    ],
    ids=["stalls", "a jump", "frequent stalls", "one hiccup"],
)
def test_the_gate_judges_all_steps(ms, tmp_path, after, status):
    assert gate(tmp_path, run_with(ms, 80), run_with(ms, 80, after=after)) == status


@pytest.mark.parametrize(("error", "status"), [(RuntimeError, 1), (KeyboardInterrupt, 0)])
def test_the_gate_fails_a_run_that_newly_crashes(ms, tmp_path, capsys, error, status):
    model, w = Model(ms(10)), truelap.watch()
    with pytest.raises(error), w:  # noqa: PT012
        train(model, Optimizer(model), loader(30))
        raise error
    assert gate(tmp_path, run_with(ms, 80), w.result) == status
    assert ("newly failing" in words(capsys.readouterr().out)) == bool(status)
    assert gate(tmp_path, w.result, w.result) == 0
