"""The passes of `bench` for ranks that must all make the same calls.

No rank's own clock decides anything: each count comes from figures that all ranks share.
"""

import math
from statistics import median

from truelap.backends.pytorch.team import Team
from truelap.core.errors import Unavailable
from truelap.core.stats.series import INTERVAL_BATCHES
from truelap.measure.budget import Budget
from truelap.measure.device_clock import GatedCalls, TracedCalls, trace_call
from truelap.measure.host_clock import Samples, sample, sample_pipelined
from truelap.measure.warmup import SETTLED_WITHIN, Warmup
from truelap.measure.workload import Workload, time_calls

_CALLS_OF_GRACE = 3  # these may overrun the budget: early calls connect ranks and compile


def warm_up(workload: Workload, team: Team, plan: Budget, seconds: float | None) -> Warmup:
    """Call until times settle, or for `seconds` if given. The pilot is the slowest rank's."""
    times: list[float] = []
    count, spent, previous = 1, 0.0, math.inf
    least, most = (plan.shortest_pass, plan.warmup_limit) if seconds is None else (seconds,) * 2
    while True:
        own = sample(workload, count, math.inf)
        times += own.wall
        pilot = max(team.gather(own), key=lambda samples: samples.cost)
        spent, latest = spent + count * pilot.cost, median(pilot.wall)
        settled = count > 1 and latest >= (1 - SETTLED_WITHIN) * previous and spent >= least
        still_falling = latest < previous / 2 and len(times) < _CALLS_OF_GRACE and seconds is None
        if settled or (spent + pilot.cost > most and not still_falling):
            return Warmup(times, pilot)
        count, previous = _affordable(max(3, 2 * count), most - spent, pilot), latest


def sample_device(
    workload: Workload, plan: Budget, pilot: Samples
) -> TracedCalls | GatedCalls | None:
    """Trace some calls. A rank that cannot trace still makes them, as the others wait for it."""
    left, found = 1 + _affordable(plan.traced_calls, plan.device_limit, pilot), None
    if workload.backend.asynchronous:
        try:
            with workload.backend.trace("waits") as tracer:
                while left:
                    left -= 1
                    trace_call(workload, tracer)
            return TracedCalls(tracer.calls[1:])
        except Unavailable as error:
            reason = Unavailable("events cannot time ranks that wait for each other")
            found = GatedCalls(error.with_traceback(None), ungateable=reason)
    for _ in range(left):
        time_calls(workload)
    return found


def sample_wall(workload: Workload, plan: Budget, pilot: Samples) -> Samples:
    limit = plan.wall_limit(math.inf, workload.back_to_back)
    return sample(workload, _affordable(plan.sample_count(pilot), limit, pilot), math.inf)


def sample_back_to_back(
    workload: Workload, plan: Budget, pilot: Samples, own: Samples
) -> list[float] | None:
    if not workload.back_to_back:
        return None
    calls = plan.block_length(median(pilot.wall))
    blocks = _affordable(INTERVAL_BATCHES, plan.pipelined_limit / calls, pilot)
    return [sample_pipelined(workload, own.wall, calls, 0.0)[0] for _ in range(blocks)]


def _affordable(wanted: int, seconds: float, pilot: Samples) -> int:
    return max(1, min(wanted, int(seconds / pilot.cost)))
