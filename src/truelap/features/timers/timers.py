"""The common ways of timing a call, each as people write it. All give seconds a call."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from statistics import fmean
from typing import Any

from truelap.backends import pytorch
from truelap.core.errors import Unavailable
from truelap.measure.workload import Workload, time_calls, turns


@dataclass(frozen=True)
class Variant:
    whole_loop: bool
    synchronised: bool


def host_timer(workload: Workload, calls: int, variant: Variant) -> float:
    if variant.whole_loop:
        returned, finished = time_calls(workload, calls)
        return (finished if variant.synchronised else returned) / calls
    now, readings = workload.backend.now, []
    with _drained(workload) as last:
        for _ in range(calls):
            began = now()
            last[0] = workload.fn(*workload.args)
            returned = now()
            readings.append(
                (workload.finish(last[0], returned) if variant.synchronised else returned) - began
            )
    return fmean(readings)


def cuda_events(workload: Workload, calls: int, variant: Variant, device: str | None) -> float:
    """Unsynchronised events around each call are read after one wait at the very end."""
    if device is None:
        raise Unavailable("the call does no work on an NVIDIA GPU")
    if variant.whole_loop and not variant.synchronised:
        raise Unavailable("an event has no time until the GPU has reached it")
    pairs, calls_in_pair = (1, calls) if variant.whole_loop else (calls, 1)
    with workload.backend.stopwatches(device, pairs) as watches:
        with _drained(workload) as last:
            for watch in watches:
                watch.start()
                for _ in range(calls_in_pair):
                    last[0] = workload.fn(*workload.args)
                watch.stop()
                if variant.synchronised:
                    workload.finish(last[0], 0.0)
        return sum(watch.elapsed() for watch in watches) / calls


def torch_timer(workload: Workload, calls: int, variant: Variant) -> float:
    if not pytorch.loaded():
        raise Unavailable("the program has not imported PyTorch")
    if not variant.synchronised:
        raise Unavailable("it always synchronises")
    options: dict[str, Any] = {
        "globals": {"call": partial(workload.fn, *workload.args)},
        "num_threads": import_module("torch").get_num_threads(),  # its default is one
    }
    if not workload.backend.asynchronous:  # PyTorch's default clock would start CUDA
        options["timer"] = time.perf_counter
    timer = import_module("torch.utils.benchmark").Timer("call()", **options)
    with _drained(workload):
        if variant.whole_loop:
            return float(timer.timeit(calls).mean)
        # Each reading makes two more calls, to warm up.
        return fmean(timer.timeit(1).mean for _ in range(max(1, calls // 3)))


def growing_loops(
    workload: Workload, longest: int, rounds: int, limit: float
) -> dict[int, list[float]]:
    """Times of synchronised loops by their length. Lengths take turns, so that drift hits all."""
    lengths = [1 << power for power in range(longest.bit_length())]
    loops: dict[int, list[float]] = {length: [] for length in lengths}
    for _ in turns(workload.backend, rounds, limit):
        time_calls(workload)  # untimed, as the first call after the longest loop is slower
        for length in lengths:
            loops[length].append(time_calls(workload, length)[1])
    return loops


@contextmanager
def _drained(workload: Workload) -> Iterator[list[object]]:
    """Yields a place for the latest result, and waits for all work at the end."""
    last: list[object] = [None]
    yield last
    workload.finish(last[0], 0.0)
