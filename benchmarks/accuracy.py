"""Which timers read the known workloads right? All figures are microseconds."""

import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from cupyx.profiler import benchmark as cupy_benchmark
from torch.utils.benchmark import Timer
from triton.testing import do_bench, do_bench_cudagraph

import truelap
from benchmarks.common import print_table, print_target
from benchmarks.workloads import Known, known_workloads

PROFILED_CALLS = 30


def profiler_sum(known: Known) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_CALLS):
            known.fn()
            torch.cuda.synchronize()
    on_gpu = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    return sum(event.device_time for event in on_gpu) / PROFILED_CALLS


def cudagraph(known: Known) -> float | None:
    # A failed capture would leave CUDA unusable for the other timers.
    return 1e3 * do_bench_cudagraph(known.fn, return_mode="median") if known.capturable else None


def nvbench(workloads: list[Known]) -> list[float]:
    """Its cold GPU mean, at its defaults but for a 1 s timeout. It is told of the sync."""
    import cuda.bench

    def register(known: Known) -> None:
        def launch(handle: cuda.bench.Launch) -> None:
            with torch.cuda.stream(torch.cuda.ExternalStream(handle.get_stream().addressof())):
                known.fn()

        def measure(state: cuda.bench.State) -> None:
            state.exec(launch, batched=False, sync=known.synchronizes)
            torch.cuda.synchronize()

        cuda.bench.register(measure).set_name(known.name).set_timeout(1)

    for known in workloads:
        register(known)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "nvbench.json")
        cuda.bench.run_all_benchmarks(["nvbench", "--quiet", "--json", str(path)])
        saved = json.loads(path.read_text())["benchmarks"]
    return [
        1e6 * float(summary["data"][0]["value"])
        for entry in saved
        for summary in entry["states"][0]["summaries"]
        if summary["tag"] == "nv/cold/time/gpu/mean"
    ]


def main() -> None:
    workloads = known_workloads()

    def each(timer: Callable[[Known], float | None]) -> list[float | None]:
        readings = []
        for known in workloads:
            readings.append(timer(known))
            torch.cuda.synchronize()
        return readings

    columns = {
        "truelap.bench": each(lambda k: 1e6 * truelap.bench(k.fn).device.median),
        "do_bench": each(lambda k: 1e3 * do_bench(k.fn, return_mode="median")),
        "do_bench_cudagraph": each(cudagraph),
        "torch Timer": each(
            lambda k: 1e6 * Timer("fn()", globals={"fn": k.fn}).blocked_autorange().median
        ),
        "CuPy": each(
            lambda k: 1e6 * statistics.median(cupy_benchmark(k.fn, n_repeat=100).gpu_times[0])
        ),
        "NVBench": nvbench(workloads),
        # These two come last: they leave CUPTI attached, which slows launches.
        "truelap.do_bench": each(lambda k: 1e3 * truelap.do_bench(k.fn, return_mode="median")),
        "torch.profiler": each(profiler_sum),
    }
    right = {
        name: sum(k.is_right(reading) for k, reading in zip(workloads, column, strict=True))
        for name, column in columns.items()
    }
    rows = [
        [k.name, k.microseconds, *("n/a" if r is None else f"{r:.1f}" for r in readings)]
        for k, *readings in zip(workloads, *columns.values(), strict=True)
    ]
    print_table(["Workload", "Truth", *columns], [*rows, ["**Right**", "", *right.values()]])
    ours = right["truelap.bench"]
    print_target("12 of 12 known workloads right", f"{ours} of 12", ours == 12)


if __name__ == "__main__":
    main()
