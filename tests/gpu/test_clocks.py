import ctypes
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from pytest import approx

import truelap
from benchmarks.workloads import host, known_workloads
from tests.helpers import codes
from truelap.backends.cuda import cupti
from truelap.measure.device_clock import trace_calls
from truelap.measure.workload import Workload, on_idle_devices


def warnings_of(timing):
    """Findings about the code; those that depend on the machine's mood are left out."""
    return codes(timing) - {"not-steady", "throttled", "shared-device"}


def test_known_workloads_read_right():
    readings = {k: 1e6 * truelap.bench(k.fn).device.median for k in known_workloads()}
    assert {k.name: us for k, us in readings.items() if not k.is_right(us)} == {}


def test_four_clocks_of_one_kernel(spin):
    timing = truelap.bench(spin, 2000)
    assert timing.device.median == approx(2e-3, rel=0.01)
    assert timing.wall.median == approx(2e-3, rel=0.1)
    assert timing.pipelined.median == approx(2e-3, rel=0.03)
    assert timing.host.median < 0.5e-3
    assert timing.first_call >= 2e-3
    assert [(k.name, k.count) for k in timing.kernels] == [("truelap_spin", 1)]
    assert list(timing.devices) == ["cuda:0"]
    assert (timing.verdict, warnings_of(timing)) == ("device-bound", set())


def test_pipelining_hides_the_host(spin):
    timing = truelap.bench(lambda: (host(1000), spin(1500)))
    assert timing.wall.median == approx(2.5e-3, rel=0.1)
    assert timing.pipelined.median == approx(1.5e-3, rel=0.05)


def test_cpu_code_in_a_cuda_process_is_not_charged_for_waiting(spin):
    timing = truelap.bench(lambda: None)
    assert (timing.device, timing.verdict) == (None, "cpu")
    assert timing.wall.median < 1e-6


def test_setup_and_its_gpu_work_stay_outside_the_clocks(spin):
    side = torch.cuda.Stream()
    timing = truelap.bench(spin, setup=lambda: (spin(3000, side), (200,))[1])
    assert timing.device.median == approx(200e-6, rel=0.02)
    assert timing.wall.median < 1e-3


def test_cold_cache_slows_what_fits_in_l2():
    x = torch.randn(torch.cuda.get_device_properties(0).L2_cache_size // 16, device="cuda")
    warm, cold = (truelap.bench(x.neg_, cache=cache) for cache in ("warm", "cold"))
    assert cold.device.median > 1.1 * warm.device.median
    assert [k.name for k in cold.kernels] == [k.name for k in warm.kernels]


def test_copies_and_memsets_count():
    pinned = torch.empty(1 << 25, dtype=torch.uint8).pin_memory()
    timing = truelap.bench(lambda: pinned.to("cuda", non_blocking=True))
    assert [k.name for k in timing.kernels] == ["copy host to device"]
    assert (timing.verdict, warnings_of(timing)) == ("transfer-bound", set())


def test_side_stream_is_flagged_only_when_not_joined(spin):
    side = torch.cuda.Stream()
    loose = truelap.bench(spin, 5000, side)
    joined = truelap.bench(
        lambda: (spin(5000, side), torch.cuda.current_stream().wait_stream(side))
    )
    with torch.cuda.stream(side):
        current = truelap.bench(spin, 5000)
    for timing in (loose, joined, current):
        assert timing.wall.median == approx(5e-3, rel=0.1)
    assert [warnings_of(t) for t in (loose, joined, current)] == [{"side-stream"}, set(), set()]


def test_each_way_of_waiting_is_flagged_and_polling_is_not(spin):
    x, event = torch.ones(8, device="cuda"), torch.cuda.Event()
    for wait in (x.sum().item, x.cpu, x.nonzero, torch.cuda.synchronize, event.synchronize):
        timing = truelap.bench(lambda wait=wait: (spin(300), event.record(), wait()))
        assert warnings_of(timing) == {"synchronizes"}, wait
    assert warnings_of(truelap.bench(lambda: (spin(300), event.record(), event.query()))) == set()


def test_a_returned_future_is_waited_for(spin):
    with ThreadPoolExecutor(1) as pool:
        timing = truelap.bench(pool.submit, lambda: (time.sleep(2e-3), spin(1000)))
    assert timing.device.median == approx(1e-3, rel=0.02)
    assert timing.wall.median > 3e-3


def test_inputs_changed_in_place():
    x = torch.randn(1 << 20, device="cuda")
    assert warnings_of(truelap.bench(torch.relu_, x)) == {"input-mutated"}
    assert warnings_of(truelap.bench(torch.relu, x)) == set()


def test_random_state_is_kept():
    torch.manual_seed(3)
    expected = torch.rand(4, device="cuda")
    torch.manual_seed(3)
    for timer in (truelap.bench, truelap.do_bench):
        timer(lambda: torch.rand(1000, device="cuda"))
    assert torch.equal(torch.rand(4, device="cuda"), expected)


def test_naming_a_device(spin):
    for device in ("cuda", "cuda:0", 0, torch.device("cuda", 0)):
        assert truelap.bench(spin, 100, device=device).device.median == approx(100e-6, rel=0.02)
    with pytest.raises(ValueError, match="no device 'cuda:99' here, only cpu, cuda:0"):
        truelap.bench(spin, 100, device="cuda:99")
    with pytest.raises(ValueError, match="argument 1 is on one"):
        truelap.bench(torch.neg, torch.ones(1, device="cuda"), device="cpu")


def test_gpu_work_on_one_call_in_forty(spin):
    calls = itertools.count(1)
    timing = truelap.bench(lambda: next(calls) % 40 or spin(400))
    assert timing.device.mean == approx(400e-6 / 40, rel=0.7)


@pytest.mark.parametrize("fallback", ["0", "1"])
@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_in_the_device_pass_leaves_all_working(spin, monkeypatch, kind, fallback):
    calls, error = iter(range(10**6)), kind()

    def fails():
        spin(50)
        if next(calls) == 3:
            raise error

    monkeypatch.setenv("TRUELAP_NO_CUPTI", fallback)
    with pytest.raises(kind) as caught:
        truelap.bench(fails, warmup=0)
    assert caught.value is error
    monkeypatch.delenv("TRUELAP_NO_CUPTI")
    assert truelap.bench(spin, 50).kernels[0].count == 1


def test_ctrl_c_at_any_moment_leaves_the_next_bench_working(spin):
    def time_for_ever(delay):
        threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
        while True:
            truelap.bench(spin, 20)

    for milliseconds in range(2, 42):
        with pytest.raises(KeyboardInterrupt):
            time_for_ever(milliseconds / 1e3)
        assert [k.count for k in truelap.bench(spin, 20).kernels] == [1]


def test_dropped_records_are_noticed(spin):
    limit = ctypes.c_size_t.in_dll(cupti.buffer_lender(), "truelap_buffer_limit")
    usual, limit.value = limit.value, 1
    try:
        timing = truelap.bench(lambda: [spin(5) for _ in range(300)])
    finally:
        limit.value = usual
    assert "dropped" in next(f for f in timing.findings if f.code == "tracing-unavailable").message
    assert timing.kernels == ()
    assert truelap.bench(spin, 5).kernels[0].count == 1


def test_capture_in_progress_is_refused_and_survives():
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
        with pytest.raises(RuntimeError, match="being captured"):
            truelap.bench(x.add_, 1)
    graph.replay()
    assert x.item() == 1


@pytest.mark.usefixtures("no_cupti")
class TestFallback:
    def test_host_delays_are_left_out(self, spin):
        timing = truelap.bench(lambda: (spin(200), host(1000), spin(200)))
        assert timing.device.median == approx(400e-6, abs=15e-6)
        assert warnings_of(timing) == {"tracing-unavailable"}

    def test_a_call_that_waits_does_not_hang(self, spin):
        timing = truelap.bench(lambda: (spin(200), torch.cuda.synchronize()))
        assert timing.device is None
        assert warnings_of(timing) == {"tracing-unavailable", "synchronizes"}

    def test_work_that_events_miss_is_not_measured(self, spin):
        side = torch.cuda.Stream()
        timing = truelap.bench(lambda: (spin(20), spin(2000, side)))
        assert timing.device is None
        assert timing.wall.median == approx(2e-3, rel=0.1)
        assert "side-stream" in codes(timing)

    def test_no_work_is_not_zero_work(self, spin):
        assert truelap.bench(lambda: None).device is None

    def test_a_tiny_kernel_is_seen(self):
        x = torch.ones(8, device="cuda")
        assert truelap.bench(torch.neg, x).device.median < 10e-6

    def test_do_bench(self, spin):
        assert truelap.do_bench(lambda: spin(500)) == approx(0.5, rel=0.03)


def test_the_timeline_puts_work_after_the_host_that_launched_it(spin):
    timing = truelap.bench(lambda: (spin(200), time.sleep(5e-3), spin(1000)))
    (call,), (first, second) = timing.timeline.tracks
    assert second.end - second.start == pytest.approx(1e-3, rel=0.02)
    assert first.start < 2e-3 < 5e-3 < second.start < call.end + 1e-3 < second.end + 1e-3


def test_a_kernel_that_tracing_slows_is_flagged():
    cupy = pytest.importorskip("cupy")
    # Tracing adds code to each block, which has to get past the blocks that already spin.
    body = "long long t = clock64(); while (clock64() - t < 400000); y = x;"
    crowd, x = cupy.ElementwiseKernel("int32 x", "int32 y", body), cupy.zeros(1 << 18, "i4")
    timing = truelap.bench(crowd, x)
    if timing.device.low < 1.15 * timing.pipelined.high:
        pytest.skip("tracing does not clearly slow this kernel on this GPU")
    assert "slower-when-traced" in codes(timing)


def test_a_trace_keeps_launch_ids_registers_and_memory():
    cupy = pytest.importorskip("cupy")
    source = """extern "C" __global__ void uses_memory(float *out, int n) {
        __shared__ float fixed[256];
        extern __shared__ float given[];
        float own[512];
        for (int i = 0; i < n; i++) own[i * 7 % 512] = out[i];
        fixed[threadIdx.x] = given[threadIdx.x] = own[n % 512];
        __syncthreads();
        out[threadIdx.x] = fixed[n % 256] + given[n % 64];
    }"""
    kernel, out = cupy.RawKernel(source, "uses_memory"), cupy.zeros(512, "float32")
    workload = Workload(partial(kernel, (3,), (64,), (out, 9), shared_mem=2048))
    workload.fn()
    workload = on_idle_devices(workload)
    (trace,) = trace_calls(workload, 1, 10, "api").calls
    workload.backend.detach()
    (work,) = trace.activities
    assert (work.blocks, work.threads, work.shared_bytes) == (3, 64, 1024 + 2048)
    assert kernel.num_regs <= work.registers < kernel.num_regs + 16  # they are given in groups
    card = cupy.cuda.Device().attributes
    resident = card["MultiProcessorCount"] * card["MaxThreadsPerMultiProcessor"]
    assert 0 <= work.local_reserved_bytes / resident - kernel.local_size_bytes < 1024
    assert kernel.local_size_bytes >= 2048
    assert [call.name for call in trace.api_calls if call.launch == work.launch] == [
        "cuLaunchKernel"
    ]
