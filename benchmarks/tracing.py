"""Does tracing slow the kernels that it times? The peer is two events around many plain calls."""

import time
from collections.abc import Callable
from statistics import median

import torch

import truelap
from benchmarks import verdicts
from benchmarks.common import print_table, print_target
from benchmarks.verdicts import Bound, rand, scale

CALLS, ROUNDS = 20, 5


def untraced(fn: Callable[[], object]) -> float:
    """Seconds a call. The calls queue up behind a wait, so the host's delays stay out."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(20_000_000)
    start.record()
    for _ in range(CALLS):
        fn()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / CALLS


def workloads() -> list[Bound]:
    x, y = rand(1 << 24), rand(1 << 24)
    small_blocks = [
        Bound(f"Triton scale, blocks of {n}", lambda n=n: scale[(len(x) // n,)](x, y, n))
        for n in (16, 128, 1024)
    ]
    suites = verdicts.compute_bound, verdicts.memory_bound, verdicts.underfilled
    return [*(b for suite in (*suites, verdicts.device_bound) for b in suite()), *small_blocks]


def main() -> None:
    rows, silent, false = [], 0, 0
    for bound in workloads():
        time.sleep(0.5)  # lets the last workload's power cap lift
        timing = truelap.bench(bound.fn)
        assert timing.device
        traced, plain = timing.device.median, median(untraced(bound.fn) for _ in range(ROUNDS))
        warned = any(finding.code == "slower-when-traced" for finding in timing.findings)
        silent += traced > 1.15 * plain and not warned
        false += traced < 1.05 * plain and warned
        times = (f"{1e6 * seconds:.1f}" for seconds in (traced, timing.pipelined.median, plain))
        rows.append((bound.name, *times, f"{traced / plain:.3f}", "yes" if warned else ""))
    print_table(("Workload", "Device, µs", "Pipelined", "Events", "Ratio", "Warned"), rows)
    print_target("over 15% too high without a warning", str(silent), silent == 0)
    print_target("warned though within 5%", str(false), false == 0)


if __name__ == "__main__":
    main()
