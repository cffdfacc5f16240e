"""`methods`: one callable under each common way of timing."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from truelap.core.errors import Unavailable
from truelap.core.estimate import estimate
from truelap.core.log import progress
from truelap.core.stats.series import INTERVAL_BATCHES
from truelap.features.timers import timers
from truelap.features.timers.analysis import EVENTS, HOST, TORCH, describe, fixed_cost, own_clocks
from truelap.features.timers.result import Methods, Reading
from truelap.features.timers.timers import Variant
from truelap.features.timing.api import benched
from truelap.features.timing.explain import gpu_of
from truelap.features.timing.options import Options
from truelap.features.timing.result import Timing
from truelap.introspect.inputs import NamedInputs
from truelap.measure.workload import Workload, turns

_VARIANTS = [Variant(whole_loop, sync) for whole_loop in (True, False) for sync in (False, True)]
_FEWEST_CALLS = 3  # in one reading; with fewer, timing a loop is like timing each call
_MOST_CALLS = 100  # in one reading, as in a typical hand-written timing loop
_LOOP_ROUNDS = 30  # fits of the fixed cost: three for each batch of its confidence interval
_LONGEST_LOOP = 64  # calls; longer loops say little about the fixed cost


def methods(
    fn: Callable[..., object],
    /,
    *args: Any,
    name: str | None = None,
    device: object = None,
    budget: float = 1.0,
) -> Methods:
    """Time `fn(*args)` with a host timer, CUDA events and torch.utils.benchmark, and with `bench`.

    The options are those of `bench`. It spends about four times `budget` at most.
    """
    return run(Workload(fn, args), Options(name, device, budget=budget))


def run(given: Workload, options: Options, inputs: NamedInputs | None = None) -> Methods:
    with benched(given, options, inputs) as (timing, workload):
        if workload.team:
            raise ValueError("methods cannot run ranks in lockstep; time collectives with bench")
        budget, wall = float(options.budget), timing.wall.median
        progress("other timers")
        rows = _readings(workload, timing, 2 * budget)
        progress("growing loops")
        longest = int(min(max(budget / INTERVAL_BATCHES / 2 / wall, 2), _LONGEST_LOOP))
        loops = timers.growing_loops(workload, longest, _LOOP_ROUNDS, budget)
    cost, per_call = fixed_cost(loops)
    return Methods(
        name=timing.name,
        rows=(*rows, *own_clocks(timing)),
        timing=timing,
        loops={str(length): median(times) for length, times in loops.items()},
        fixed_cost=cost,
        per_call=per_call,
        findings=timing.findings,
        environment=timing.environment,
    )


def _readings(workload: Workload, timing: Timing, limit: float) -> list[Reading]:
    known: dict[str, Callable[[Workload, int, Variant], float]] = {
        HOST: timers.host_timer,
        EVENTS: partial(timers.cuda_events, device=gpu_of(timing, workload)),
        TORCH: timers.torch_timer,
    }
    samples = {(name, variant): list[float]() for name in known for variant in _VARIANTS}
    impossible = {}
    for name, variant in samples:  # warm each timer up, and find those that cannot run
        try:
            known[name](workload, 1, variant)
        except Unavailable as error:
            impossible[name, variant] = str(error)
    cells = [cell for cell in samples if cell not in impossible]
    affordable = limit / INTERVAL_BATCHES / len(cells) / timing.wall.median
    calls = int(min(max(affordable, _FEWEST_CALLS), _MOST_CALLS))
    # The timers take turns, so that a change in the machine's speed favours none.
    for _ in turns(workload.backend, INTERVAL_BATCHES, limit):
        for name, variant in cells:
            samples[name, variant].append(known[name](workload, calls, variant))
    rows = []
    for (name, variant), times in samples.items():
        span = "whole loop" if variant.whole_loop else "each call"
        label = f"{span}, {'sync' if variant.synchronised else 'no sync'}"
        if times:
            note = describe(name, variant, median(times), timing)
            rows.append(Reading(name, label, estimate(times), note))
        else:
            rows.append(Reading(name, label, None, impossible[name, variant]))
    return rows
