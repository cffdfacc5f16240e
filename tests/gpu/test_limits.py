"""Kernels' limits on a real GPU, with hardware counters and without."""

import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import truelap
from benchmarks.kernel_limits import outcome
from examples import transpose_in_three_steps
from tests.helpers import ROOT, run_python, words


def explain(fn, *args, **options):
    return truelap.bench(fn, *args, explain=True, budget=0.1, **options)


@pytest.fixture
def with_counters():
    torch.cuda.empty_cache()
    note = explain(torch.neg, torch.ones(1 << 26, device="cuda")).methods["counters"]
    if "the driver refuses" in note:
        pytest.skip(note)
    assert note.startswith("read for")


def outcomes(with_counts):
    pytest.importorskip("cupy")
    from benchmarks.limited_kernels import every

    found = {}
    for each in every():
        kernels = explain(each.call, **(each.counts if with_counts else {})).kernels
        found[each.name] = outcome(each.limit, kernels)
    return found


def test_without_counters_none_is_named_wrongly(monkeypatch):
    monkeypatch.setenv("TRUELAP_NO_COUNTERS", "1")
    assert {n: o for n, o in outcomes(True).items() if o in ("wrong", "blamed")} == {}


def test_with_counters_nearly_all_are_named(with_counters):
    missed = {n: o for n, o in outcomes(False).items() if o not in ("right", "healthy")}
    assert len(missed) <= 1, missed
    assert "blamed" not in missed.values()


def test_the_example_reaches_the_ceiling(with_counters):
    pytest.importorskip("cupy")
    limits = [each.kernels[0].limit for each in transpose_in_three_steps.timings()]
    assert limits == ["few-blocks", "uncoalesced", "bank-conflicts", "dram-bandwidth"]


def test_replays_change_neither_results_nor_later_times(with_counters):
    x, calls = torch.zeros(1 << 26, device="cuda"), []
    before = truelap.bench(torch.neg, x)
    assert explain(lambda: calls.append(x.add_(1))).kernels[0].utilization
    assert x.min() == x.max() == len(calls)
    after = truelap.bench(torch.neg, x)
    assert after.still_attached is None
    assert after.device.median == pytest.approx(before.device.median, rel=0.05)


def test_jax_needs_no_flops(with_counters):
    jax = pytest.importorskip("jax")
    square = jax.numpy.ones((4096, 4096), "bfloat16")
    timing = explain(jax.jit(lambda x: x @ x), square)
    assert timing.roofline.compute.amount == pytest.approx(2 * 4096**3, rel=0.1)
    assert timing.kernels[0].limit == "tensor-cores"


def test_thousands_of_kernels_are_not_all_replayed(with_counters):
    x, began = torch.ones(1 << 25, device="cuda"), time.perf_counter()
    assert explain(lambda: [x.neg_() for _ in range(2000)]).kernels[0].utilization
    assert time.perf_counter() - began < 60


def test_a_nearly_full_card(with_counters):
    held = torch.empty(int(0.9 * torch.cuda.mem_get_info()[0]), dtype=torch.uint8, device="cuda")
    timing = explain(torch.neg, torch.ones(1 << 26, device="cuda"))
    del held
    torch.cuda.empty_cache()
    assert (timing.verdict, "is free" in timing.methods["counters"]) == ("memory-bound", True)


def test_torch_profiler_works_after_counters(with_counters):
    printed = run_python("""
        import torch, truelap
        x = torch.ones(1 << 26, device="cuda")
        assert truelap.bench(torch.neg, x, explain=True).kernels[0].utilization
        with torch.profiler.profile() as profile:
            x.neg().sum().item()
        print(sum(event.self_device_time_total for event in profile.key_averages()))
    """)
    assert float(printed) > 0


def operator_limits():
    model = nn.Sequential(nn.Linear(4096, 4096), nn.ReLU()).cuda()
    x = torch.randn(16384, 4096, device="cuda")
    found = truelap.profile(lambda: model(x).sum().backward(), explain=True)
    assert "float32 arithmetic without tensor cores" in words(found)
    return found.limits


def test_profile_judges_each_operator(monkeypatch):
    monkeypatch.setenv("TRUELAP_NO_COUNTERS", "1")
    limits = operator_limits()
    assert limits["aten::mm"][0].limit == "tensor-cores-unused"
    assert (limits["aten::relu"][0].limit, limits["aten::relu"][0].local_bytes) == (
        "dram-bandwidth",
        0,
    )


def test_profile_reads_the_counters_of_backward_too(with_counters):
    assert operator_limits()["aten::mm"][0].utilization["fp32-pipe"] > 0.5


def test_profile_of_a_script(with_counters, tmp_path):
    saved, script = tmp_path / "saved.json", ROOT / "examples/plain_training.py"
    command = [sys.executable, "-m", "truelap", "profile", "--explain", "-o", saved, script]
    subprocess.run(command, check=True, timeout=200)
    kernels = [kernel for own in truelap.load(saved)[0].limits.values() for kernel in own]
    assert any(kernel.utilization for kernel in kernels)
