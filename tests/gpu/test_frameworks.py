from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from pytest import approx

import truelap
from tests.gpu.test_clocks import warnings_of
from tests.helpers import run_python


@triton.jit
def double(source, target, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, 2 * tl.load(source + offsets))


def test_a_triton_kernel_is_verified_without_the_cpu():
    def doubled(x):
        double[(4,)](x, out := torch.empty_like(x), 256)
        return out

    result = truelap.verify(doubled, torch.randn(1024), reference=lambda x: 2 * x, budget=0.05)
    assert (result.ok, list(result.skipped)) == (True, ["cpu"]), result


def test_backward_runs_on_autograds_thread():
    x = torch.randn(2048, 2048, device="cuda", requires_grad=True)
    forward = truelap.bench(lambda x: (x @ x).sum(), x)
    both = truelap.bench(lambda x: (x @ x).sum().backward(), x)
    assert both.device.median == approx(3 * forward.device.median, rel=0.25)
    assert warnings_of(both) <= {"slow-precision"}


def test_many_small_kernels_are_launch_bound():
    x = torch.ones(8, device="cuda")
    timing = truelap.bench(lambda: [x + 1 for _ in range(100)])
    assert [k.count for k in timing.kernels] == [100]
    assert "add" in timing.kernels[0].name
    assert "::" not in timing.kernels[0].name
    assert (timing.verdict, warnings_of(timing)) == ("launch-bound", set())


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_functions(mode):
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: (x.sin() + x.cos()).relu(), mode=mode)
    timing = truelap.bench(compiled, torch.randn(1 << 22, device="cuda"))
    assert any(k.name.startswith("triton_") for k in timing.kernels)
    assert timing.first_call > 20 * timing.wall.median
    assert warnings_of(timing) == set()


def test_triton_output_buffers_are_healthy_and_in_place_kernels_are_not():
    x, out = torch.ones(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")

    def launch(source, target):
        double[(1024,)](source, target, 1024)

    timing = truelap.bench(launch, x, out)
    assert ([k.name for k in timing.kernels], warnings_of(timing)) == (["double"], set())
    assert warnings_of(truelap.bench(launch, x, x)) == {"input-mutated"}


def test_triton_autotunes_with_do_bench():
    configs = [triton.Config({"BLOCK": block}) for block in (2, 2048)]
    tuned = triton.autotune(configs, key=[], do_bench=truelap.do_bench)(double)
    x, out = torch.ones(1 << 22, device="cuda"), torch.zeros(1 << 22, device="cuda")
    tuned[lambda meta: (x.numel() // meta["BLOCK"],)](x, out)
    assert tuned.best_config.kwargs == {"BLOCK": 2048}
    assert torch.equal(out, 2 * x)


def test_cupy_on_a_stream_of_its_own():
    cupy = pytest.importorskip("cupy")
    x = cupy.ones((4096, 4096), dtype=cupy.float32)
    with cupy.cuda.Stream(non_blocking=True):
        timing = truelap.bench(cupy.matmul, x, x)
    assert timing.device.median == approx(timing.wall.median, rel=0.2)
    assert warnings_of(timing) <= {"slow-precision"}
    assert warnings_of(truelap.bench(lambda x: cupy.negative(x, out=x), x)) == {"input-mutated"}


def test_jax_without_block_until_ready():
    jax = pytest.importorskip("jax")
    x, square = jax.numpy.ones((4096, 4096)), jax.jit(lambda x: x @ x)
    expected = truelap.bench(lambda: square(x).block_until_ready()).device.median
    for fn in (square, lambda x: SimpleNamespace(y=square(x)), lambda x: [square(x), None][1]):
        timing = truelap.bench(fn, x)
        assert timing.device.median == approx(expected, rel=0.2)
        assert timing.wall.median > 0.8 * expected
    assert warnings_of(truelap.bench(square, x)) == set()


@pytest.mark.parametrize(
    ("module", "call"),
    [("cupy", "cupy.ones(1 << 20).sum()"), ("jax", "[jax.numpy.ones(1 << 28), None][1]")],
)
def test_without_pytorch_when_the_call_starts_cuda(module, call):
    pytest.importorskip(module)
    run_python(f"""
        import sys, truelap, {module}
        timing = truelap.bench(lambda: {call})
        assert timing.kernels and "side-stream" not in str(timing), timing
        assert "torch" not in sys.modules
    """)


def test_cuda_is_not_started_and_random_state_survives_its_start():
    run_python("""
        import ctypes, torch, cupy, jax, truelap
        torch.manual_seed(5)
        x = torch.ones(8)
        assert truelap.bench(torch.neg, x, budget=0.1).verdict == "cpu"
        assert truelap.do_bench(x.neg) > 0
        NOT_INITIALIZED = 3
        count = ctypes.byref(ctypes.c_int())
        assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(count) == NOT_INITIALIZED

        assert truelap.bench(lambda: torch.rand(8, device="cuda")).kernels
        after = torch.rand(8, device="cuda")
        torch.manual_seed(5)
        assert torch.equal(after, torch.rand(8, device="cuda"))
    """)
