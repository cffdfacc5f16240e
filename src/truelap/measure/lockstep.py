"""The passes of `bench` for ranks that must all make the same calls.

No rank's own clock decides anything: each count comes from figures that all ranks share.
"""

import math
from statistics import median

from truelap.backends.backend import Unavailable
from truelap.backends.pytorch.team import Team
from truelap.core.stats.series import INTERVAL_BATCHES
from truelap.measure.budget import Plan
from truelap.measure.device_clock import Gated, Traced, trace_call
from truelap.measure.host_clock import Samples, sample, sample_pipelined
from truelap.measure.warmup import Warmup
from truelap.measure.workload import Job, time_calls

_SETTLED_WITHIN = 0.05
_ROUNDS_OF_GRACE = 3


def warm_up(job: Job, team: Team, plan: Plan, seconds: float | None) -> Warmup:
    """Its pilot is the slowest rank's."""
    times: list[float] = []
    count, spent, previous = 1, 0.0, math.inf
    least, most = (plan.shortest_pass, plan.warmup_limit) if seconds is None else (seconds,) * 2
    while True:
        own = sample(job, count, math.inf)
        times += own.wall
        pilot = max(team.gather(own), key=lambda samples: samples.cost)
        spent, latest = spent + count * pilot.cost, median(pilot.wall)
        settled = count > 1 and latest >= (1 - _SETTLED_WITHIN) * previous and spent >= least
        # Early calls connect ranks and compile, which can take longer than the whole budget.
        still_falling = latest < previous / 2 and len(times) < _ROUNDS_OF_GRACE and seconds is None
        if settled or (spent + pilot.cost > most and not still_falling):
            return Warmup(times, pilot)
        count, previous = _affordable(max(3, 2 * count), most - spent, pilot), latest


def sample_device(job: Job, plan: Plan, pilot: Samples) -> Traced | Gated | None:
    """A rank that cannot trace still makes the calls."""
    left, found = 1 + _affordable(plan.traced_calls, plan.device_limit, pilot), None
    if job.backend.asynchronous:
        try:
            with job.backend.trace("waits") as tracer:
                while left:
                    left -= 1
                    trace_call(job, tracer)
            return Traced(tracer.calls[1:])
        except Unavailable as error:
            reason = Unavailable("events cannot time ranks that wait for each other")
            found = Gated(error.with_traceback(None), ungateable=reason)
    for _ in range(left):
        time_calls(job)
    return found


def sample_wall(job: Job, plan: Plan, pilot: Samples) -> Samples:
    limit = plan.wall_limit(math.inf, job.back_to_back)
    return sample(job, _affordable(plan.sample_count(pilot), limit, pilot), math.inf)


def sample_back_to_back(job: Job, plan: Plan, pilot: Samples, own: Samples) -> list[float] | None:
    if not job.back_to_back:
        return None
    calls = plan.block_length(median(pilot.wall))
    blocks = _affordable(INTERVAL_BATCHES, plan.pipelined_limit / calls, pilot)
    return [sample_pipelined(job, own.wall, calls, 0.0)[0] for _ in range(blocks)]


def _affordable(wanted: int, seconds: float, pilot: Samples) -> int:
    return max(1, min(wanted, int(seconds / pilot.cost)))
