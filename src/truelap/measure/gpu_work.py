"""A summary of a call's GPU work, from the traced or gated calls of the device pass."""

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
_OVERRUN_IN_TRACE = 5e-6  # seconds; the least overrun of another stream that a trace can tell
_OVERRUN_ON_HOST = 150e-6  # the same by the host's clock: waiting for an idle GPU can take 30 µs
_EVENT_RESOLUTION = 0.7e-6  # seconds; NVIDIA gives about 0.5 µs, and this leaves a margin
_WAKE_UP = 50e-6  # seconds, at most, from the end of GPU work until a waiting host notices
_QUEUED_GAP = 3e-6  # seconds; the longest gap between two kernels that were both queued
_STALL = 250e-6  # seconds; launch overhead does not explain a longer gap on the GPU
_THREADS_TO_OCCUPY = 128  # in a block: a warp for each of a multiprocessor's four schedulers


@dataclass(frozen=True)
class GpuWork:
    method: str  # how `busy` was measured or, if it is empty, why it was not
    busy: dict[str, list[float]] = field(default_factory=dict)  # by GPU, seconds in each call
    kernels: tuple[Kernel, ...] = ()
    waits: int = 0  # how often a typical call waits for the GPU
    waiting: float = 0.0  # the share of host time spent in those waits
    stalled: float = 0.0  # the share of host time in which the GPU is idle for long stretches
    unjoined: float = 0.0  # seconds that other streams run on after the caller's have finished
    blocked_by_gate: bool = False
    untraceable: Unavailable | None = None
    idle: bool = False  # whether a trace showed that the call does no GPU work

    def pick(self, device: str | None) -> tuple[list[float] | None, str]:
        """Busy times of the GPU asked for, or else of the busiest, and how they were measured."""
        if not self.busy:
            return None, self.method
        if device and ":" in device:
            if device not in self.busy:
                return None, f"the call ran on {', '.join(self.busy)}, not on {device}"
            return self.busy[device], self.method
        return max(self.busy.values(), key=fmean), self.method


def summarise(measured: TracedCalls | GatedCalls, after_return: float) -> GpuWork:
    """`after_return` is how long the GPU was seen to work on after an untraced call returned."""
    if isinstance(measured, GatedCalls):
        return _from_events(measured, after_return)
    calls = measured.calls
    devices = sorted({activity.device for call in calls for activity in call.activities})
    if not devices:
        return GpuWork(NO_GPU_WORK, idle=True)
    return GpuWork(
        method="CUPTI: the union of the call's kernels, copies and memsets",
        busy={device: [call.busy(device) for call in calls] for device in devices},
        kernels=kernel_table(calls),
        waits=measured.waits,
        waiting=median(map(_waiting_share, calls)) if measured.waits else 0.0,
        stalled=median(map(_stalled_share, calls)),
        unjoined=_typical_overrun([call.unjoined for call in calls], _OVERRUN_IN_TRACE),
    )


def _from_events(gated: GatedCalls, after_return: float) -> GpuWork:
    unjoined = _typical_overrun(gated.unjoined, _OVERRUN_ON_HOST)
    by_gpu = {gpu: [r[gpu] for r in gated.readings] for gpu in (gated.readings or [{}])[0]}
    no_work = gated.empty + _EVENT_RESOLUTION
    busy = {gpu: times for gpu, times in by_gpu.items() if median(times) > no_work}
    if gated.ungateable:
        failure = str(gated.ungateable)
    elif not gated.readings:
        failure = "the call cannot queue its work ahead, so events would count the host's delays"
    elif unjoined:
        failure = "events on the caller's stream would miss work on another stream"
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


def _waiting_share(call: Trace) -> float:
    # A copy to pageable memory blocks for the work ahead of it, and leaves no record of that.
    runs = merged(((a.start, a.end) for a in call.activities), _QUEUED_GAP)
    copies = (a for a in call.activities if a.name == TO_HOST)
    ahead = {max(0, bisect_right(runs, (a.start - _WAKE_UP / 2, math.inf)) - 1) for a in copies}
    blocked = sum(runs[i][1] - runs[i][0] for i in ahead)
    return max(blocked, union_length((wait.start, wait.end) for wait in call.waits)) / call.host


def _stalled_share(call: Trace) -> float:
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


def _typical_overrun(samples: Sequence[float], least: float) -> float:
    typical = median(samples) if samples else 0.0
    return typical if typical >= least else 0.0
