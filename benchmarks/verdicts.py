"""Workloads whose bound is known by construction: does `bench(explain=True)` name it?"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import cupy
import torch
import triton
import triton.language as tl

import truelap
from benchmarks.common import print_table, print_target
from benchmarks.workloads import host, spinner
from examples.models import ready, shufflenet_v2

_CAUTIOUS = ("device-bound", "unknown")


@dataclass(frozen=True)
class Bound:
    name: str
    fn: Callable[[], object]
    counts: dict[str, float] = field(default_factory=dict)
    warns: tuple[str, ...] = ()
    """The findings that are true of it."""


@triton.jit
def scale(source, target, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, 2 * tl.load(source + offsets))


def rand(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def as_graph(fn: Callable[[], object]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fn()
    return graph.replay


def compute_bound() -> Iterator[Bound]:
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        a = rand(4096 if dtype == torch.bfloat16 else 2048, 4096, dtype=dtype)
        name = f"matmul, {str(dtype).removeprefix('torch.')}"
        warns = ("slow-precision",) if dtype == torch.float32 else ()
        yield Bound(name, lambda a=a: a @ a.T, warns=warns)
    last = torch.channels_last
    images = rand(64, 512, 28, 28, dtype=torch.float16).to(memory_format=last)
    filters = rand(512, 512, 3, 3, dtype=torch.float16).to(memory_format=last)
    yield Bound("wide 3x3 convolution, float16", lambda: torch.conv2d(images, filters, padding=1))
    body = "float s = x, t = x; for (int i = 0; i < 4096; i++) s = s * t + 1; y = s;"
    horner, x = cupy.ElementwiseKernel("float32 x", "float32 y", body), cupy.zeros(1 << 22, "f4")
    yield Bound("CuPy polynomial, FLOPs given", lambda: horner(x), {"flops": 2 * 4096 * x.size})


def memory_bound() -> Iterator[Bound]:
    x, y = rand(1 << 27), rand(1 << 27)
    yield Bound("add, 512 MB each", lambda: x + y)
    yield Bound("sum, 512 MB", lambda: x.sum())
    yield Bound("matrix by vector", lambda: x.view(8192, -1) @ y[:16384])
    fused = torch.compile(lambda x: (x * 2 + 1).relu() * 3)
    yield Bound("compiled chain of four", lambda: fused(x))
    moved = {"nbytes": 2 * x.nbytes}
    yield Bound("Triton scale, bytes given", lambda: scale[(1 << 17,)](x, y, 1024), moved)
    small = rand(torch.cuda.get_device_properties(0).L2_cache_size // 12)
    replay = as_graph(lambda: [small.neg_() for _ in range(20)])
    yield Bound("20 passes within L2, bytes given", lambda: replay(), {"nbytes": 40 * small.nbytes})


def underfilled() -> Iterator[Bound]:
    spin, rows, tiny = spinner(), rand(4, 1 << 20), rand(64)
    yield Bound("one thread spinning", lambda: spin(500))
    yield Bound("softmax of four long rows", lambda: rows.softmax(1))
    yield Bound("graph of 200 tiny adds", as_graph(lambda: [tiny + 1 for _ in range(200)]))


def device_bound() -> Iterator[Bound]:
    """Full grids, limited by something that is neither FLOP/s nor bandwidth."""
    total, ones = rand(1), rand(1 << 18)
    same = torch.zeros(1 << 18, dtype=torch.long, device="cuda")
    yield Bound("atomic adds to one address", lambda: total.scatter_add(0, same, ones))
    body = "long long t = clock64(); while (clock64() - t < 400000); y = x;"
    idle, x = cupy.ElementwiseKernel("int32 x", "int32 y", body), cupy.zeros(1 << 18, "i4")
    yield Bound("every thread spinning", lambda: idle(x), warns=("slower-when-traced",))


def transfer_bound() -> Iterator[Bound]:
    pinned, there = torch.empty(1 << 24).pin_memory(), rand(1 << 24)
    yield Bound("upload and add", lambda: pinned.to("cuda", non_blocking=True) + 1)
    yield Bound("download", lambda: pinned.copy_(there, non_blocking=True))


def launch_bound() -> Iterator[Bound]:
    tiny, (model, image) = rand(64), ready(shufflenet_v2())
    yield Bound("100 tiny adds", lambda: [tiny + 1 for _ in range(100)])
    yield Bound("ShuffleNetV2, batch 1", lambda: model(image))
    yield Bound(
        "ShuffleNetV2, then one item()", lambda: model(image).sum().item(), warns=("synchronizes",)
    )


def host_bound() -> Iterator[Bound]:
    tiny = rand(64)
    yield Bound("2 ms of Python, one add", lambda: (host(2000), tiny + 1))
    yield Bound("5 ms asleep, 100 adds", lambda: (time.sleep(5e-3), [tiny + 1 for _ in range(100)]))


def sync_bound() -> Iterator[Bound]:
    spin, tiny, warns = spinner(), rand(64), ("synchronizes",)
    yield Bound("50 times item()", lambda: [tiny.sum().item() for _ in range(50)], warns=warns)
    for name, wait in (("synchronize()", torch.cuda.synchronize), ("cpu()", tiny.cpu)):
        yield Bound(
            f"1 ms kernel, {name}, 1 ms of Python",
            lambda wait=wait: (spin(1000), wait(), host(1000)),
            warns=warns,
        )


def shares(timing: truelap.Timing) -> list[str]:
    if (roofline := timing.roofline) is None:
        return [""] * 3
    rates = [rate and rate.share for rate in (roofline.compute, roofline.memory)]
    return ["" if share is None else f"{share:.0%}" for share in (*rates, roofline.fill)]


def main() -> None:
    rows, right, wrong, alarms = [], 0, 0, 0
    suites = launch_bound, host_bound, sync_bound, transfer_bound, underfilled, device_bound
    for suite in (*suites, memory_bound, compute_bound):
        known = suite.__name__.replace("_", "-")
        for bound in suite():
            time.sleep(0.5)  # lets the last workload's power cap lift
            timing = truelap.bench(bound.fn, explain=True, **bound.counts)
            unexpected = [f for f in timing.findings if f.code not in bound.warns]
            right += timing.verdict == known
            wrong += timing.verdict not in (known, *_CAUTIOUS)
            alarms += bool(unexpected)
            if unexpected or timing.verdict != known:
                print(timing)
            codes = " ".join(finding.code for finding in timing.findings)
            rows.append((bound.name, known, timing.verdict, *shares(timing), codes))
    print_table(("Workload", "Known", "Verdict", "Compute", "Memory", "Grids", "Findings"), rows)
    print_target("right, all but one", f"{right} of {len(rows)}", right >= len(rows) - 1)
    print_target("confidently wrong", str(wrong), wrong == 0)
    print_target("workloads with an unexpected warning", str(alarms), alarms == 0)


if __name__ == "__main__":
    main()
