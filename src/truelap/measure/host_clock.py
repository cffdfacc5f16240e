"""Wall, host and pipelined time, with no instrument running."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from truelap.core.stats.series import INTERVAL_BATCHES, drift
from truelap.measure.workload import Workload, time_calls, turns

STEADY_WITHIN = 0.10  # relative drift over a pass; less is ordinary noise, and counts as steady
BATCH_LENGTH = 50e-6  # seconds that a sample should last: 1,000 times the cost of a clock reading
_LONGEST_LATENCY = 1e-3  # seconds, from a launch to its work and from the work back to the host
_LARGEST_BATCH = 1 << 14  # calls; it ends the doubling if the clock reads no time at all


@dataclass(frozen=True)
class Samples:
    host: list[float]
    wall: list[float]
    batch: int  # calls in a sample
    cost: float  # seconds to take one sample, with setup and cache flushing
    left_threads: bool  # whether most calls left a new thread running
    loop_times: list[float]  # the reference loop's time after each sample: the host's speed
    computing: bool = False  # whether the calling thread was on a CPU for over 25% of the time

    @property
    def host_pace(self) -> float | None:
        """The reference loop's time; None if the calls mostly sleep, so it hardly matters."""
        return host_pace_at_median(self.wall, self.loop_times) if self.computing else None

    @property
    def code_drift(self) -> float:
        """The drift of wall time, or 0 if a change in the host's own speed explains it.

        Shared and virtual cores change speed all the time. The interval shows that, and it is no
        fault of the code.
        """
        change = drift(self.wall)
        remaining = drift(_relative_times(self.wall, self.loop_times))
        explained = abs(change) > STEADY_WITHIN >= abs(remaining) or change * remaining <= 0
        return 0.0 if explained else change


def sample(workload: Workload, count: int, limit: float) -> Samples:
    """Time `count` calls one by one, or as many as fit in `limit` seconds; always at least one."""
    now = workload.backend.now
    began = now()
    deadline, cpu_began = began + limit, time.thread_time()
    can_batch = workload.can_batch
    host: list[float] = []
    wall: list[float] = []
    loop_times: list[float] = []
    batch, left_threads, threads = 1, 0, set(threading.enumerate())
    while True:
        returned, finished = time_calls(workload, batch)
        too_short = finished < (BATCH_LENGTH / 2 if wall else BATCH_LENGTH)
        if can_batch and too_short and batch < _LARGEST_BATCH:
            # Only double, as the next calls may be slow ones. And start again, or samples would be
            # kept by how slow they were.
            batch *= 2
            host, wall, loop_times, left_threads, began = [], [], [], 0, now()
            continue
        host.append(returned / batch)
        wall.append(finished / batch)
        loop_times.append(time_reference_loop(now))
        earlier_threads, threads = threads, set(threading.enumerate())
        left_threads += bool(threads - earlier_threads)
        moment = now()
        cost = (moment - began) / len(wall)
        if len(wall) >= count or moment + cost > deadline:
            # If calls have slowed since the batch was chosen, the next one will be smaller.
            cost = min(cost, max(cost / batch, 2 * BATCH_LENGTH))
            leaves_threads = left_threads > max(1, len(wall) / 2)
            computing = time.thread_time() - cpu_began > (moment - began) / 4
            return Samples(host, wall, batch, cost, leaves_threads, loop_times, computing)


def host_pace_at_median(times: Sequence[float], loop_times: Sequence[float]) -> float | None:
    """The loop time that goes with the median of `times`, even if the host changed speed."""
    ratios = _relative_times(times, loop_times)
    return median(times) / median(ratios) if ratios else None


def _relative_times(times: Sequence[float], loop_times: Sequence[float]) -> list[float]:
    return [t / loop for t, loop in zip(times, loop_times, strict=True) if t and loop]


def time_reference_loop(now: Callable[[], float]) -> float:
    """Seconds for a fixed Python loop, which show how fast the host itself is just now."""
    return min(_time_fixed_loop(now), _time_fixed_loop(now))


def _time_fixed_loop(now: Callable[[], float]) -> float:
    began = now()
    for i in range(40):
        str(i)
    return now() - began


def sample_until_steady(
    workload: Workload, count: int, limit: float
) -> tuple[Samples, list[float]]:
    """Sample afresh, for twice as long, while times drift. Also returns the discarded times."""
    deadline = workload.backend.now() + limit
    set_aside: list[float] = []
    while True:
        samples = sample(workload, count, deadline - workload.backend.now())
        count, change = 2 * len(samples.wall), samples.code_drift
        # If times are falling, even half as many samples at the new speed are the better answer.
        needed = count * samples.cost if change > 0 else count * samples.cost * (1 + change) / 4
        if workload.backend.now() + needed > deadline or abs(change) <= STEADY_WITHIN:
            return samples, set_aside
        set_aside += samples.wall


def sample_pipelined(
    workload: Workload, wall: list[float], calls: int, limit: float
) -> list[float]:
    """Seconds a call in blocks of `calls` back-to-back calls. `wall` has single calls' times."""
    alone = median(wall)
    shares = []
    for _ in turns(workload.backend, INTERVAL_BATCHES, limit):
        returned, finished = time_calls(workload, calls)
        # A block takes as long as one call alone plus the others' shares, so filling and draining
        # the queue cancel out. The bounds hold if the machine's speed has changed since `alone`.
        share = (finished - alone) / (calls - 1)
        # Host and device are two stages, so filling the queue takes about one share at most.
        least = max(returned / calls, (finished - _LONGEST_LATENCY) / (calls + 1))
        shares.append(min(max(share, least), finished / calls))
    return shares
