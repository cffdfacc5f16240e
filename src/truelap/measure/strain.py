"""What strains a benchmark's calls besides their work: compiling, collections, planning."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from truelap.backends import pytorch
from truelap.core.errors import Unavailable
from truelap.core.log import tolerating
from truelap.introspect.overheads import COLLECTING, Overhead, OverheadHooks
from truelap.introspect.patching import Patches
from truelap.introspect.vitals import Vitals, VitalsReader
from truelap.measure.device_clock import TracedCalls, trace_calls
from truelap.measure.workload import Workload
from truelap.trace.host_costs import CUDNNS_KERNELS, planning_time

_LONG_GAP = 2e-4  # seconds of an idle GPU before a kernel; launching one takes far less
_WORTH_A_LOOK = 0.1  # of a call, in such gaps before cuDNN's kernels
_CALLS_FOR_PLANNING = 3  # traced with every CUDA call, which is slow to read


@dataclass
class Strain:
    """What was seen after the first call."""

    spent: dict[str, Overhead] = field(default_factory=dict)
    seconds: float = 0.0  # over which `spent` was counted
    failed_guard: str | None = None
    planning: float = 0.0  # seconds of a call in cuDNN's planning for new shapes
    around_wall: tuple[Vitals, ...] = ()  # read before and after the wall pass
    is_tracing: bool = False  # reading a trace makes garbage of its own

    def note(self, cause: str, seconds: float, count: int) -> None:
        if not (self.is_tracing and cause == COLLECTING):
            self.spent[cause] = self.spent.get(cause, Overhead()).plus(seconds, count)


@contextmanager
def noting_strain() -> Iterator[Strain]:
    strain, began = Strain(), time.perf_counter()
    with Patches() as patches:
        hooks = OverheadHooks(strain.note, time.perf_counter, patches)
        yield strain
    strain.seconds, strain.failed_guard = time.perf_counter() - began, hooks.guards.usual


def vitals_now(workload: Workload, calls: int) -> Vitals:
    reader, torch = VitalsReader(), pytorch.gpu_started()
    gpu = next(iter(workload.backend.gpus()), None) if workload.backend.asynchronous else None
    try:
        gpu = f"cuda:{torch.cuda.current_device()}" if torch and gpu else gpu
        return reader.read(calls, time.perf_counter(), gpu)
    finally:
        reader.close()


def planning_in_a_call(workload: Workload, traced: TracedCalls, limit: float) -> float:
    """Trace more calls in detail, if the GPU idles before cuDNN's kernels."""
    gaps = sum(
        after.start - before.end
        for call in traced.calls
        for before, after in pairwise(sorted(call.activities, key=lambda work: work.start))
        if after.start - before.end > _LONG_GAP and CUDNNS_KERNELS.search(after.name)
    )
    # Before a call's first kernel no gap shows, so a call of few kernels goes by its idle time.
    for call in traced.calls:
        first = min(call.activities, key=lambda work: work.start, default=None)
        if first and CUDNNS_KERNELS.search(first.name) and first.start - call.start > _LONG_GAP:
            gaps += first.start - call.start
    if gaps > _WORTH_A_LOOK * sum(call.host for call in traced.calls):
        with tolerating("tracing cuDNN's planning", Unavailable):
            calls = trace_calls(workload, _CALLS_FOR_PLANNING, limit, "api").calls
            return fmean(planning_time(call.activities, call.api_calls) for call in calls)
    return 0.0
