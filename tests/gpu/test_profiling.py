"""`profile` on a real GPU, with kernels of known length."""

from pathlib import Path

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint

import truelap
from benchmarks.profiled_models import Planted, step_of
from benchmarks.workloads import host
from tests.helpers import codes, run_python, run_truelap, words


class Calling(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        self.fn()
        return x


def microseconds(cost):
    return approx((cost.forward * 1e6, cost.backward * 1e6), rel=0.03, abs=8)


@pytest.fixture
def x():
    return torch.ones(8, device="cuda", requires_grad=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_raw_launches_backward_and_recomputation(spin, x, reentrant):
    model = nn.Sequential(Planted(spin, 100, 200), Planted(spin, 400, 800), nn.Tanh())
    found = truelap.profile(lambda: checkpoint(model, x, use_reentrant=reentrant).sum().backward())
    assert microseconds(found.modules["0"]) == (100, 300)
    assert microseconds(found.modules["1"]) == (400, 1200)
    assert (found.clock, found.unattributed, found.modules["1"].calls) == ("device", 0, 1)
    assert sum(c.time for c in (found.modules[""], *found.parts.values())) == approx(found.total)


def test_a_layer_that_waits_is_not_billed_for_earlier_work(spin, x):
    model = nn.Sequential(Planted(spin, 3000, 0), Calling(x[0].item), Calling(lambda: host(2000)))
    found = truelap.profile(model, x)
    waiting = found.modules["1"]
    assert (waiting.time < 2e-5, waiting.host < 3e-4, waiting.wait > 2e-3) == (True,) * 3, found
    assert found.verdict == "sync-bound", found


def test_side_streams_and_graphs(spin, x):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        spin(200), spin(100)
    model = nn.Sequential(
        Calling(lambda: spin(500, side)), Calling(side.synchronize), Calling(graph.replay)
    )
    found = truelap.profile(model, x)
    assert microseconds(found.modules["0"]) == (500, 0)
    assert microseconds(found.modules["2"]) == (300, 0)
    assert "cannot be split" in words(found)


def test_a_launch_bound_model_is_ranked_by_host_time():
    from benchmarks.gpu_pairs import triton_softmax

    x = torch.ones(4, 64, device="cuda")
    model = nn.Sequential(
        *(nn.Linear(64, 64) for _ in range(50)), Calling(lambda: triton_softmax(x))
    )
    found = truelap.profile(model.cuda(), x)
    assert (found.verdict, "aten::addmm" in words(found)) == ("launch-bound", True), found
    assert list(found.modules["50"].kernels) == ["_softmax_rows"]
    assert found.operators["aten::addmm"].calls == 50
    assert found.modules[""].host == approx(found.step.median, rel=0.35)


def test_memory_flops_and_slow_precision():
    model = nn.Sequential(nn.Linear(2048, 4096), nn.ReLU(), nn.Linear(4096, 2048)).cuda()
    x = torch.randn(16384, 2048, device="cuda")
    step = step_of(model, lambda: model(x).sum())
    step(), torch.cuda.reset_peak_memory_stats(), step()
    peak, weights = torch.cuda.max_memory_allocated(), sum(p.nbytes for p in model.parameters())
    found = truelap.profile(step)
    assert found.memory["peak"] == approx(peak, rel=0.02)
    assert (found.memory["weights"], found.memory["optimizer"]) == (weights, 2 * weights)
    assert found.memory["activations"] >= found.modules["1"].saved_bytes == 16384 * 4096 * 4
    assert found.modules["2"].flops == 6 * 16384 * 2048 * 4096
    assert 0.5 < found.operators["aten::mm"].of_ceiling < 1.1
    assert (found.verdict, codes(found)) == ("compute-bound", {"slow-precision"})


def test_running_out_of_memory():
    class Greedy(nn.Module):
        def forward(self, x):
            return x.new_empty(1 << 40)

    model = nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), Greedy()).cuda()
    found = truelap.profile(model, torch.ones(4096, 1024, device="cuda"))
    (finding,) = found.findings
    assert (found.ok, finding.evidence["module"], "new_empty" in finding.message) == (
        False,
        "2",
        True,
    )
    assert found.memory["activations"] == approx(4096 * 4096 * 4, abs=4e7)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_code(mode):
    blocks = (nn.Sequential(nn.Linear(512, n), nn.GELU(), nn.Linear(n, 512)) for n in (512, 4096))
    model, x = nn.Sequential(*blocks).cuda(), torch.randn(4096, 512, device="cuda")
    compiled = torch.compile(model, mode=mode)
    step = step_of(model, lambda: compiled(x).square().mean())
    step(), step(), step()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    found = truelap.profile(step)
    assert graphs == torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert found.unattributed < 0.01 * found.total, found
    if mode == "default":
        assert found.modules["1.0"].backward > 3 * found.modules["0.2"].backward > 0, found
    else:
        assert found.modules[""].unsplit > 0.7 * found.total, found


@pytest.mark.usefixtures("no_cupti")
def test_without_cupti(spin, x):
    found = truelap.profile(nn.Sequential(Planted(spin, 100, 0)), x)
    assert (found.clock, codes(found), "0" in found.modules) == (
        "host",
        {"tracing-unavailable"},
        True,
    )


def test_inside_and_after_torch_profiler():
    code = """
import torch, truelap
model, x = torch.nn.Sequential(torch.nn.Linear(999, 999)).cuda(), torch.ones(999, 999).cuda()
before = truelap.profile(model, x)
with torch.profiler.profile() as outer:
    inside = truelap.profile(model, x)
after = truelap.profile(model, x)
assert (inside.clock, "operators" in inside.methods, "0" in inside.modules) == ("host", True, True)
assert any(event.device_time_total for event in outer.key_averages())
for found in (before, after):
    assert found.operators["aten::addmm"].time > 0.99 * found.total > 0, found
"""
    run_python(code)


@pytest.mark.parametrize("ranks", [False, True])
def test_a_script(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(
        "import os, torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(999, 4000), torch.nn.Linear(4000, 9)).cuda()\n"
        "if 'RANK' in os.environ:\n"
        "    torch.distributed.init_process_group('nccl')\n"
        "    model = torch.nn.parallel.DistributedDataParallel(model)\n"
        "optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(9999, 999).cuda()\n"
        "while True:\n"
        "    optimizer.zero_grad()\n"
        "    model(x).sum().backward()\n"
        "    optimizer.step()\n"
    )
    launcher = ["-m", "torch.distributed.run", "--standalone"] if ranks else []
    status, _, shown = run_truelap("profile", "-o", "p.json", *launcher, "train.py")
    (found,) = truelap.load("p.json")
    assert (status, found.unattributed < 0.01 * found.total) == (0, True), shown
    assert found.modules["0"].backward == approx(found.modules["0"].forward, rel=0.5), shown
    assert ("communication" in found.parts) == ranks, shown
    assert found.memory["activations"] >= 9999 * 4000 * 4, shown
