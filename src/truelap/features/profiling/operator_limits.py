"""What limits each operator's kernels, by the same rules as in `bench`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from truelap.backends.backend import Backend
from truelap.core.errors import Unavailable
from truelap.core.log import tolerating
from truelap.features.kernels import replays
from truelap.features.kernels.analysis import limits_by_operator
from truelap.features.profiling.recording import CountedSteps, TimedSteps
from truelap.features.timing import kernel_rates
from truelap.features.timing.demand import Demand
from truelap.measure.device_clock import trace_call
from truelap.measure.workload import Workload
from truelap.trace.cells import Cell, Spent
from truelap.trace.kernel_table import Kernel, kernel_table
from truelap.trace.model import Activity, Trace

_BUDGET = 1.0  # seconds, from which the time for replays follows, as in `bench`


@dataclass(frozen=True)
class LastSteps:
    """The last profiled steps, which a further run of as many steps is to repeat."""

    count: int
    work: Trace
    replayed: replays.Replays

    @property
    def why_no_limits(self) -> str | None:
        gpus = {activity.device for activity in self.work.activities}
        if not gpus:
            return "no kernel was traced on an NVIDIA GPU"
        return "the step uses several GPUs" if len(gpus) > 1 else None


def last_steps(timed: TimedSteps, count: int, backend: Backend) -> LastSteps:
    spans = timed.spans[-count:]
    work = tuple(activity for step in timed.work_by_step()[-count:] for activity in step)
    reserved = _local_for_any_kernel(work, backend) if work else 0
    trace = Trace(work, spans[0][0], spans[-1][1], local_for_any_kernel=reserved)
    return LastSteps(count, trace, replays.planned(trace, _BUDGET))


def _local_for_any_kernel(work: Sequence[Activity], backend: Backend) -> int:
    """The tracer's own kernels have no local memory, so they show what the driver adds."""
    reserved = [launch.local_reserved_bytes for launch in work if launch.blocks]
    with tolerating("tracing an empty call", Unavailable):
        with backend.trace("work") as tracer:
            trace_call(Workload(bool, backend=backend), tracer)
        reserved += [call.local_for_any_kernel for call in tracer.calls]
    return min(reserved, default=0)


def by_operator(
    last: LastSteps,
    tallies: Sequence[Mapping[Cell, Spent]],
    counted: CountedSteps | str,
    backend: Backend,
) -> dict[str, tuple[Kernel, ...]]:
    """`tallies` has those of each profiled step. A kernel's gain is for the whole step."""
    device, gpus = last.work.activities[0].device, backend.gpus()
    demand, ceilings = Demand(""), None
    if not isinstance(counted, str) and counted.work and counted.traces:
        counts = counted.work.finish(None)
        operators, footprint = tuple(counts.operators), counts.footprint or None
        demand = Demand("", {}, (), footprint, operators, counted.traces[0])
    with tolerating("measuring the GPU's ceilings", Unavailable):
        ceilings = backend.ceilings(device)
    counters = last.replayed.counters
    call = kernel_rates.TypicalCall(last.work, demand, ceilings, gpus[device], False, counters)
    judged = kernel_rates.judged(kernel_table([last.work]), call)
    return limits_by_operator(last.work, tallies[-last.count :], judged, gpus)
