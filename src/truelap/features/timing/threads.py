"""Several host threads calling at once, each on a stream of its own."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from itertools import chain
from statistics import median
from typing import Any, NamedTuple

from truelap.backends import devices
from truelap.backends.pytorch import modes
from truelap.core.estimate import estimate
from truelap.features.timing.result import Threaded
from truelap.measure.workload import Workload, turns

_ROUNDS = 5  # throughput is their median, which ignores a disturbed round
_ROUNDS_WITH_SETUP = 200  # at most; more are needed, as each has only one call a thread
_MOST_SAMPLES = 5000  # latencies to keep, so that a saved result stays small
_PROBES = 5  # calls that vote on whether the work stays on its thread's stream
_IDLE_WAIT = 50e-6  # seconds, at most, that waiting for an idle GPU takes


class _Worker(NamedTuple):
    thread: ThreadPoolExecutor
    wait: Callable[[], None]  # waits for this thread's GPU work


def sample_threads(workload: Workload, count: int, budget: float) -> tuple[Threaded, bool]:
    """Time `count` threads at once. Also returns whether their work kept to their own streams."""
    with _workers(workload, count) as workers:
        first = workers[0]
        probe = first.thread.submit(_keeps_to_stream, workload, first.wait, budget / 10)
        on_own_stream = probe.result()
        if not on_own_stream:
            workers = [worker._replace(wait=workload.backend.wait) for worker in workers]
        _, alone = _rounds(workload, workers[:1], 0.3 * budget)
        latencies, throughput = _rounds(workload, workers, 0.6 * budget)
    kept = latencies[:: len(latencies) // _MOST_SAMPLES + 1]
    return Threaded(count, estimate(kept), throughput, alone), on_own_stream


@contextmanager
def _workers(workload: Workload, count: int) -> Iterator[list[_Worker]]:
    """Threads that last for all rounds, because libraries keep handles for each thread."""
    callers_modes = modes.of_this_thread()
    device = devices.current() if workload.backend.asynchronous else None

    def enter(state: ExitStack, number: int) -> Callable[[], None]:
        state.enter_context(devices.made_current(device))
        state.enter_context(callers_modes())
        wait_for_own = workload.backend.own_stream(number)
        # Threads make this call one by one, so each gets its earlier cuBLAS handle and workspace.
        workload.finish(workload.fn(*workload.prepare()), 0.0)
        return wait_for_own

    with ExitStack() as cleanup:
        workers = []
        for number in range(count):
            thread, state = cleanup.enter_context(ThreadPoolExecutor(1, "truelap")), ExitStack()
            # Ctrl-C while a thread starts leaves it unjoined, so its first task is an empty one.
            thread.submit(lambda: None).result()
            cleanup.callback(thread.submit, state.close)
            workers.append(_Worker(thread, thread.submit(enter, state, number).result()))
        yield workers


def _keeps_to_stream(workload: Workload, wait_for_own: Callable[[], None], limit: float) -> bool:
    now, overran = workload.backend.now, []
    for _ in turns(workload.backend, _PROBES, limit):
        args = workload.prepare()
        began = now()
        workload.settle(workload.fn(*args))
        wait_for_own()
        own_done = now()
        workload.backend.wait()
        all_done = now()
        workload.backend.wait()  # what waiting costs on this host when nothing runs
        overrun = (all_done - own_done) - (now() - all_done)
        overran.append(overrun > max(_IDLE_WAIT, (own_done - began) / 10))
    return sum(overran) <= len(overran) / 2


def _rounds(
    workload: Workload, workers: Sequence[_Worker], limit: float
) -> tuple[list[float], float]:
    """Latencies, and calls a second. With setup or a cache flush, a round has one call a thread."""
    length = limit / (_ROUNDS + 1) if workload.back_to_back else 0.0
    _round(workload, workers, length)  # allocators grow when calls overlap
    most = _ROUNDS if workload.back_to_back else _ROUNDS_WITH_SETUP
    rounds = [_round(workload, workers, length) for _ in turns(workload.backend, most, limit)]
    rates = [len(latencies) / seconds for latencies, seconds in rounds]
    return list(chain.from_iterable(latencies for latencies, _ in rounds)), median(rates)


def _round(
    workload: Workload, workers: Sequence[_Worker], length: float
) -> tuple[list[float], float]:
    """Each call's latency, and the time from the first call to the end of the last."""
    now, stop = workload.backend.now, threading.Event()
    arguments = [workload.prepare() for _ in workers]
    released: list[float] = []
    together = threading.Barrier(len(workers), lambda: released.append(now()))

    def call_for_a_while(worker: _Worker, args: tuple[Any, ...]) -> list[float]:
        """The end of each call. The next is timed from then, so waiting for the GIL counts."""
        together.wait()
        ends: list[float] = []
        while not ends or (ends[-1] - released[0] < length and not stop.is_set()):
            workload.settle(workload.fn(*args))
            worker.wait()
            ends.append(now())
        return ends

    try:
        futures = [
            worker.thread.submit(call_for_a_while, worker, args)
            for worker, args in zip(workers, arguments, strict=True)
        ]
        wait(futures, return_when=FIRST_EXCEPTION)
    finally:
        stop.set()
        if not released:  # Ctrl-C came before all had started
            together.abort()
    ended = [future.result() for future in futures]
    latencies = [b - a for ends in ended for a, b in zip(released + ends, ends, strict=False)]
    return latencies, max(ends[-1] for ends in ended) - released[0]
