"""`compare` on identical code and on a planted 2%, beside timing one and then the other.

With "cpu" as its argument it uses the CPU and torch's Timer, else the GPU and do_bench.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import fmean

import torch
from torch.utils.benchmark import Timer

import truelap
from benchmarks.common import print_table, print_target, seconds_for

TRIALS, PEER_TRIALS = 200, 25
# An inconclusive trial would otherwise take the default five seconds.
BUDGET = 0.5
LOAD = """
import random, time, torch
x = torch.ones(1 << 26 if "{device}" == "cuda" else 1 << 22, device="{device}")
print(flush=True)
while True:
    time.sleep(random.uniform(0.02, 0.2))
    until = time.monotonic() + random.uniform(0.02, 0.2)
    while time.monotonic() < until:
        x.neg().sum().item()
"""
Work = Callable[[float], Callable[[], object]]
"""Makes a workload of about 100 µs times a factor."""


def on_cpu() -> Work:
    def loop(count: int) -> None:
        for _ in range(count):
            abs(-1)

    count = 1000 * 100e-6 / truelap.bench(loop, 1000).wall.median
    return lambda factor: partial(loop, round(count * factor))


def on_gpu() -> Work:
    x = torch.ones(1 << 28, device="cuda")
    count = x.numel() * 100e-6 / truelap.bench(x.neg_).device.median
    return lambda factor: partial(lambda part: (part.neg_(), None)[1], x[: int(count * factor)])


def peer_on_cpu(fn: Callable[[], object]) -> float:
    return Timer("fn()", globals={"fn": fn}).blocked_autorange().median


def peer_on_gpu(fn: Callable[[], object]) -> float:
    from triton.testing import do_bench

    return do_bench(fn, return_mode="median")


@contextmanager
def coming_and_going(device: str) -> Iterator[None]:
    command = [sys.executable, "-c", LOAD.format(device=device)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as load:
        try:
            load.stdout.readline()
            yield
        finally:
            load.kill()


def trials(count: int, judge: Callable[[], str]) -> tuple[list[str], float]:
    began = time.perf_counter()
    verdicts = [judge() for _ in range(count)]
    return verdicts, (time.perf_counter() - began) / count


def main(device: str = "cuda") -> None:
    work, peer = (on_cpu(), peer_on_cpu) if device == "cpu" else (on_gpu(), peer_on_gpu)
    seconds_for(peer, work(1))

    def ours(factor: float, **options: float) -> str:
        return truelap.compare({"a": work(1), "b": work(factor)}, **options)["b"].verdict

    def theirs(factor: float) -> str:
        """The same band of 1%, on the two medians."""
        first = peer(work(1))
        ratio = peer(work(factor)) / first
        return "slower" if ratio > 1.01 else "faster" if ratio < 1 / 1.01 else "equivalent"

    rows, targets = [], []
    for case, factor, load in (
        ("planted 2%", 1.02, nullcontext()),
        ("identical", 1, nullcontext()),
        ("identical, with load", 1, coming_and_going(device)),
    ):
        count, options = (TRIALS // 2, {}) if factor > 1 else (TRIALS, {"budget": BUDGET})
        with load:
            results = {
                "compare": trials(count, partial(ours, factor, **options)),
                "peer": trials(PEER_TRIALS, partial(theirs, factor)),
            }
        for timer, (verdicts, seconds) in results.items():
            counts = map(verdicts.count, ("slower", "faster", "equivalent", "inconclusive"))
            rows.append((case, timer, len(verdicts), *counts, f"{1e3 * seconds:.0f} ms"))
        verdicts, seconds = results["compare"]
        if factor > 1:
            found, ratio = fmean(v == "slower" for v in verdicts), seconds / results["peer"][1]
            targets.append(("2% found in 95%", f"{found:.0%}", found >= 0.95))
            targets.append(("in less time than the peer", f"{ratio:.2f} of it", ratio < 1))
        else:
            false = fmean(verdict in ("slower", "faster") for verdict in verdicts)
            targets.append((f"{case}: at most 1% called different", f"{false:.1%}", false <= 0.01))
    header = (
        "Case",
        "Timer",
        "Trials",
        "Slower",
        "Faster",
        "Equivalent",
        "Inconclusive",
        "Mean time",
    )
    print_table(header, rows)
    for target in targets:
        print_target(*target)


if __name__ == "__main__":
    main(*sys.argv[1:])
