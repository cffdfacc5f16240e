import inspect
import threading
import warnings

import pytest
import torch
from pytest import approx

import truelap
from benchmarks.workloads import host
from tests.gpu.test_clocks import warnings_of
from tests.helpers import run_python
from truelap.backends.cuda import graphs
from truelap.features.doctor.api import doctor


def explain(fn, *args, **options):
    return truelap.bench(fn, *args, explain=True, budget=0.3, **options)


def message(timing, code):
    return next(finding.message for finding in timing.findings if finding.code == code)


def test_ceilings_are_plausible_and_measured_once():
    ceilings = doctor().ceilings["cuda:0"]
    assert ceilings.l2 > ceilings.memory > 1e10
    assert ceilings.flops["float16"] > ceilings.flops["float32"] > 1e11
    printed = run_python("""
        import torch, truelap
        from truelap.backends.cuda import peak_rates
        peak_rates.measure = None
        x = torch.ones(1 << 27, device="cuda")
        print(truelap.bench(torch.neg, x, nbytes=1e9).roofline.memory.ceiling)
    """)
    assert float(printed) == ceilings.memory


@pytest.mark.parametrize(("precision", "name"), [("highest", "float32"), ("high", "tf32")])
def test_a_matmul_meets_the_ceiling_of_its_precision(precision, name):
    x = torch.randn(4096, 4096, device="cuda")
    torch.set_float32_matmul_precision(precision)
    try:
        timing = explain(torch.mm, x, x)
    finally:
        torch.set_float32_matmul_precision("highest")
    compute = timing.roofline.compute
    assert (compute.amount, compute.ceiling_name) == (2 * 4096**3, name)
    expected = {"slow-precision"} if name == "float32" else set()
    assert (timing.verdict, warnings_of(timing)) == ("compute-bound", expected)


def test_float32_products_are_slow_precision_and_16_bit_ones_are_not():
    x = torch.randn(4096, 4096, device="cuda")
    timing = truelap.bench(torch.mm, x, x, budget=0.3)
    shares = [f.evidence["share"] for f in timing.findings if f.code == "slow-precision"]
    assert shares == [approx(1, abs=0.2)], timing
    assert warnings_of(truelap.bench(torch.mm, x.half(), x.half(), budget=0.3)) == set()


def test_fused_layers_and_autocast_are_counted():
    x, tokens = torch.randn(4096, 4096, device="cuda"), torch.ones(2, 64, 32, device="cuda")
    mixed = torch.autocast("cuda", torch.bfloat16)(lambda: (x @ x).float())
    assert truelap.bench(mixed, flops=2 * 4096**3).roofline.compute.ceiling_name == "bfloat16"
    lstm = torch.nn.LSTM(32, 16).cuda()
    assert explain(lstm, tokens).roofline.compute.amount == 2 * 128 * 64 * (32 + 16)


def test_counts_that_are_too_high_are_a_finding():
    x = torch.randn(1 << 27, device="cuda")
    assert explain(torch.neg, x).verdict == "memory-bound"
    timing = truelap.bench(torch.neg, x, nbytes=10 * x.nbytes)
    assert (timing.verdict, warnings_of(timing)) == ("device-bound", {"above-ceiling"})


def test_data_in_l2_is_no_record():
    x = torch.randn(torch.cuda.get_device_properties(0).L2_cache_size // 12, device="cuda")
    timing = explain(lambda: x.neg_())
    assert (timing.roofline.memory.ceiling_name, warnings_of(timing)) == ("L2 cache", set())


def test_explaining_compiled_code_compiles_nothing():
    x, fused = torch.randn(1 << 26, device="cuda"), torch.compile(lambda x: (x * 2 + 1).relu())
    fused(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        timing = explain(lambda: fused(x).sum().item())
    assert timing.roofline.memory.amount == approx(x.nbytes, rel=0.01)
    assert "fused(x).sum().item()" in message(timing, "synchronizes")
    assert truelap.bench(fused, x).kernels[0].name.startswith("triton")


def test_each_waiting_line_is_named():
    x, first = torch.ones(8, device="cuda"), inspect.currentframe().f_lineno

    def fn():
        y = x + 1
        for _ in range(2):
            y.cpu()
        y = y * 2
        if y.sum() > 0:
            torch.cuda.synchronize()

    text = message(truelap.bench(fn), "synchronizes")
    assert f"4 times inside the call: 2 at test_explain.py:{first + 5} `y.cpu()`, " in text
    assert f"1 at test_explain.py:{first + 7} `if" in text
    assert f"1 at test_explain.py:{first + 8} `torch" in text


def test_peak_memory_leaves_the_allocators_own_peak_alone():
    x = torch.ones(1 << 24, device="cuda")
    torch.empty(1 << 30, device="cuda")
    peak = torch.cuda.max_memory_allocated()
    memory = explain(lambda: ((x + 1) * 2).sum()).memory
    assert memory.peak - memory.held == approx(2 * x.nbytes, rel=0.02)
    assert (memory.driver_allocations, torch.cuda.max_memory_allocated()) == (0, peak)


def test_allocating_from_the_driver_in_every_call():
    timing = explain(lambda: (torch.cuda.empty_cache(), torch.ones(1 << 31, device="cuda")))
    assert timing.memory.driver_allocations == 1
    assert "allocates" in warnings_of(timing)


def test_cupy_and_jax():
    cupy, jax = pytest.importorskip("cupy"), pytest.importorskip("jax")
    x, y = cupy.ones(1 << 20, "f4"), jax.numpy.ones((4096, 4096))
    timing = explain(lambda: x + 1 + 1)
    assert timing.memory.peak - timing.memory.held == 2 * x.nbytes
    assert (timing.graph, warnings_of(timing)) == (None, set())
    timing = explain(jax.jit(lambda y: y @ y), y, flops=2 * 4096**3)
    assert (timing.roofline.compute.ceiling_name, warnings_of(timing)) == ("tf32", set())
    assert timing.memory.peak is None


class TestGraph:
    def test_gain_and_nothing_left_behind(self):
        x = torch.ones(1 << 18, device="cuda")
        reserved = []
        for _ in range(3):
            timing = explain(lambda: [x + torch.rand_like(x) for _ in range(30)])
            reserved.append(torch.cuda.memory_reserved())
        assert timing.graph.pipelined.median < timing.pipelined.median / 1.5
        assert "as a CUDA graph" in " ".join(str(timing).split())
        assert reserved[2] <= reserved[1]

    @pytest.mark.parametrize("trouble", ["none", "item", "query", "upload", "stream", "raise"])
    def test_state_that_the_code_keeps_is_right(self, trouble):
        side, pinned = torch.cuda.Stream(), torch.ones(1).pin_memory()
        state = {"total": torch.zeros(1, device="cuda"), "calls": 0}

        def on_side():
            with torch.cuda.stream(side):
                torch.ones(1, device="cuda")

        troubles = {
            "none": int,
            "item": lambda: state["total"].item(),
            "query": lambda: torch.cuda.current_stream().query(),
            "upload": lambda: pinned.to("cuda", non_blocking=True),
            "stream": on_side,
            "raise": lambda: 1 / (not torch.cuda.is_current_stream_capturing()),
        }

        def fn():
            for _ in range(50):
                state["total"] = state["total"] + 1
            state["calls"] += 50
            troubles[trouble]()

        timing = explain(fn)
        assert (timing.verdict, timing.graph is None) == ("launch-bound", trouble != "none")
        assert state["total"].item() == state["calls"]

    def test_a_broken_capture_leaves_all_working(self):
        x = torch.ones(8, device="cuda")

        def fn():
            for _ in range(20):
                y = torch.rand_like(x)
            return torch.cuda.is_current_stream_capturing() and y.sum().item()

        torch.manual_seed(1)
        expected, stream = torch.rand(4, device="cuda"), torch.cuda.current_stream()
        torch.manual_seed(1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            timing = explain(fn)
        assert "capturing it failed" in timing.methods["graph"]
        assert torch.equal(torch.rand(4, device="cuda"), expected)
        assert torch.cuda.current_stream() == stream
        with graphs.captured(lambda: x.add_(1), 0) as replay:
            replay()
        assert x[0].item() == 3


def test_sustained_load():
    x = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    timing = truelap.bench(torch.mm, x, x, sustain=2)
    burst, sustained = timing.burst, timing.sustained
    assert sustained.time.median > 0.95 * burst.time.median
    assert 50 < sustained.watts < 2000
    assert sustained.joules == approx(sustained.watts * sustained.time.median, rel=0.1)
    assert sustained.clock_mhz > 0


class TestThreads:
    def test_each_has_its_own_stream_and_the_callers_modes(self, spin):
        seen = set()

        def fn():
            seen.add((threading.get_ident(), torch.cuda.current_stream(), torch.is_grad_enabled()))
            spin(2000)

        with torch.no_grad():
            threaded = truelap.bench(fn, threads=4, budget=0.5).threaded
        assert [len(set(column)) for column in zip(*seen, strict=True)] == [5, 5, 1]
        assert threaded.latency.median == approx(2e-3, rel=0.2)
        assert threaded.throughput == approx(4 * threaded.alone, rel=0.2)

    def test_workspaces_do_not_pile_up(self):
        x, held = torch.ones(64, 64, device="cuda"), []
        for _ in range(4):
            truelap.bench(torch.mm, x, x, threads=4, budget=0.05)
            held.append(torch.cuda.memory_allocated())
        assert held[-1] <= held[0] + (4 * 34 << 20)

    def test_work_on_one_shared_stream_is_still_waited_for(self, spin):
        timing = truelap.bench(spin, 2000, torch.cuda.Stream(), threads=2, budget=0.5)
        assert timing.threaded.throughput == approx(500, rel=0.1)
        assert "whole GPU" in timing.methods["threaded"]

    def test_cupy_shares_the_threads_stream(self):
        cupy = pytest.importorskip("cupy")
        x = cupy.ones(1 << 27, "f4")
        timing = truelap.bench(cupy.negative, x, threads=2, budget=0.3)
        assert "own stream" in timing.methods["threaded"]
        assert timing.threaded.latency.median > timing.device.median


def test_each_way_of_timing_reads_what_it_should(spin):
    rows = {row.name: row for row in truelap.methods(spin, 1000, budget=0.5).rows}
    assert rows["host timer, whole loop, no sync"].time.median < 2e-4
    assert rows["CUDA events, whole loop, no sync"].time is None
    waiting = [row for name, row in rows.items() if name.endswith(", sync")]
    assert [row.time.median for row in waiting] == approx([1e-3] * 6, rel=0.25)
    starved = truelap.methods(lambda: (host(1000), spin(20)), budget=0.3)
    assert all("gaps" in row.note for row in starved.rows if row.time and "events" in row.timer)


def test_cold_start_finds_the_context_autotuning_and_the_backward_pass():
    setup = """
        import torch
        torch.backends.cudnn.benchmark = True
        f, x = torch.nn.Conv2d(3, 256, 5).cuda(), torch.ones(32, 3, 224, 224, device="cuda")
    """
    cold = truelap.cold_start("y = f(x); y.sum().backward(); y", setup)
    assert cold.setup.causes["context creation"] > 0.02
    assert cold.causes["cuDNN autotuning"] > cold.steady
    assert cold.causes["remainder"] < 0.15 * cold.first_call
    assert cold.calls[1].new_memory >= cold.result_bytes > cold.calls[3].new_memory
