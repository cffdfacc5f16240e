"""Wall, host and pipelined time, with no instrument running."""

import math
import threading
from dataclasses import dataclass
from statistics import median

from truelap.measure.job import Job, time_calls, turns
from truelap.stats.series import INTERVAL_BATCHES, drift

STEADY_WITHIN = 0.10
# Reading the clock takes some 50 ns, a thousandth of this.
_BATCH_LENGTH = 50e-6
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


def sample(job: Job, count: int, limit: float) -> Samples:
    """Time `count` calls one by one, or as many as fit in `limit` seconds; always at least one."""
    now = job.backend.now
    began = now()
    deadline = began + limit
    can_batch = job.back_to_back and not job.asynchronous
    host: list[float] = []
    wall: list[float] = []
    batch, left_threads, threads = 1, 0, set(threading.enumerate())
    while True:
        returned, finished = time_calls(job, batch)
        if can_batch and finished < _BATCH_LENGTH / 2 and batch < _LARGEST_BATCH:
            # Start again, or samples would be kept by how slow they were.
            batch = min(_LARGEST_BATCH, math.ceil(batch * _BATCH_LENGTH / max(finished, 1e-7)))
            host, wall, left_threads, began = [], [], 0, now()
            continue
        host.append(returned / batch)
        wall.append(finished / batch)
        earlier_threads, threads = threads, set(threading.enumerate())
        left_threads += bool(threads - earlier_threads)
        moment = now()
        cost = (moment - began) / len(wall)
        if len(wall) >= count or moment + cost > deadline:
            return Samples(host, wall, batch, cost, left_threads > max(1, len(wall) / 2))


def sample_until_steady(job: Job, count: int, limit: float) -> tuple[Samples, list[float]]:
    """Sample afresh, for twice as long, while times drift. Also returns the times set aside."""
    deadline = job.backend.now() + limit
    set_aside: list[float] = []
    while True:
        samples = sample(job, count, deadline - job.backend.now())
        count = 2 * len(samples.wall)
        out_of_time = job.backend.now() + count * samples.cost > deadline
        if out_of_time or abs(drift(samples.wall)) <= STEADY_WITHIN:
            return samples, set_aside
        set_aside += samples.wall


def sample_pipelined(job: Job, wall: list[float], calls: int, limit: float) -> list[float]:
    """A call's share in blocks of `calls` calls that nothing waits between."""
    alone = median(wall)
    shares = []
    for _ in turns(job.backend, INTERVAL_BATCHES, limit):
        returned, finished = time_calls(job, calls)
        # A block takes as long as one call alone plus the others' shares, so filling and draining
        # the queue cancel out. No call's share is less than the host spends on it.
        shares.append(max((finished - alone) / (calls - 1), returned / calls))
    return shares
