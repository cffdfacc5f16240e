import sys
from types import SimpleNamespace

import pytest
import torch
from pytest import approx

import truelap
from tests.virtual import LAUNCH, WAKE_UP
from truelap.features.timers import timers


@pytest.fixture
def rows_of(gpu, monkeypatch):
    # PyTorch's timer would read the real clock.
    monkeypatch.setattr(timers, "pytorch", SimpleNamespace(loaded=bool))
    return lambda *call: {row.name: row for row in truelap.methods(*call).rows}


def test_a_long_kernel(gpu, rows_of):
    rows = rows_of(gpu.launch, 1e-3)
    expected = {
        "host timer, whole loop, no sync": (LAUNCH, "launching only"),
        "host timer, each call, no sync": (LAUNCH, "launching only"),
        "host timer, whole loop, sync": (1e-3, "throughput"),
        "host timer, each call, sync": (1e-3 + LAUNCH + WAKE_UP, "latency"),
        "CUDA events, whole loop, sync": (1e-3, "the GPU's work"),
        "CUDA events, each call, no sync": (1e-3, "the GPU's work"),
        "truelap, device": (1e-3, "without the gaps"),
    }
    for name, (seconds, meaning) in expected.items():
        assert rows[name].time.median == approx(seconds, rel=0.01), name
        assert meaning in rows[name].note
    impossible = rows["CUDA events, whole loop, no sync"]
    assert (len(rows), impossible.time) == (16, None)
    assert "until the GPU has reached it" in impossible.note


def test_events_are_seen_to_time_the_host_or_the_wrong_stream(gpu, rows_of):
    starved = rows_of(lambda: (gpu.work(895e-6), gpu.launch(1e-4)))
    aside = rows_of(lambda: gpu.launch(1e-3, stream=3))
    assert starved["CUDA events, each call, sync"].note.startswith("90% gaps")
    assert "here is the limit" in starved["host timer, whole loop, no sync"].note
    assert "misses the work" in aside["CUDA events, each call, sync"].note


def test_the_fixed_cost_of_a_loop(gpu, rows_of, tmp_path):
    result = truelap.methods(lambda: (gpu.work(40e-6), gpu.launch(1e-4)))
    assert result.fixed_cost == approx(40e-6 + LAUNCH + WAKE_UP, rel=0.01)
    assert result.per_call == approx(1e-4, rel=0.001)
    truelap.save(result, tmp_path / "m.json")
    assert truelap.load(tmp_path / "m.json") == [result]


def test_on_a_cpu_torchs_timer_keeps_the_thread_count_and_the_random_state():
    counts, state = set(), torch.get_rng_state()
    result = truelap.methods(
        lambda: (counts.add(torch.get_num_threads()), torch.rand(100)), budget=0.05
    )
    timed = [row.name for row in result.rows if row.time]
    assert "torch.utils.benchmark, whole loop, sync" in timed
    assert not any("events" in name for name in timed)
    assert counts == {torch.get_num_threads()}
    assert torch.equal(state, torch.get_rng_state())
    assert "CUDA events not measured: the call does no work" in str(result)


def test_pytorch_is_not_imported_for_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    assert "has not imported PyTorch" in " ".join(str(truelap.methods(int, budget=0.01)).split())
    assert "torch" not in sys.modules
