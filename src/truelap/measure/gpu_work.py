"""What a device pass says about a call's GPU work."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median

from truelap.core.errors import Unavailable
from truelap.core.stats.series import merged, union_length
from truelap.measure.device_clock import GatedCalls, TracedCalls
from truelap.trace.kernel_table import Kernel, kernel_table
from truelap.trace.model import TO_HOST, Trace

NO_GPU_WORK = "the call did no GPU work"
# The least overrun that each instrument can tell. Waiting for an idle GPU can take 30 µs.
_OVERRUN_IN_TRACE, _OVERRUN_ON_HOST = 5e-6, 150e-6
_EVENT_RESOLUTION = 0.7e-6
_WAKE_UP = 50e-6  # from the end of the GPU's work until a waiting host has noticed, generously
# Gaps on the GPU: the most between kernels that were queued, and the most that a launch explains.
_QUEUED, _STALL = 3e-6, 250e-6
_THREADS_TO_OCCUPY = 128  # a warp for each of a multiprocessor's four schedulers


@dataclass(frozen=True)
class GpuWork:
    method: str
    """How `busy` was measured or, if it is empty, why it was not."""
    busy: dict[str, list[float]] = field(default_factory=dict)
    """For each GPU that worked, its busy seconds in each call."""
    kernels: tuple[Kernel, ...] = ()
    waits: int = 0
    waiting: float = 0.0
    """The share of host time that goes to those waits."""
    stalled: float = 0.0
    """The share of host time in which the GPU stands idle for long stretches."""
    unjoined: float = 0.0
    blocked_by_gate: bool = False
    untraceable: Unavailable | None = None
    idle: bool = False
    """Whether a trace showed that the call does no GPU work."""

    def pick(self, device: str | None) -> tuple[list[float] | None, str]:
        """The samples of the GPU asked for, or else the busiest, with their method."""
        if not self.busy:
            return None, self.method
        if device and ":" in device:
            if device not in self.busy:
                return None, f"the call ran on {', '.join(self.busy)}, not on {device}"
            return self.busy[device], self.method
        return max(self.busy.values(), key=fmean), self.method


def summarise(measured: TracedCalls | GatedCalls, after_return: float) -> GpuWork:
    """`after_return` is how long the GPU was seen to work on after an untraced call returned."""
    if isinstance(measured, TracedCalls):
        return _from_trace(measured)
    return _from_events(measured, after_return)


def _from_trace(traced: TracedCalls) -> GpuWork:
    calls = traced.calls
    devices = sorted({activity.device for call in calls for activity in call.activities})
    if not devices:
        return GpuWork(NO_GPU_WORK, idle=True)
    return GpuWork(
        method="CUPTI: the union of the call's kernels, copies and memsets",
        busy={device: [call.busy(device) for call in calls] for device in devices},
        kernels=kernel_table(calls),
        waits=traced.waits,
        waiting=median(map(_waiting, calls)) if traced.waits else 0.0,
        stalled=median(map(_stalled, calls)),
        unjoined=_unjoined([call.unjoined for call in calls], _OVERRUN_IN_TRACE),
    )


def _from_events(gated: GatedCalls, after_return: float) -> GpuWork:
    unjoined = _unjoined(gated.unjoined, _OVERRUN_ON_HOST)
    seen = {d: [r[d] for r in gated.readings] for d in (gated.readings or [{}])[0]}
    busy = {
        d: times for d, times in seen.items() if median(times) > gated.empty + _EVENT_RESOLUTION
    }
    if gated.ungateable:
        failure = str(gated.ungateable)
    elif not gated.readings:
        failure = "the call cannot queue its work ahead, so events would count the host's delays"
    elif unjoined:
        failure = "events on the caller's stream would miss work on another"
    elif not busy:
        failure = "events saw no work on the caller's stream"
    elif after_return > 1.2 * max(map(median, busy.values())) + _WAKE_UP:
        failure = "events saw less work than the wall clock did"
    else:
        method = "CUDA events on the caller's stream, behind a gate"
        return GpuWork(method, busy, untraceable=gated.untraceable)
    return GpuWork(
        method=f"{gated.untraceable}, and {failure}",
        unjoined=unjoined,
        blocked_by_gate=not gated.readings and not gated.ungateable,
        untraceable=gated.untraceable,
    )


def _waiting(call: Trace) -> float:
    # A copy to pageable memory blocks for the work ahead of it, and leaves no record of that.
    spans = [(a.start, a.end) for a in call.activities]
    runs = merged(spans, _QUEUED)
    copies = (a for a in call.activities if a.name == TO_HOST)
    ahead = {max(0, bisect_right(runs, (a.start - _WAKE_UP / 2, math.inf)) - 1) for a in copies}
    blocked = sum(runs[i][1] - runs[i][0] for i in ahead)
    return max(blocked, union_length((wait.start, wait.end) for wait in call.waits)) / call.host


def _stalled(call: Trace) -> float:
    stretches = merged(((a.start, a.end) for a in call.activities), _STALL)
    idle = call.host - union_length(stretches)
    return idle / call.host if idle > _STALL else 0.0


def grid_fill(traced: TracedCalls, multiprocessors: int) -> float | None:
    """The share of the GPU that the running kernels' grids could occupy, averaged over time."""
    filled = busy = 0.0
    for call in traced.calls:
        edges = []
        for a in call.activities:
            if a.kind == "transfer":  # the copy engines' work
                continue
            blocks = a.blocks * min(1, a.threads / _THREADS_TO_OCCUPY)
            share = blocks / multiprocessors if a.kind == "kernel" else 1.0
            edges += [(a.start, share, 1), (a.end, -share, -1)]
        level, running = 0.0, 0
        for (moment, share, step), (following, _, _) in pairwise(sorted(edges)):
            level, running = level + share, running + step
            if running > 0:
                busy += following - moment
                filled += (following - moment) * min(1.0, level)
    return filled / busy if busy else None


def _unjoined(samples: Sequence[float], least: float) -> float:
    typical = median(samples) if samples else 0.0
    return typical if typical >= least else 0.0
