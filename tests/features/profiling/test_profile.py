"""`profile` on a CPU. Planted delays are long beside what else a busy machine adds."""

import csv
import gc
import json
import sys
import time
from itertools import count
from pathlib import Path

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import truelap
from benchmarks.profiled_models import Planted, step_of
from tests.helpers import words

pytestmark = pytest.mark.slow


def nap(milliseconds):
    time.sleep(milliseconds / 1000)


def naps(forward, backward):
    return Planted(nap, forward, backward)


def is_about(cost, forward, backward):
    times = (cost.forward * 1000, cost.backward * 1000)
    return times == approx((forward, backward), rel=0.35, abs=3)


@pytest.fixture
def x():
    return torch.ones(4, 8, requires_grad=True)


class SharedInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = naps(0, 10), naps(10, 0), naps(0, 30)

    def forward(self, x):
        return self.q(x) + self.k(x) * self.v(x)


def test_time_goes_to_the_module_direction_and_line(x):
    model = nn.Sequential(SharedInput(), nn.Linear(8, 8))
    found = truelap.profile(step_of(model, lambda: naps(10, 10).delay(model(x)).sum()))
    assert is_about(found.modules["0.q"], 0, 10)
    assert is_about(found.modules["0.k"], 10, 0)
    assert is_about(found.modules["0"], 10, 40)
    assert is_about(found.parts["loss"], 10, 10)
    assert (found.clock, found.verdict, "0.v takes" in words(found)) == ("host", "cpu", True)
    for rows in ([found.modules[""], *found.parts.values()], found.operators.values()):
        assert sum(cost.time for cost in rows) + found.unattributed == approx(found.total)
    assert found.total == approx(found.step.median)
    assert next(iter(found.lines.values())).about == "time.sleep(milliseconds / 1000)"


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_counts_as_each_layers_backward(x, reentrant):
    model = nn.Sequential(naps(10, 0), naps(20, 10), nn.Tanh())
    found = truelap.profile(lambda: checkpoint(model, x, use_reentrant=reentrant).sum().backward())
    assert is_about(found.modules["0"], 10, 10)
    assert is_about(found.modules["1"], 20, 30)
    assert found.modules["1"].calls == 1


def test_flops_saved_tensors_and_memory():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 900, 5))
    x = torch.randn(16, 3, 32, 32)
    step = step_of(model, lambda: model(x).sum())
    with FlopCounterMode(display=False) as counter:
        step()
    found, weights = truelap.profile(step), sum(p.nbytes for p in model.parameters())
    assert found.modules[""].flops == counter.get_total_flops()
    assert found.modules["3"].flops == 6 * 16 * 7200 * 5
    assert [found.modules[name].saved_bytes for name in "013"] == [x.nbytes, 16 * 7200 * 4, 0]
    assert found.operators["aten::mm"].calls == 2
    assert any(name.startswith("aten::convolution float32 16x3x32x32") for name in found.shapes)
    memory = found.memory
    assert (memory["weights"], memory["optimizer"]) == (weights, approx(2 * weights, abs=99))
    assert memory["activations"] >= 16 * 7200 * 4
    assert sum(memory.values()) == 2 * memory["peak"]


def test_reused_and_tied_modules(x):
    shared = naps(10, 0)
    blocks = [nn.Sequential(nn.Linear(8, 8), *[shared] * times) for times in (1, 2)]
    blocks[1][0].weight = blocks[0][0].weight
    model = nn.Sequential(*blocks)
    found = truelap.profile(lambda: model(x).sum().backward())
    assert (is_about(found.modules["1.1"], 20, 0), found.modules["1.1"].calls) == (True, 2)
    assert is_about(found.modules["0"], 10, 0)
    assert found.modules["0.0"].flops == found.modules["1.0"].flops > 0


def test_several_models_are_kept_apart_and_a_loss_is_none(x):
    student, teacher = (nn.Sequential(nn.Linear(8, 8), naps(ms, 0)) for ms in (10, 20))
    criterion = nn.MSELoss()
    found = truelap.profile(lambda: criterion(student(x), teacher(x)).backward())
    assert {name.partition(".")[0] for name in found.modules} == {"student", "teacher"}
    assert is_about(found.modules["teacher.1"], 20, 0)
    assert found.parts["loss"].backward > 0


def test_a_model_whose_children_are_called_and_a_closure_and_a_lap(x):
    model = nn.ModuleDict({"encoder": nn.Linear(8, 8), "head": naps(10, 0)})
    optimizer = torch.optim.SGD(model.parameters())

    def closure():
        with truelap.lap("decode"):
            nap(20)
        model["head"](model["encoder"](x)).sum().backward()

    found = truelap.profile(optimizer.step, closure)
    assert list(found.modules) == ["", "encoder", "head"]
    assert is_about(found.laps["decode"], 20, 0)
    assert is_about(found.parts["optimizer"], 0, 0)


def test_the_program_is_left_as_it_was(x):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    step = step_of(model, lambda: model(x).square().sum())
    step()

    def state():
        tensors = [
            *model.state_dict().values(),
            x.grad,
            model[0].weight.grad,
            torch.get_rng_state(),
        ]
        tools = [sys.monitoring.get_tool(i) for i in range(6)] if hasattr(sys, "monitoring") else ()
        hooks = tools, sys.gettrace(), gc.get_threshold(), nn.Module.__call__
        return [t.tolist() for t in tensors], hooks, torch._C._autograd._profiler_enabled()

    before = state()
    truelap.profile(step)
    assert state() == before
    with pytest.raises(ZeroDivisionError):
        truelap.profile(lambda: (step(), 1 / (not torch._C._autograd._profiler_enabled())))
    assert state() == before


def test_setup_is_left_out_and_bad_input_is_named():
    found = truelap.profile(torch.sort, setup=lambda: (nap(30), (torch.ones(9),))[1])
    assert (found.total < 0.01, found.modules, found.operators["aten::sort"].calls) == (True, {}, 1)
    with pytest.raises(TypeError, match="must be callable"):
        truelap.profile(3)


def test_compiled_code_keeps_its_graphs_and_gets_its_modules():
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(64, n), nn.Tanh(), nn.Linear(n, 64)) for n in (64, 512))
    )
    compiled, x = torch.compile(model, backend="aot_eager"), torch.ones(32, 64)
    compiled(x).sum().backward()
    graphs = dict(torch._dynamo.utils.counters["stats"])
    found = truelap.profile(lambda: compiled(x).sum().backward())
    assert graphs == torch._dynamo.utils.counters["stats"]
    assert all(found.modules[name].backward > 0 for name in ("0.0", "0.2", "1.0", "1.2"))
    assert (found.modules["1.2"].flops, found.modules[""].saved_bytes) == (6 * 32 * 512 * 64, None)


def test_inside_another_profiler(x):
    with torch.profiler.profile() as outer:
        found = truelap.profile(lambda m: m(x).sum().backward(), nn.Sequential(naps(10, 20)))
    assert is_about(found.modules["0"], 10, 20)
    assert "operators not measured: another profiler" in words(found)
    assert "aten::sum" in {event.key for event in outer.key_averages()}


def test_running_out_of_memory(x, tmp_path):
    class Greedy(nn.Module):
        def forward(self, x):
            return x.new_empty(1 << 55)

    found = truelap.profile(nn.Sequential(nn.Linear(8, 8), Greedy()), x)
    assert (found.ok, found.memory["weights"], found.memory["peak"]) == (False, 72 * 4, None)
    assert "ran out of memory in 1 at test_profile.py" in words(found)
    for extension in ("json", "html", "csv"):
        found.save(tmp_path / f"p.{extension}")
    assert truelap.load(tmp_path / "p.json") == [found]


def test_names_stay_text_in_every_export(x, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "=<script>|\x1b[31m"
    model = nn.ModuleDict({name: naps(10, 0)})
    found = truelap.profile(lambda: model[name](x))
    for path in ("p.html", "p.md", "p.csv", "p.json"):
        found.save(path)
    found.save("trace.json", format="perfetto")
    assert truelap.load("p.json") == [found]
    for text in (Path("p.html").read_text(), Path("p.md").read_text(), found._repr_html_()):
        assert ("<script>" in text, "\x1b" in text, "script" in text) == (False, False, True)
    assert "\x1b" not in str(found)
    assert any(
        r["row"].startswith("'=") for r in csv.DictReader(Path("p.csv").read_text().splitlines())
    )
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert any("script" in event["name"] and event["dur"] > 5000 for event in events)


def test_steps_that_differ_are_not_scaled_to_each_other(x):
    always, sometimes = (nn.Sequential(naps(ms, 0), nn.Linear(8, 8)) for ms in (10, 60))
    calls = count()
    found = truelap.profile(lambda: (always(x), next(calls) % 3 or sometimes(x)))
    assert is_about(found.modules["always"], 10, 0)
    assert is_about(found.modules["sometimes"], 20, 0)
    assert "they do different work" in words(found)
    sizes = count(1)
    growing = truelap.profile(lambda m: m(torch.ones(next(sizes), 8)), nn.Linear(8, 8))
    assert (growing.modules[""].flops, "other shapes" in words(growing)) == (None, True)


def test_a_models_own_work_is_named(x):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.small = nn.Linear(8, 8)

        def forward(self, x):
            nap(20)
            return self.small(x)

    found = truelap.profile(lambda m: m(x).sum().backward(), Own())
    assert "CPU: Own takes" in words(found)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_the_backward_flops_of_grouped_convolutions(kind):
    layer, x = kind(8, 8, 3, stride=2, groups=4), torch.ones(2, 8, 9, 9, requires_grad=True)
    found = truelap.profile(lambda: layer(x).sum().backward()).operators
    assert found["aten::convolution_backward"].flops == 2 * found["aten::convolution"].flops


def test_function_transforms_and_frozen_copies(x):
    model, average = nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)
    before = average.weight.clone()

    def step():
        average.weight.lerp_(model.weight.detach(), 0.5)
        return torch.func.grad(lambda x: model(x).sum())(x.detach())

    assert truelap.profile(step).operators["aten::addmm"].flops == 2 * 4 * 8 * 8
    assert torch.equal(before, average.weight)
