"""Assigning a trace's GPU work and waits to the steps and phases that caused them."""

import threading
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from truelap.core.stats.series import union_length
from truelap.trace import host_costs
from truelap.trace.model import Activity, HostCall, Trace
from truelap.trace.timeline import MOST_SPANS
from truelap.watching import journal
from truelap.watching.journal import (
    COMMUNICATION,
    PHASES,
    GpuStep,
    KernelSums,
    LineSamples,
    TracedSteps,
)
from truelap.watching.steps import Step

_MOST_KERNELS = 64  # kept of a step, to bound memory; any other takes under 2% of its GPU time
_Launched = list[tuple[int, Activity]]  # GPU work, each with its phase
_Waited = list[tuple[int, float, float]]  # the phase, start and end of each wait for the GPU


class Moment(NamedTuple):
    """The start of a phase: the host's time, and a CUDA event recorded then."""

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
    return [GpuStep(step.kind, step.number, step.sums, spans[step]) for step in steps]


def from_trace(
    steps: Sequence[Step], moments: Sequence[Moment], trace: Trace, samples: LineSamples
) -> list[GpuStep]:
    times = [moment.time for moment in moments]
    own = _own_threads(trace)
    work: defaultdict[Step, _Launched] = defaultdict(list)
    for activity in trace.activities:
        if after := bisect_right(times, activity.launched):
            moment = moments[after - 1]
            work[moment.step].append((_phase_of(activity, moment.phase), activity))
    waits: defaultdict[Step, _Waited] = defaultdict(list)
    for _, began, ended, _, waiter in trace.waits:
        # By its middle, as the trace's clock can put its start a little before the phase's.
        if after := bisect_right(times, (began + ended) / 2):
            moment = moments[after - 1]
            # The backward pass runs on a thread of its own, while the loop's thread waits.
            if waiter in own or moment.phase == journal.BACKWARD:
                waits[moment.step].append((moment.phase, began, ended))
    calls: defaultdict[Step, list[HostCall]] = defaultdict(list)
    for call in trace.api_calls:
        if after := bisect_right(times, call.start):
            calls[moments[after - 1].step].append(call)
    return [_summary(step, work[step], waits[step], calls[step], samples) for step in steps]


def for_timeline(kind: str, moments: Sequence[Moment], trace: Trace) -> TracedSteps:
    """The part of a trace that was launched between the first moment and the last."""
    began, ended, own = moments[0].time, moments[-1].time, _own_threads(trace)
    work = [done for done in trace.activities if began <= done.launched < ended and done.end]
    waits = [wait for wait in trace.waits if wait.thread in own and began <= wait.start < ended]
    first = tuple(sorted(work, key=lambda done: done.start)[:MOST_SPANS])
    return TracedSteps(kind, Trace(first, began, ended, tuple(waits)), len(work))


def _own_threads(trace: Trace) -> set[int]:
    """The ids that this thread may have in a trace, or all callers if none of them occurs."""
    own = {0, threading.get_ident() & 0xFFFFFFFF, threading.get_native_id()}
    callers = {call.thread for call in trace.api_calls}  # CUPTI may number threads in another way
    return own | callers if own.isdisjoint(callers) else own


def _phase_of(activity: Activity, launched_in: int) -> int:
    if activity.kind == "transfer":
        return journal.TRANSFER
    return COMMUNICATION if activity.is_collective else launched_in


def _summary(
    step: Step, work: _Launched, waits: _Waited, calls: Sequence[HostCall], samples: LineSamples
) -> GpuStep:
    def busy_in(phases: Iterable[int]) -> float:
        """The seconds in which the busiest GPU ran work of these phases."""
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
    busy = busy_in(every)
    return GpuStep(
        kind=step.kind,
        number=step.number,
        sums=step.sums,
        device=[busy_in([phase]) for phase in every],
        busy=busy,
        exposed=busy - busy_in(phase for phase in every if phase != COMMUNICATION),
        launches=len(work),
        waits=waited,
        waiting=waiting,
        kernels=_longest_kernels(work),
        planning=host_costs.planning_time([activity for _, activity in work], calls),
        allocating=host_costs.allocating_time(calls),
    )


def _longest_kernels(work: _Launched) -> list[KernelSums]:
    times = defaultdict(list)
    for _, done in work:
        times[done.kind, done.name, done.device, done.stream].append(done.seconds)
    sums = (KernelSums(*key, len(own), sum(own)) for key, own in times.items())
    return sorted(sums, key=lambda kernel: -kernel.seconds)[:_MOST_KERNELS]
