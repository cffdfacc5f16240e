"""Wall, host and pipelined time, with no instrument running."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from truelap.core.stats.series import INTERVAL_BATCHES, drift
from truelap.measure.workload import Workload, time_calls, turns

STEADY_WITHIN = 0.10
# Reading the clock takes some 50 ns, a thousandth of this.
BATCH_LENGTH = 50e-6
_LARGEST_BATCH = 1 << 14


@dataclass(frozen=True)
class Samples:
    host: list[float]
    wall: list[float]
    batch: int
    """Calls in a sample."""
    cost: float
    """Seconds that taking a sample takes, with setup and flushing."""
    left_threads: bool
    """Whether most calls left a thread of their own running."""
    yardstick: list[float]
    """After each sample, the time of a fixed loop: how fast the host itself was then."""
    computing: bool = False
    """Whether the calling thread spent most of the time on the CPU."""

    @property
    def host_pace(self) -> float | None:
        """None if the host's speed can hardly matter."""
        return matching_pace(self.wall, self.yardstick) if self.computing else None

    @property
    def own_drift(self) -> float:
        """The drift of wall time, unless it is gone once each sample is set against the yardstick.

        Shared and virtual cores change speed all the time. The interval shows that, and it is no
        fault of the code.
        """
        change, left = drift(self.wall), drift(_in_yardsticks(self.wall, self.yardstick))
        explained = abs(change) > STEADY_WITHIN >= abs(left) or change * left <= 0
        return 0.0 if explained else change


def sample(workload: Workload, count: int, limit: float) -> Samples:
    """Time `count` calls one by one, or as many as fit in `limit` seconds; always at least one."""
    now = workload.backend.now
    began = now()
    deadline, cpu_began = began + limit, time.thread_time()
    can_batch = workload.can_batch
    host: list[float] = []
    wall: list[float] = []
    yardstick: list[float] = []
    batch, left_threads, threads = 1, 0, set(threading.enumerate())
    while True:
        returned, finished = time_calls(workload, batch)
        too_short = finished < (BATCH_LENGTH / 2 if wall else BATCH_LENGTH)
        if can_batch and too_short and batch < _LARGEST_BATCH:
            # Only double, as the next calls may be slow ones. And start again, or samples would be
            # kept by how slow they were.
            batch *= 2
            host, wall, yardstick, left_threads, began = [], [], [], 0, now()
            continue
        host.append(returned / batch)
        wall.append(finished / batch)
        yardstick.append(time_yardstick(now))
        earlier_threads, threads = threads, set(threading.enumerate())
        left_threads += bool(threads - earlier_threads)
        moment = now()
        cost = (moment - began) / len(wall)
        if len(wall) >= count or moment + cost > deadline:
            # If calls have slowed since the batch was chosen, the next one will be smaller.
            cost = min(cost, max(cost / batch, 2 * BATCH_LENGTH))
            leaves_threads = left_threads > max(1, len(wall) / 2)
            computing = time.thread_time() - cpu_began > (moment - began) / 4
            return Samples(host, wall, batch, cost, leaves_threads, yardstick, computing)


def matching_pace(times: Sequence[float], yardsticks: Sequence[float]) -> float | None:
    """The yardstick that goes with the median time, even if the host changed speed half way."""
    ratios = _in_yardsticks(times, yardsticks)
    return median(times) / median(ratios) if ratios else None


def _in_yardsticks(times: Sequence[float], yardsticks: Sequence[float]) -> list[float]:
    return [t / y for t, y in zip(times, yardsticks, strict=True) if t and y]


def time_yardstick(now: Callable[[], float]) -> float:
    return min(_time_fixed_loop(now), _time_fixed_loop(now))


def _time_fixed_loop(now: Callable[[], float]) -> float:
    began = now()
    for i in range(40):
        str(i)
    return now() - began


def sample_until_steady(
    workload: Workload, count: int, limit: float
) -> tuple[Samples, list[float]]:
    """Sample afresh, for twice as long, while times drift. Also returns the times set aside."""
    deadline = workload.backend.now() + limit
    set_aside: list[float] = []
    while True:
        samples = sample(workload, count, deadline - workload.backend.now())
        count, change = 2 * len(samples.wall), samples.own_drift
        # After a slow start, half as many samples of the fast kind are the better answer.
        needed = count * samples.cost if change > 0 else count * samples.cost * (1 + change) / 4
        if workload.backend.now() + needed > deadline or abs(change) <= STEADY_WITHIN:
            return samples, set_aside
        set_aside += samples.wall


def sample_pipelined(
    workload: Workload, wall: list[float], calls: int, limit: float
) -> list[float]:
    """A call's share in blocks of `calls` calls that nothing waits between."""
    alone = median(wall)
    shares = []
    for _ in turns(workload.backend, INTERVAL_BATCHES, limit):
        returned, finished = time_calls(workload, calls)
        # A block takes as long as one call alone plus the others' shares, so filling and draining
        # the queue cancel out. The bounds hold if the machine's speed has changed since `alone`.
        share = (finished - alone) / (calls - 1)
        shares.append(min(max(share, returned / calls), finished / calls))
    return shares
