"""From the passes' records to what each place and operator costs in one step."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from statistics import median_low

from truelap.backends.pytorch.operator_ranges import is_composite
from truelap.core.stats.series import quantile
from truelap.features.profiling.compiled import with_modules
from truelap.features.profiling.model_names import ModelNames
from truelap.features.profiling.recording import CountedSteps, TimedSteps
from truelap.features.profiling.scopes import Scope, ScopeTracer, Visit
from truelap.introspect.source_lines import location
from truelap.trace import cells
from truelap.trace.cells import (
    LOSS,
    OUTSIDE,
    Cell,
    EventCosts,
    Origin,
    Slice,
    Spent,
    Stretch,
)
from truelap.trace.model import Activity

# What recording costs the host, in the unit of `ScopeChange.overhead`. The first is for a change.
_TURN, _COSTS = 4.7, EventCosts(operator=3.0, between=4.0, api_call=3.0)
# Times those costs: the least that is taken off, and the most that is put down to recording.
_LEAST_OVERHEAD, _MOST_OVERHEAD = 0.8, 2.5
_DEAREST = 1e-6  # seconds for one unit of those costs, on a slow host
# The share of a recorded time that always stays, since a time of 0 says that nothing ran there.
_LEAST_WORK = 0.05


class Origins:
    """Turns a tracer's scopes into origins, which name things."""

    def __init__(self, names: ModelNames, tracer: ScopeTracer) -> None:
        self._names, self._tracer = names, tracer
        self.module = cache(self._module)
        self.files: dict[str, tuple[str, int]] = {}  # each line's path and number

    def _module(self, visit: Visit | None) -> str | None:
        return self._names.name_of(visit.module, self.module(visit.caller)) if visit else None

    def of(self, scope: Scope, laps: tuple[str, ...]) -> Origin:
        module, part, line = (
            self.module(scope.visit),
            scope.part,
            scope.line and location(*scope.line),
        )
        if line and scope.line:
            self.files[line] = scope.line
        if module is None and part == OUTSIDE and self._names.models():
            is_loss = scope.backward or scope.visit or scope in self._tracer.differentiated
            part = LOSS if is_loss and not scope.compiled else part
        return Origin(module, part, scope.backward, line or None, laps, scope.compiled)


def counted_cells(counted: CountedSteps, origins: Origins) -> list[Cell]:
    return [Cell(origins.of(c.scope, c.laps), c.operator, c.shapes) for c in counted.arithmetic]


def steps_of(
    timed: TimedSteps, origins: Origins, uncompiled: Sequence[Cell]
) -> Iterator[tuple[list[Slice], list[Activity], dict[Cell, Spent]]]:
    """Each profiled step's slices of host time, its GPU work, and what both add up to."""
    turns, origin_of = timed.tracer.turns, cache(origins.of)
    api_calls = [call for trace in timed.traces for call in trace.api_calls]
    for (start, end), launched in zip(timed.spans, timed.work_by_step(), strict=True):
        own = turns[slice(*(bisect_left(turns, at, key=lambda t: t.time) for at in (start, end)))]
        stretches = [
            Stretch(
                t.time,
                t.scope and origin_of(t.scope, t.laps),
                _TURN + n.overhead - t.overhead,
            )
            for t, n in pairwise([*own, own[-1]])
        ]
        operators = [call for call in timed.operators if start <= call.start < end]
        slices = cells.sliced(stretches, operators, is_composite, _COSTS)
        slices = with_modules(slices, uncompiled)
        calls = [call for call in api_calls if start <= call.start < end]
        yield slices, launched, cells.tallied(slices, launched, calls, _COSTS)


def typical_step(steps: Sequence[dict[Cell, Spent]]) -> dict[Cell, Spent]:
    """The mean of the steps; but the median of host times, which other programs disturb."""
    by_cell = defaultdict[Cell, list[Spent]](list)
    for step in steps:
        for cell, tally in step.items():
            by_cell[cells.naming_compiled_code(cell)].append(tally)
    typical = {cell: Spent() for cell in by_cell}
    for cell, own in by_cell.items():
        made, share = typical[cell], len(own) / len(steps)
        for tally in own:
            made.add(tally, 1 / len(steps))
        made.host = share * median_low(tally.host for tally in own)
        made.wait = share * median_low(tally.wait for tally in own)
    return typical


def remove_overhead(tallies: dict[Cell, Spent], undisturbed: float, is_all_work: bool) -> None:
    """Take the cost of recording out of the host's times, so that they fit an undisturbed step.

    It is taken where the events were, since a proportional cut would shrink a long operator too.
    Unless it `is_all_work`, the `undisturbed` time is only a bound: the host waited for a GPU.
    """
    own = [(tally.host, tally.overhead) for tally in tallies.values()]

    def left(unit: float) -> list[float]:
        return [max(_LEAST_WORK * host, host - unit * overhead) for host, overhead in own]

    # In the places that do least, recording is nearly all of the time.
    usual = min(_DEAREST, quantile([h / units for h, units in own if h > 0 < units] or [0], 0.1))
    low, high = (0.0 if is_all_work else _LEAST_OVERHEAD * usual), _MOST_OVERHEAD * usual
    for _ in range(8):
        middle = (low + high) / 2
        low, high = (middle, high) if sum(left(middle)) > undisturbed else (low, middle)
    works = left(low)
    factor = undisturbed / (sum(works) or undisturbed or 1)
    for tally, work in zip(tallies.values(), works, strict=True):
        tally.host = work * (factor if is_all_work else min(1, factor))
