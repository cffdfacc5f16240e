"""Warming up: calls until times, allocator and compiler counters and the GPU's clock settle."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from truelap.backends import jax
from truelap.measure.host_clock import Samples, sample
from truelap.measure.workload import Workload

SETTLED_WITHIN = 0.05  # share by which a round may beat the last and still count as warm
_CLOCK_RISING = 1.02  # ratio of the SM clock to the last round's; above it, it is still ramping up
_FEWEST_IN_ROUND = 3  # calls, so that the round's median ignores one outlier
_ROUNDS_OF_GRACE = 3  # rounds that may overrun the time limit while calls still compile
_ROUNDS_TO_CALL_ENDLESS = 3  # in a row in which a counter moved; fewer can be one-time work


@dataclass(frozen=True)
class Warmup:
    times: list[float]
    pilot: Samples  # the last round, from which later passes take their sample counts
    endless: tuple[str, ...] = ()  # what the calls still did at the end, such as "compiling"


def warm_up(
    workload: Workload,
    first_call: float,
    least: float,
    most: float,
    after_round: Callable[[], None] = lambda: None,
    tolerance: float = SETTLED_WITHIN,
) -> Warmup:
    """Run rounds of growing length for `least` to `most` seconds, until the calls have settled.

    A settled round beats the last by at most `tolerance`, and no counter or GPU clock has risen.
    """
    backend = workload.backend
    began = backend.now()
    times: list[float] = []
    previous, counters, clock = first_call, backend.counters(), backend.clock_mhz()
    rounds_moving = dict.fromkeys(counters, 0)
    count, grace = 1, _ROUNDS_OF_GRACE
    while True:
        pilot = sample(workload, count, began + most - backend.now())
        after_round()
        times += pilot.wall
        latest = median(pilot.wall)
        earlier_counters, counters = counters, backend.counters()
        earlier_clock, clock = clock, backend.clock_mhz()
        rounds_moving = {
            what: rounds + 1 if counters[what] != earlier_counters[what] else 0
            for what, rounds in rounds_moving.items()
        }
        spent = backend.now() - began
        settled = (
            count > 1
            and latest >= (1 - tolerance) * previous
            and clock <= _CLOCK_RISING * earlier_clock
            and not any(rounds_moving.values())
        )
        if settled and spent >= least:
            return Warmup(times, pilot)
        if spent + pilot.cost > most:
            # A second or third call often compiles again or records a graph. That may take longer
            # than the whole budget, and says nothing of later calls.
            if not grace or not (latest < previous / 2 or rounds_moving["compiling"]):
                moving = rounds_moving.items()
                endless = tuple(what for what, n in moving if n >= _ROUNDS_TO_CALL_ENDLESS)
                return Warmup(times, pilot, endless)
            grace -= 1
        # Two equal rounds fill `least` seconds. After that, each is twice as long as the last.
        length = least / 2 if spent < least else 2 * len(pilot.wall) * pilot.cost
        count, previous = max(_FEWEST_IN_ROUND, math.ceil(length / pilot.cost)), latest


def warmed(workload: Workload, warm: Callable[[Workload], Warmup]) -> tuple[Workload, Warmup]:
    """Run `warm`, and again with the workload marked lazy if its calls leave work in JAX's queue.

    The first call can hide that: its work can end unseen while a busy host delays this thread.
    """
    warmup = warm(workload)
    if workload.lazy or not jax.drain_cpu_queues():
        return workload, warmup
    workload = replace(workload, lazy=True)
    return workload, warm(workload)


def warm_up_for(workload: Workload, first_call: float, seconds: float) -> Warmup:
    """A warm-up whose length the user chose."""
    if seconds == 0:
        return Warmup([], Samples([first_call], [first_call], 1, first_call, False, []))
    pilot = sample(workload, 1 << 62, seconds)
    return Warmup(pilot.wall, pilot)
