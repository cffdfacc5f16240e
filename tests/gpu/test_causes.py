"""Causes that only a GPU has, and generation."""

import itertools
import time

import pytest
import torch
from pytest import approx
from torch import nn

import truelap
from tests.helpers import codes, run_python, words
from tests.watching.planted import Model


def watched(step, steps):
    with truelap.watch() as w:
        for _ in range(steps):
            step()
    assert "watch-failed" not in codes(w.result), w.result
    return w.result


def evidence(result, code):
    assert code in codes(result), result
    return next(finding.evidence for finding in result.findings if finding.code == code)


@pytest.mark.parametrize("every", [1, 10])
def test_cudnns_search_for_new_shapes(monkeypatch, every):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)).cuda()
    heights = (64 + 200 * every + i // every for i in itertools.count())

    def step(height=None):
        model(torch.randn(4, 3, height or next(heights), 96, device="cuda")).mean().backward()

    run = watched(step, 12 if every == 1 else 50)
    found = evidence(run, "shape-search")
    assert (run.causes[0].name, found["benchmark"], found["share"] > 0.7) == (
        "shape-search",
        True,
        True,
    ), run
    assert "shape-search" not in codes(watched(lambda: step(50), 30))
    if every == 1:
        assert evidence(truelap.bench(step), "shape-search")["share"] > 0.7
        assert "shape-search" not in codes(truelap.bench(step, 50))


def test_generation_and_the_planning_of_attention():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16}
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().eval()

    def generate():
        for length in (50, 150):
            ids = torch.ones(1, length, dtype=torch.long, device="cuda")
            model.generate(ids, max_new_tokens=20, min_new_tokens=20, pad_token_id=0)

    cold, warm = watched(generate, 1), watched(generate, 1)
    began = time.perf_counter()
    generate()
    made, token = warm.generation, (time.perf_counter() - began) / 40
    assert (made.prompts, made.tokens, made.per_token) == (2, 40, approx(token, rel=0.3)), warm
    assert 0 < made.bandwidth_share < 0.5, warm
    assert "shape-search" not in codes(warm), warm
    if any("cudnn" in kernel.full_name for kernel in cold.kernels):
        assert evidence(cold, "shape-search")["work"] == "attention"
        lost = 1 - made.per_token / cold.generation.per_token
        assert cold.causes[0].share == approx(lost, abs=0.15), cold


def test_a_leak_on_the_gpu():
    model, x, outputs = Model().cuda(), torch.ones(3, 2, device="cuda"), []

    def step():
        model(x).backward()
        outputs.append(torch.ones(1 << 20, device="cuda"))
        time.sleep(0.005)

    for result in (watched(step, 80), truelap.bench(step)):
        found = evidence(result, "memory-growing")
        assert (found["memory"], found["rate"], found["holder"]) == (
            "GPU",
            approx(4 << 20, 0.05),
            "outputs",
        )


def test_allocator_retries_and_blocking_launches():
    printed = run_python(
        """
        import torch, truelap
        torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.mem_get_info()[1])
        model, x = torch.nn.Linear(2, 2).cuda(), torch.ones(2, device="cuda")
        with truelap.watch() as w:
            for i in range(60):
                model(x).sum().backward()
                torch.ones(int(6e8) + i * (4 << 20), dtype=torch.uint8, device="cuda")
        print(w.result)
        """,
        CUDA_LAUNCH_BLOCKING="1",
    )
    assert "allocator-retries" in printed, printed
    assert "Debugging is on (CUDA_LAUNCH_BLOCKING), which takes up to" in words(printed), printed


def test_each_short_wait_is_billed_to_its_own_line(spin):
    model, x = (
        Model(lambda: spin(1_200), lambda: spin(1_500)).cuda(),
        torch.ones(3, 2, device="cuda"),
    )
    with truelap.watch() as w:
        for _ in range(300):
            loss = model(x)
            torch.cuda.synchronize()
            loss.backward()
            assert not torch.isnan(loss)
    first, second = sorted(w.result.lines[:2], key=lambda line: "isnan" in line.place)
    assert ("synchronize" in first.place, "isnan" in second.place) == (True, True), w.result
    assert (first.waits, second.waits, first.phase) == (True, True, "other"), w.result
