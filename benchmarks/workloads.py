"""Twelve workloads whose GPU-busy time is known by construction."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from truelap.backends.cuda import driver, kernels


@dataclass(frozen=True)
class Known:
    name: str
    fn: Callable[[], object]
    microseconds: float
    in_series: int = 1
    capturable: bool = True
    synchronizes: bool = False

    def is_right(self, microseconds: float | None) -> bool:
        """Within 2%, plus 1 µs for each kernel in series: a spin overshoots by about 0.6 µs."""
        tolerance = 0.02 * self.microseconds + self.in_series
        return microseconds is not None and abs(microseconds - self.microseconds) <= tolerance


def spinner() -> Callable[..., None]:
    """A function that keeps one GPU thread busy for so many µs, on PyTorch's current stream."""
    torch.zeros(1, device="cuda")
    context = driver.open_context(0)
    prepared = cache(lambda microseconds: kernels.spin(context, microseconds / 1e6))

    def spin(microseconds: float, stream: torch.cuda.Stream | None = None) -> None:
        prepared(microseconds)((stream or torch.cuda.current_stream(0)).cuda_stream)

    spin(1)
    return spin


def host(microseconds: float) -> None:
    until = time.perf_counter() + microseconds / 1e6
    while time.perf_counter() < until:
        pass


def known_workloads() -> list[Known]:
    spin = spinner()
    left, right = torch.cuda.Stream(), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(5):
            spin(20)

    def from_thread() -> None:
        thread = threading.Thread(target=spin, args=(300,))
        thread.start()
        thread.join()

    def with_sync() -> None:
        spin(100)
        torch.cuda.synchronize()
        host(100)
        spin(100)

    return [
        *(Known(f"spin {n}", lambda n=n: spin(n), n) for n in (5, 20, 1000, 20000)),
        Known("host 300, spin 20", lambda: (host(300), spin(20)), 20),
        Known("spin 20, host 300, spin 20", lambda: (spin(20), host(300), spin(20)), 40, 2),
        Known("50 x spin 2", lambda: [spin(2) for _ in range(50)], 100, 50),
        Known("spin 500, side stream", lambda: spin(500, left), 500),
        Known("spin 1000, two side streams", lambda: (spin(1000, left), spin(1000, right)), 1000),
        Known("spin 300, other thread", from_thread, 300, capturable=False),
        Known("spin 100, sync, host 100, spin 100", with_sync, 200, 2, False, synchronizes=True),
        Known("graph of 5 x spin 20", graph.replay, 100, 5, capturable=False),
    ]
