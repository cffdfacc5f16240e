"""How long a timer takes to answer for a short kernel, after first use."""

from statistics import median

import torch
from triton.testing import do_bench

import truelap
from benchmarks.common import print_table, print_target, seconds_for
from benchmarks.workloads import spinner

REPEATS = 9


def main() -> None:
    spin = spinner()
    x = torch.randn(1024, device="cuda")
    a, b = torch.randn(10000, 500, device="cuda"), torch.randn(500, 200, device="cuda")
    workloads = {
        "add, 1024 floats": lambda: x + x,
        "spin 20": lambda: spin(20),
        "matmul, 10000x500x200": lambda: a @ b,
        "spin 100": lambda: spin(100),
    }
    rows, ratios = [], []
    for name, fn in workloads.items():
        times = []
        for timer in (do_bench, truelap.do_bench, truelap.bench):
            timer(fn)
            times.append(median(seconds_for(timer, fn) for _ in range(REPEATS)))
        ratios.append([time / times[0] for time in times])
        rows.append([name, *(f"{1e3 * t:.1f} ms ({t / times[0]:.3f})" for t in times)])
    print_table(["Kernel", "Triton's do_bench", "truelap.do_bench", "truelap.bench"], rows)
    _, quick, whole = map(max, zip(*ratios, strict=True))
    print_target("do_bench in 1/10 of Triton's time", f"{quick:.3f} at worst", quick <= 0.1)
    print_target("bench in 1/2 of Triton's time", f"{whole:.3f} at worst", whole <= 0.5)


if __name__ == "__main__":
    main()
