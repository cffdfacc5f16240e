import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import truelap
from truelap.backends.pytorch.operators import count

X, TABLE, ROWS = torch.ones(100, 100), torch.ones(10000, 100), torch.arange(100)
SIZE = X.nbytes


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: X + X.clone(), 5 * SIZE),
        (lambda: X * X, 2 * SIZE),
        (lambda: X.mul_(1), 2 * SIZE),
        (lambda: X.T.unsqueeze(0)[:, :5].detach(), 0),
        (lambda: torch.empty_like(X), 0),
        (lambda: torch.zeros_like(X), SIZE),
        (lambda: X.fill_(1), SIZE),
        (lambda: torch.neg(X, out=torch.empty_like(X)), 2 * SIZE),
        (lambda: X + X[0, :].expand(100, 100)[:, 1:2], 2 * SIZE + 4),
        (lambda: functional.embedding(ROWS, TABLE), 2 * SIZE + ROWS.nbytes),
        (lambda: TABLE.index_copy_(0, ROWS, X), 2 * SIZE + ROWS.nbytes),
    ],
)
def test_bytes(call, expected):
    assert sum(count(call, on_gpu=False)[0].traffic) == expected


def test_fused_code_must_still_move_its_inputs_and_results():
    counts, _ = count(lambda: ((X + 1) * 2).relu(), on_gpu=False)
    assert (sum(counts.traffic), counts.unavoidable) == (6 * SIZE, 2 * SIZE)


@pytest.mark.slow
def test_flops_agree_with_pytorchs_counter_through_backward():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(14, 5))

    def step():
        model(torch.ones(2, 3, 16, 16)).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step()
    assert count(step, on_gpu=False)[0].flops == {"float32": counter.get_total_flops()}


@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True),
        torch.nn.LSTM(32, 16, 2, batch_first=True, bidirectional=True),
    ],
    ids=["transformer", "lstm"],
)
def test_fused_layers_count_as_their_matmuls_do(layer, monkeypatch):
    x = torch.ones(2, 10, 32)
    with torch.no_grad():
        fused, _ = count(lambda: layer.eval()(x), on_gpu=False)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        layer.train()(x)
    assert (fused.flops["float32"], fused.uncounted) == (counter.get_total_flops(), set())


@pytest.mark.skipif(torch.__version__ < "2.10", reason="grouped queries are not fused on a CPU")
def test_grouped_and_causal_attention():
    q, k = torch.ones(2, 8, 64, 16), torch.ones(2, 2, 64, 16)
    attend = functional.scaled_dot_product_attention
    counts, _ = count(lambda: attend(q, k, k, is_causal=True, enable_gqa=True), on_gpu=False)
    assert counts.flops["float32"] == 2 * 2 * 8 * 64 * 64 * 16


def test_arithmetic_without_a_formula_is_named():
    timing = truelap.bench(lambda: torch.fft.rfft(X @ X), explain=True, budget=0.01)
    assert "FLOPs leave out _fft_r2c" in timing.methods["roofline"]


def test_dtypes_are_kept_apart_under_inference_mode_and_autocast():
    def call():
        with torch.autocast("cpu"):
            functional.linear(X, X)
        return X @ X

    with torch.inference_mode():
        assert count(call, on_gpu=False)[0].flops == {"bfloat16": 2e6, "float32": 2e6}
    assert not count(call, on_gpu=True)[0].traffic


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="counting compiled code needs PyTorch 2.6")
def test_compiled_code_is_counted_and_stays_compiled():
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *args: (runs.append(1), graph(*args))[1]

    compiled = torch.compile(lambda x: (x @ x).relu(), backend=backend)
    timing = truelap.bench(compiled, X, explain=True, budget=0.05)
    assert (timing.roofline.compute.amount, timing.roofline.compute.ceiling) == (2e6, None)
    runs.clear()
    compiled(X)
    assert (len(graphs), len(runs)) == (1, 1)


def test_code_that_cannot_be_counted_is_still_timed():
    def shy():
        assert not torch._C._len_torch_dispatch_stack()

    timing = truelap.bench(shy, explain=True, budget=0.01)
    assert timing.roofline is None
    assert "failed (AssertionError" in timing.methods["roofline"]
