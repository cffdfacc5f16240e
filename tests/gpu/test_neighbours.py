"""Living beside profilers, threads and other processes. Each case gets a process of its own."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import run_python

PRELUDE = """
        import torch, truelap
        from pytest import approx
        from benchmarks.workloads import spinner
        from tests.helpers import codes
        spin = spinner()
"""
NSYS = shutil.which("nsys") or next(Path("/opt/nvidia").glob("*/*/host/target-*/nsys"), None)


def test_before_inside_and_after_torch_profiler():
    run_python(f"""{PRELUDE}
        from torch.profiler import profile, schedule

        def check(traced):
            timing = truelap.bench(spin, 500)
            assert timing.device.median == approx(500e-6, rel=0.02), timing
            assert bool(timing.kernels) == traced == ("tracing-unavailable" not in codes(timing))

        def spins(profiler):
            on_gpu = torch.autograd.DeviceType.CUDA
            events = [e for e in profiler.events() if e.device_type == on_gpu]
            return [e.device_time for e in events if e.name == "truelap_spin"]

        check(traced=True)
        for _ in range(2):
            assert truelap.do_bench(lambda: spin(100)) == approx(0.1, rel=0.02)
            with profile(schedule=schedule(wait=1, warmup=1, active=1, repeat=1)) as profiler:
                for traced in (True, False, False):
                    spin(111)
                    check(traced)
                    spin(777)
                    torch.cuda.synchronize()
                    profiler.step()
            seen = spins(profiler)
            assert (seen[0], seen[-1]) == (approx(111, rel=0.02), approx(777, rel=0.02)), seen
            check(traced=True)

        def profiles_itself():
            with profile():
                spin(500)

        timing = truelap.bench(profiles_itself, budget=0.2)
        assert "tracing-unavailable" in codes(timing), timing
        check(traced=True)
    """)


@pytest.mark.skipif(not NSYS, reason="needs Nsight Systems")
def test_under_nsight_systems(tmp_path):
    options = ["--trace=cuda", "--sample=none", "--cpuctxsw=none", f"--output={tmp_path}/report"]
    printed = run_python(
        f"""{PRELUDE}
        timing = truelap.bench(spin, 1000)
        assert timing.device.median == approx(1e-3, rel=0.03), timing
        print(timing.findings)
        """,
        launcher=[NSYS, "profile", *options],
    )
    assert "Nsight is using CUPTI" in printed
    assert any(b"truelap_spin" in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_under_nsight_compute():
    options = ["--clock-control=none", "--launch-count=3", "--metrics=gpu__time_duration.sum"]
    printed = run_python(
        f"""{PRELUDE}
        timing = truelap.bench(spin, 1000)
        assert timing.device is None
        print(timing.methods["device"])
        """,
        launcher=["ncu", *options],
    )
    assert "Nsight Compute replays kernels" in printed
    assert printed.count("gpu__time_duration.sum") == 3


def test_backward_pinning_and_four_launching_threads_do_not_hang():
    run_python(f"""{PRELUDE}
        import ctypes, itertools, threading
        from concurrent.futures import ThreadPoolExecutor
        from torch.utils.data import DataLoader

        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))).cuda()
        loader = DataLoader(torch.randn(4096, 64), 8, num_workers=2, pin_memory=True)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        x = torch.zeros(4, 1024, device="cuda")
        holding_the_gil = ctypes.PyDLL("libcuda.so.1").cuMemsetD8Async

        def launch(row):
            for _ in range(100):
                spin(1)
                row.add_(1)
                address = ctypes.c_uint64(row.data_ptr())
                assert holding_the_gil(address, 0, ctypes.c_size_t(8), None) == 0

        def step():
            launchers = [pool.submit(launch, row) for row in x]
            model(next(batches).cuda(non_blocking=True)).sum().backward()
            for launcher in launchers:
                launcher.result()

        with ThreadPoolExecutor(4) as pool:
            for _ in range(15):
                timing = truelap.bench(step, budget=0.3)
                assert sum(k.count for k in timing.kernels if k.name == "truelap_spin") == 400

            # CUPTI also attaches and detaches while other threads are in the middle of launching.
            stop = threading.Event()
            def keep_launching(row):
                while not stop.is_set():
                    launch(row)
            launchers = [pool.submit(keep_launching, row) for row in x]
            try:
                for _ in range(100):
                    truelap.bench(spin, 20, budget=0.02)
            finally:
                stop.set()
            for launcher in launchers:
                launcher.result()
        assert truelap.bench(spin, 100).device.median == approx(100e-6, rel=0.02)
    """)


def test_sharing_blocking_launches_and_a_fault_on_the_gpu(spin):
    run_python(
        f"""{PRELUDE}
        import os, pytest
        timing = truelap.bench(spin, 500)
        assert "shared-device" in codes(timing), timing
        assert timing.device.median == approx(500e-6, rel=0.02)

        os.environ["TRUELAP_NO_CUPTI"] = "1"
        assert "launches block" in truelap.bench(spin, 500).methods["device"]
        del os.environ["TRUELAP_NO_CUPTI"]

        x, indices = torch.ones(4, device="cuda"), iter(range(100))
        with pytest.raises(torch.AcceleratorError, match="device-side assert"):
            truelap.bench(lambda: x[torch.tensor([next(indices)], device="cuda")], warmup=0)
        """,
        CUDA_LAUNCH_BLOCKING="1",
    )


def test_doctor_needs_no_framework_and_no_compiler():
    printed = run_python("""
        import sys
        from truelap.cli import main
        assert main(["doctor"]) == 0
        assert not {"torch", "cupy", "jax", "triton"} & set(sys.modules)
    """)
    assert "cuda:0 kernel on a side stream" in printed
    assert "Healthy" in printed
