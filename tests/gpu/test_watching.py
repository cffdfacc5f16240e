"""Watching and prefetching on a real GPU."""

import time

import pytest
import torch
from torch import nn

import truelap
from tests.helpers import codes, run_python
from tests.watching.planted import Model, Optimizer, loader
from truelap.backends.cuda.cupti_session import SESSION


def watched(model, after=bool, steps=25, batches=None):
    optimizer = Optimizer(model.cuda())
    x = torch.ones(3, 2, device="cuda")
    with truelap.watch() as w:
        for _ in batches or loader(steps):
            (loss := model(x)).backward()
            optimizer.step()
            after(loss)
    assert "watch-failed" not in codes(w.result), w.result
    return w.result


@pytest.mark.parametrize("read", [lambda loss: loss.item(), lambda loss: loss.cpu()])
def test_work_is_billed_where_it_was_queued_and_the_reading_line_waits(spin, read):
    run = watched(Model(lambda: spin(20_000), lambda: spin(5_000)), read)
    assert run.device.phases["forward"] == pytest.approx(20e-3, rel=0.02), run
    assert run.device.phases["backward"] == pytest.approx(5e-3, rel=0.05), run
    assert (run.lines[0].waits, "after(loss)" in run.lines[0].place) == (True, True), run
    assert (run.verdict, SESSION.attached) == ("device-bound", False), run
    steps, *_, stream = run.timeline.tracks
    long = [span for span in stream if span.end - span.start > 0.019]
    assert [sum(s.start < span.start < s.end for span in long) for s in steps].count(1) == 3


def test_no_wait_is_added_to_a_host_that_runs_ahead(spin):
    times = []
    run = watched(Model(lambda: spin(100_000)), lambda _: times.append(time.perf_counter()), 20)
    assert times[-1] - times[1] < 0.3, times  # of the 1.8 s that the GPU needs
    assert run.step.mean == pytest.approx(0.1, rel=0.02), run
    assert (run.verdict, run.idle < 0.02) == ("device-bound", True), run


def test_an_idle_gpu(spin):
    starved = watched(Model(lambda: spin(5_000)), batches=loader(20, lambda: time.sleep(0.02)))
    assert (starved.verdict, starved.idle > 0.7) == ("data-bound", True), starved
    assert starved.device.busy == pytest.approx(5e-3, rel=0.05), starved
    small = watched(Model(lambda: [spin(1) for _ in range(1000)]))
    assert (small.verdict, 1000 < small.device.launches < 1030) == ("launch-bound", True), small
    assert not SESSION.attached


def test_a_wait_within_the_model_is_named(spin):
    x = torch.ones(9, device="cuda")

    def masked():
        spin(40_000)
        x[x > 0].sum()
        time.sleep(0.02)

    run = watched(Model(masked))
    assert (run.verdict, "slow-line" in codes(run)) == ("sync-bound", True), run
    assert (run.lines[0].phase, "x[x > 0]" in run.lines[0].inside) == ("forward", True), run


def test_float32_products_their_kernel_and_the_peak_of_memory():
    x = torch.randn(6144, 6144, device="cuda")
    run = watched(Model(lambda: x @ x), lambda loss: loss.item())
    assert (run.verdict, "slow-precision" in codes(run)) == ("device-bound", True), run
    assert ("gemm" in run.kernels[0].name, run.kernels[0].count) == (True, 1), run
    assert run.kernels[0].time == pytest.approx(run.device.phases["forward"], rel=0.1), run
    assert run.peak_memory == torch.cuda.max_memory_allocated() >= 2 * x.nbytes
    half = x.half()
    assert "slow-precision" not in codes(watched(Model(lambda: half @ half)))


def test_a_copy_is_transfer():
    batch = torch.ones(1 << 25)
    run = watched(Model(), lambda _: batch.cuda())
    assert run.phases["transfer"] > 0.5 * run.step.mean, run
    assert (run.verdict, run.device.phases["transfer"] > 1e-3) == ("transfer-bound", True), run


def test_events_without_cupti(spin, no_cupti):
    run = watched(Model(lambda: spin(20_000)), lambda loss: loss.item())
    assert run.device.phases["forward"] == pytest.approx(20e-3, rel=0.05), run
    assert (run.idle, "tracing-unavailable" in codes(run)) == (None, True)


def test_amp_and_data_parallel():
    model = nn.DataParallel(Model().cuda(), device_ids=[0, 0])
    optimizer, scaler = Optimizer(model), torch.amp.GradScaler()
    with truelap.watch() as w:
        for x in loader(40, batch_size=2, num_workers=2, pin_memory=True):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(x.cuda()).mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    run = w.result
    assert (run.steps, run.updates < 20, "pinning" in run.stages) == (20, True, True), run
    assert run.device.phases["forward"] > 0, run


@pytest.mark.parametrize("warm_up", [2, 4])
def test_a_graph_can_be_captured_and_its_replays_are_steps(warm_up, monkeypatch):
    monkeypatch.setattr(SESSION, "has_graphs", False)  # so that later tests can detach again
    model, x, side = nn.Linear(2, 2).cuda(), torch.ones(2, device="cuda"), torch.cuda.Stream()
    optimizer, graph = torch.optim.SGD(model.parameters(), 1e-3), torch.cuda.CUDAGraph()

    def step():
        with truelap.lap("step"):
            model(x).sum().backward()
            optimizer.step()

    with truelap.watch() as w:
        with torch.cuda.stream(side):
            for _ in range(warm_up):
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            step()
        for batch in loader(30):
            x.copy_(batch[0])
            graph.replay()
    assert (w.result.steps > 30, "watch-failed" in codes(w.result)) == (True, False), w.result


def test_the_programs_own_profiler_and_inductors_graphs():
    run_python(
        """
        import torch, truelap
        model = torch.compile(torch.nn.Linear(8, 8).cuda(), mode="reduce-overhead")
        x = torch.ones(8, 8, device="cuda")
        def train(steps):
            for _ in range(steps):
                model.zero_grad()
                model(x).sum().backward()
        with truelap.watch() as w:
            train(20)
        assert (w.result.steps, w.result.device.busy > 0) == (20, True), w.result
        with truelap.watch() as w:
            train(5)
            with torch.profiler.profile() as profile:
                train(9)
                x.cpu()
        names = [event.key for event in profile.key_averages()]
        assert any("DtoH" in name for name in names) and "cudaMemcpyAsync" in names, names
        assert [f.code for f in w.result.findings] == ["tracing-unavailable"], w.result
        """,
        timeout=200,
    )


def test_a_lap_never_waits_but_shows_the_gpus_time(spin):
    with truelap.watch() as w:
        for _ in range(9):
            with truelap.lap("spin"):
                spin(20_000)
    assert w.result.laps["spin"].median < 2e-3
    assert w.result.device_laps["spin"].median == pytest.approx(20e-3, rel=0.02)


def test_prefetch_to_a_slow_reader_keeps_every_checksum_and_flat_memory(spin):
    source = [{"x": [torch.full((1 << 20,), float(i))], "i": i} for i in range(12)]
    batches, sums, reserved = truelap.prefetch(source, "cuda"), [], []
    for _ in range(40):
        for batch in batches:
            spin(1_000)
            sums.append(batch["x"][0].mean() - batch["i"])
        assert list(truelap.prefetch([], "cuda")) == []
        reserved.append(torch.cuda.memory_reserved())
    assert not torch.stack(sums).any()
    assert reserved[-1] - reserved[3] <= 24 << 20, reserved
