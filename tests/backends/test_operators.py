import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import truelap
from truelap.backends.operators import count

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


def test_flops_agree_with_pytorchs_counter_through_backward():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(14, 5))

    def step():
        model(torch.ones(2, 3, 16, 16)).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step()
    assert count(step, on_gpu=False)[0].flops == {"float32": counter.get_total_flops()}


def test_dtypes_are_kept_apart_under_inference_mode_and_autocast():
    def call():
        with torch.autocast("cpu"):
            functional.linear(X, X)
        return X @ X

    with torch.inference_mode():
        assert count(call, on_gpu=False)[0].flops == {"bfloat16": 2e6, "float32": 2e6}
    assert not count(call, on_gpu=True)[0].traffic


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
