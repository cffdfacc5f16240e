import numpy as np
import pytest
import torch
from pytest import approx

import truelap
from benchmarks.workloads import host
from examples import verify_reduction
from tests.gpu.test_clocks import warnings_of
from tests.helpers import codes


def verify(*call, **options):
    return truelap.verify(*call, budget=0.02, **options)


def gpu_row(result):
    return next(row for row in result.rows if row.device == "cuda:0")


def test_a_planted_difference_on_the_device_clock(spin):
    result = truelap.compare({n: lambda n=n: spin(n) for n in (500, 510, 501)})
    assert (result.clock, warnings_of(result)) == ("device", set())
    assert result["510"].ratio.median == approx(1.02, abs=0.003)
    assert (result["510"].verdict, result["501"].verdict) == ("slower", "equivalent")


@pytest.mark.parametrize("options", [{}, {"cache": "cold"}, {"clock": "pipelined"}])
def test_clocks_that_disagree(spin, options):
    result = truelap.compare(
        {"a": lambda: spin(200), "b": lambda: (host(900), spin(100))}, **options
    )
    assert (result["b"].verdict, result["b"].clocks["device"].verdict) == ("slower", "faster")
    assert warnings_of(result) == {"clocks-disagree"}


@pytest.mark.usefixtures("no_cupti")
def test_events_can_judge(spin):
    result = truelap.compare({n: lambda n=n: spin(n) for n in (500, 1000)}, clock="device")
    assert (result.clock, result["1000"].ratio.median) == ("device", approx(2, rel=0.03))


def test_outputs_on_the_gpu_with_tf32_allowed_for():
    f, x = torch.nn.Conv2d(64, 64, 3).cuda(), torch.randn(8, 64, 56, 56, device="cuda")
    candidates = {
        "plain": f,
        "float64": lambda x: torch.conv2d(x.double(), f.weight.double(), f.bias.double()),
        "no bias": lambda x: torch.conv2d(x, f.weight),
    }
    result = truelap.compare(candidates, x, budget=1)
    assert [c.outputs_differ for c in result.candidates] == [False, False, True]


def test_a_sweep_survives_running_out_of_memory():
    def make(n):
        x = torch.ones(n, device="cuda")
        return {"outer": lambda: (x[:, None] * x).sum(), "square": lambda: x.sum() ** 2}

    rows = truelap.sweep(make, n=[64, 1 << 20, 128], budget=0.2).rows
    assert [bool(row.time) for row in rows] == [True, True, False, True, True, True]
    assert rows[2].error.startswith("OutOfMemoryError")


@pytest.mark.parametrize("factory", [verify_reduction.from_numpy, verify_reduction.from_torch])
def test_the_reduction(factory):
    fn, args = factory()
    result = verify(fn, *args)
    assert result.ok, result
    assert 1e-8 < gpu_row(result).relative_error < 1e-6
    assert gpu_row(result).resident_time.median < result.rows[0].host_time.median


@pytest.mark.parametrize("kind", ["torch", "torch on gpu", "cupy", "jax", "jax from numpy"])
def test_inputs_from_anywhere(kind):
    cupy, jax = pytest.importorskip("cupy"), pytest.importorskip("jax")
    convert = {
        "torch": torch.tensor,
        "torch on gpu": lambda x: torch.tensor(x, device="cuda"),
        "cupy": cupy.array,
        "jax": jax.numpy.array,
    }.get(kind, np.array)
    x, seen = convert(np.linspace(1, 2, 1 << 22, dtype="f4")), set()

    def fn(parts):
        y = (jax.numpy.sqrt(parts["x"]) if "jax" in kind else parts["x"] ** 0.5) / 3
        seen.add("cuda" in str(y.device).lower())
        return y

    where = str(x.device)
    result = verify(fn, {"x": x})
    assert (result.ok, seen, str(x.device)) == (True, {False, True}, where), result
    assert 0 < gpu_row(result).relative_error < 1e-6
    assert gpu_row(result).host_time.median > 2 * gpu_row(result).resident_time.median


def test_tf32_is_confirmed_and_the_flags_are_put_back():
    model, x = torch.nn.Conv2d(64, 64, 3).cuda(), torch.randn(8, 64, 56, 56)
    result = verify(lambda x: model(x), x)
    assert (result.ok, codes(result), gpu_row(result).cause) == (True, {"tf32"}, "tf32"), result
    assert (torch.backends.cudnn.allow_tf32, model.weight.is_cuda) == (True, True)
    wrong = verify(lambda x: model(x) + x.is_cuda * 1e-3, x)
    assert (wrong.ok, codes(wrong)) == (False, set())


def test_tf32_in_matmuls():
    jax, x = pytest.importorskip("jax"), torch.randn(256, 256)
    assert codes(verify(jax.jit(lambda x: x @ x), x.numpy())) == {"tf32"}
    torch.set_float32_matmul_precision("high")
    try:
        assert codes(verify(torch.mm, x, x)) == {"tf32"}
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_function_that_picks_its_own_gpu():
    def fn(x, device_id):
        return torch.as_tensor(x).to("cpu" if device_id < 0 else device_id).exp().cpu().numpy()

    result = verify(fn, np.ones(1 << 20, "f4"), device_arg="device_id")
    assert result.ok, result
    assert gpu_row(result).host_time


@pytest.mark.parametrize("size", [1 << 10, 1 << 24])
def test_output_left_unwritten_does_not_inherit_the_right_answer(size):
    def most(x):
        out = torch.empty_like(x)
        torch.mul(x[:-1], 2, out=out[:-1])
        return out

    x = torch.randn(size, device="cuda")
    result = truelap.compare(
        {"all": lambda x: x * 2, "most": most, "add": lambda x: x + x}, x, budget=0.5
    )
    assert [c.outputs_differ for c in result.candidates] == [False, True, False]


def test_a_strided_view_and_a_recurrent_layer():
    x = torch.randn(8, 16, 64, device="cuda")[..., ::2]
    assert verify(torch.nn.LSTM(32, 16), x).ok
    flat = verify(lambda x: x.as_strided(x.shape, (512, 32, 1)), x, reference=lambda x: x)
    assert not gpu_row(flat).ok
