"""Each cause, planted with a wide margin, under `watch` and under `bench`."""

import ctypes
import gc
import itertools
import os
import time
from collections import deque
from pathlib import Path

import pytest
import torch
from PIL import Image
from pytest import approx

import truelap
from tests.helpers import codes, run_python, words
from truelap.features.causes import growth, naming
from truelap.introspect.vitals import Vitals
from truelap.system.host_memory import spare_bytes

pytestmark = pytest.mark.slow

X = torch.ones(3, 2)
on_linux = pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux")


@pytest.fixture(params=["watch", "bench"])
def measure(request):
    def watched(step, steps=60):
        with truelap.watch() as w:
            for _ in range(steps):
                step()
        return w.result

    return watched if request.param == "watch" else lambda step, steps=0: truelap.bench(step)


@pytest.fixture
def _no_spare_pages():
    """What earlier tests have freed would be used again, and the process would not grow."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def evidence(result, code):
    assert code in codes(result), result
    return next(finding.evidence for finding in result.findings if finding.code == code)


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend=lambda graph, _: time.sleep(0.05) or graph, dynamic=False)


def test_recompiling(measure):
    model, sizes = compiled(torch.nn.Linear(2, 2)), itertools.cycle(range(2, 8))
    found = evidence(
        measure(lambda: model(torch.ones(next(sizes), 2)).sum().backward()), "recompiling"
    )
    assert (3 <= found["count"] <= 5, found["time"] > 0.15) == (True, True)
    assert ("size mismatch" in found["guard"], "/" in found["guard"]) == (True, False)


def test_a_short_last_batch_and_validation_compile_again_without_a_finding():
    model = compiled(torch.nn.Linear(2, 2))
    with truelap.watch() as w:
        for _ in range(3):
            for x in torch.utils.data.DataLoader(torch.ones(42, 2), 4):
                model(x).sum().backward()
            with torch.no_grad():
                model(torch.ones(4, 2))
    assert "recompiling" not in codes(w.result)


def test_collections(measure):
    model, heap = torch.nn.Linear(2, 2), [[i] for i in range(300_000)]
    callbacks = list(gc.callbacks)
    found = evidence(measure(lambda: (model(X).sum().backward(), gc.collect()), 10), "gc-pauses")
    assert (found["share"] > 0.3, gc.callbacks, len(heap)) == (True, callbacks, 300_000)


def test_anomaly_detection(measure):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(9)))
    with torch.autograd.set_detect_anomaly(True):
        found = evidence(measure(lambda: model(X).sum().backward(), 10), "debug-mode")
    assert (list(found["modes"]), found["share"] > 0.2) == (["anomaly detection"], True)
    assert "debug-mode" not in codes(measure(lambda: model(X).sum().backward(), 10))


def test_a_variable_for_a_gpu_is_nothing_to_a_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    assert "debug-mode" not in codes(truelap.bench(X.sum, budget=0.05, device="cpu"))


@on_linux
@pytest.mark.usefixtures("_no_spare_pages")
def test_a_total_that_keeps_its_graph(measure):
    model, kept = torch.nn.Linear(2, 1), {"total": 0}

    def step():
        (y := model(X)[0]).sum().backward()
        kept["total"] += (y * torch.ones(1 << 20)).mean()
        time.sleep(0.01)

    found = evidence(measure(step), "memory-growing")
    assert (found["memory"], found["rate"]) == ("host", approx(4 << 20, rel=0.3))
    assert (found["holder"], found["keeps_graph"]) == ("kept['total']", True)
    assert ("+= (y *" in found["line"], found["runs_out_in"] > 0) == (True, True)


@on_linux
@pytest.mark.usefixtures("_no_spare_pages")
def test_a_list_that_keeps_outputs_and_not_one_of_numbers():
    model, outputs, losses = torch.nn.Linear(2, 1), [], []
    with truelap.watch() as w:
        for _ in range(60):
            (loss := model(X).sum()).backward()
            losses.append(loss.item())
            outputs.append(torch.ones(1 << 20))
            time.sleep(0.01)
    found = evidence(w.result, "memory-growing")
    assert (found["holder"], ".append(torch" in found["line"]) == ("outputs", True)


@on_linux
@pytest.mark.usefixtures("_no_spare_pages")
@pytest.mark.parametrize("most", [None, 70])
def test_objects_of_unknown_size_and_a_buffer_that_is_still_filling(most):
    model, kept = torch.nn.Linear(2, 1), deque(maxlen=most)
    with truelap.watch() as w:
        for _ in range(70):
            model(X).sum().backward()
            kept.append(torch.ones(1 << 20) if most else Image.new("RGB", (1024, 1024), "red"))
            time.sleep(0.01)
    found = [f.evidence["holder"] for f in w.result.findings if f.code == "memory-growing"]
    assert found == ([] if most else ["kept"])


@pytest.mark.parametrize(
    ("megabytes", "rate"),
    [
        (lambda step: 2 * step, 2),
        (lambda step: 9 * max(0, step - 130), 9),
        (lambda step: 5 * min(step, 120), None),
        (lambda step: 9 * (step % 25), None),
        (lambda step: 500 * (step > 100), None),
        (lambda step: step / 100, None),
    ],
    ids=["a leak", "a late one", "a cache that fills", "freed each epoch", "a jump", "little"],
)
def test_what_counts_as_growth(megabytes, rate):
    readings = [Vitals(i, i / 10, 0, int(megabytes(i) * 1e6), 0, 0, 0, 0) for i in range(200)]
    found = growth.growth_of(readings, growth.GPU)
    assert (found and found.per_step) == (rate and approx(rate * 1e6))


def test_when_memory_runs_out():
    leak = growth.Growth(growth.GPU, 1e6, 1e7, int(8e9))
    (finding,) = growth.about_growth(leak, "step", int(80e9), None)
    assert "runs out in about 2 hours" in finding.message
    assert growth.about_growth(leak._replace(per_second=1), "step", int(80e9), None) == []


def test_a_containers_limit_comes_before_the_machines(tmp_path):
    group = "sys/fs/cgroup/pod/memory"
    files = {"proc/self/cgroup": "0::/pod", f"{group}.max": "900\n", f"{group}.stat": "anon 200\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert spare_bytes(tmp_path) == 700


@on_linux
def test_more_threads_than_cores():
    printed = run_python(f"""
        import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
        import torch, truelap
        model, x = torch.nn.GELU(), torch.randn(1 << 20, requires_grad=True)
        for threads in (8, 1):
            torch.set_num_threads(threads)
            with truelap.watch() as w:
                for _ in range(30): model(x).sum().backward()
            for result in (w.result, truelap.bench(model, x)):
                print("oversubscribed" in [finding.code for finding in result.findings])
    """)
    assert words(printed) == "True True False False"


def test_threads_that_are_never_used_do_no_harm():
    first, busy_host = Vitals(0, 0, 0, 0, 0, 0, 0, 0), Vitals(9, 1, 0, 0, 0, 0.5, 0.5, 0.5)
    assert naming.share_queued(first, busy_host, threads=64, cores=2) == 0
    assert naming.share_queued(first, busy_host._replace(own_cpu=0.1), threads=64, cores=2) == 0.5


def test_a_collection_in_the_sampler_cannot_crash_the_program():
    """Before Python 3.12, a callback that lets the loop run on could leave a frame dangling."""
    run_python("""
        import gc, threading, time, torch, truelap
        from truelap.watching.line_sampler import LineSampler
        LineSampler._period, loop = lambda *_: 1e-4, threading.get_ident()
        gc.callbacks.append(lambda *_: threading.get_ident() == loop or time.sleep(1e-4))
        gc.set_threshold(3, 2, 1 << 20)
        model, end = torch.nn.Linear(2, 2), time.time() + 3
        def deep(n): return deep(n - 1) if n else model(torch.ones(2))
        with truelap.watch():
            while time.time() < end: deep(200).sum().backward()
        assert gc.isenabled()
    """)
