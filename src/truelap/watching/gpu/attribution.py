"""Giving a window's GPU work and waits to the steps and phases that caused them."""

import threading
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from truelap.core.stats.series import union_length
from truelap.trace.model import Activity, Trace
from truelap.trace.timeline import MOST_SPANS
from truelap.watching.journal import (
    BACKWARD,
    COMMUNICATION,
    PHASES,
    TRANSFER,
    UPDATES,
    GpuStep,
    Place,
    TracedSteps,
)
from truelap.watching.steps import Step


class Moment(NamedTuple):
    """A phase began."""

    time: float
    step: Step
    phase: int
    mark: Any


def from_events(
    steps: Sequence[Step], moments: Sequence[Moment], between: Callable[[Any, Any], float | None]
) -> list[GpuStep]:
    spans = {step: [0.0] * len(PHASES) for step in steps}
    for moment, following in pairwise(moments):
        if moment.step in spans:
            spans[moment.step][moment.phase] += between(moment.mark, following.mark) or 0.0
    return [GpuStep(step.kind, bool(step.sums[UPDATES]), spans[step]) for step in steps]


def from_trace(
    steps: Sequence[Step],
    moments: Sequence[Moment],
    trace: Trace,
    samples: Sequence[tuple[float, Place]],
) -> list[GpuStep]:
    times = [moment.time for moment in moments]
    own = _own_threads(trace)
    work: defaultdict[Step, list[tuple[int, Activity]]] = defaultdict(list)
    for activity in trace.activities:
        if after := bisect_right(times, activity.launched):
            moment = moments[after - 1]
            work[moment.step].append((_phase_of(activity, moment.phase), activity))
    waits: defaultdict[Step, list[tuple[int, float, float]]] = defaultdict(list)
    for _, began, ended, _, waiter in trace.waits:
        if after := bisect_right(times, began):
            moment = moments[after - 1]
            # The backward pass runs on a thread of its own, while the loop's thread waits.
            if waiter in own or moment.phase == BACKWARD:
                waits[moment.step].append((moment.phase, began, ended))
    return [_summary(step, work[step], waits[step], samples) for step in steps]


def window(kind: str, moments: Sequence[Moment], trace: Trace) -> TracedSteps:
    """What was launched between the first moment and the last."""
    began, ended, own = moments[0].time, moments[-1].time, _own_threads(trace)
    work = [done for done in trace.activities if began <= done.launched < ended and done.end]
    waits = [wait for wait in trace.waits if wait.thread in own and began <= wait.start < ended]
    first = tuple(sorted(work, key=lambda done: done.start)[:MOST_SPANS])
    return TracedSteps(kind, Trace(first, began, ended, tuple(waits)), len(work))


def _own_threads(trace: Trace) -> set[int]:
    own = {0, threading.get_ident() & 0xFFFFFFFF, threading.get_native_id()}
    # CUPTI may name threads in some other way.
    callers = {call.thread for call in trace.api_calls}
    return own | callers if own.isdisjoint(callers) else own


def _phase_of(activity: Activity, launched_in: int) -> int:
    if activity.kind == "transfer":
        return TRANSFER
    return COMMUNICATION if "nccl" in activity.name[:16] else launched_in


def _summary(
    step: Step,
    work: list[tuple[int, Activity]],
    waits: list[tuple[int, float, float]],
    samples: Sequence[tuple[float, Place]],
) -> GpuStep:
    def covered(phases: Iterable[int]) -> float:
        """On the busiest GPU."""
        spans, wanted = defaultdict(list), set(phases)
        for phase, activity in work:
            if phase in wanted:
                spans[activity.device].append((activity.start, activity.end))
        return max(map(union_length, spans.values()), default=0.0)

    every = range(len(PHASES))
    waited, waiting = [0.0] * len(PHASES), []
    for phase, began, ended in waits:
        waited[phase] += ended - began
        first, last = (bisect_left(samples, at, key=lambda s: s[0]) for at in (began, ended))
        for place, _ in Counter(place for _, place in samples[first:last]).most_common(1):
            waiting.append((phase, place, ended - began))
    busy = covered(every)
    return GpuStep(
        kind=step.kind,
        updated=bool(step.sums[UPDATES]),
        device=[covered([phase]) for phase in every],
        busy=busy,
        exposed=busy - covered(phase for phase in every if phase != COMMUNICATION),
        launches=len(work),
        waits=waited,
        waiting=waiting,
    )
