"""What 100 `bench` calls leave behind, and whether a call of 100,000 kernels works.

A host's speed wanders by more than the effect, so launch cost is taken as a ratio to a twin
process that never runs truelap, in turns on the same core.
"""

import multiprocessing
import os
import time
from statistics import median

import psutil
import torch

import truelap
from benchmarks.common import print_table, print_target

LAUNCHES, TURNS, CALLS = 300, 400, 100


def launch_cost(x: torch.Tensor) -> float:
    x.add_(1)
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(LAUNCHES):
        x.add_(1)
    cost = (time.perf_counter() - began) / LAUNCHES
    torch.cuda.synchronize()
    return cost


def twin(pipe) -> None:
    x = torch.zeros(1024, device="cuda")
    while pipe.recv():
        pipe.send(launch_cost(x))


def cost_over_twin(x: torch.Tensor, pipe, twin_pid: int) -> float:
    cores = os.sched_getaffinity(0)
    for pid in (0, twin_pid):
        os.sched_setaffinity(pid, {max(cores)})
    ratios = []
    for _ in range(TURNS):
        pipe.send(True)
        theirs = pipe.recv()
        ratios.append(launch_cost(x) / theirs)
    os.sched_setaffinity(0, cores)
    return median(ratios)


def memory_mb() -> tuple[float, float]:
    free, total = torch.cuda.mem_get_info()
    return psutil.Process().memory_info().rss / 1e6, (total - free) / 1e6


def main() -> None:
    pipe, far_end = multiprocessing.Pipe()
    other = multiprocessing.get_context("spawn").Process(target=twin, args=(far_end,), daemon=True)
    other.start()
    x = torch.zeros(1024, device="cuda")
    before = cost_over_twin(x, pipe, other.pid)
    rows, after = [], {}
    for timer in (truelap.bench, truelap.do_bench):
        timer(lambda: x + 1)
        start = memory_mb()
        for _ in range(CALLS):
            timer(lambda: x + 1)
        grown = [end - begin for end, begin in zip(memory_mb(), start, strict=True)]
        change = cost_over_twin(x, pipe, other.pid) / before - 1
        after[timer] = change, *grown
        rows.append([timer.__name__, f"{change:+.1%}", *(f"{mb:+.1f} MB" for mb in grown)])
    pipe.send(False)
    other.join(30)
    print_table([f"After {CALLS} calls of", "Launch cost", "Host memory", "GPU memory"], rows)
    change, host, gpu = after[truelap.bench]
    print_target("launch cost within 3% of before", f"{change:+.1%}", abs(change) <= 0.03)
    print_target("memory flat", f"host {host:+.1f} MB, GPU {gpu:+.1f} MB", max(host, gpu) < 10)

    def many_kernels() -> None:
        for _ in range(100_000):
            x.add_(1)

    began = time.perf_counter()
    counted = sum(kernel.count for kernel in truelap.bench(many_kernels).kernels)
    figure = f"{counted} counted, in {time.perf_counter() - began:.1f} s"
    print_target("a call of 100,000 kernels", figure, counted == 100_000)


if __name__ == "__main__":
    main()
