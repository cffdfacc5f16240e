"""Device time: from a CUPTI trace, or else from CUDA events behind a stream gate."""

from dataclasses import dataclass, field
from statistics import median

from truelap.backends.backend import Backend
from truelap.backends.cuda.events import StreamGate
from truelap.backends.cuda.tracer import Detail, Tracer
from truelap.core.errors import Unavailable
from truelap.core.log import log
from truelap.measure.workload import Workload, turns
from truelap.trace.model import Trace

_CALLS_IF_UNEVEN = 200  # further calls to trace, so that occasional GPU work is seen and averaged
_EMPTY_READINGS = 3  # of events with no work between them; their median ignores one outlier
_EXPIRIES_TO_GIVE_UP = 3  # calls; if the gate expires in all of them, the code waits for the GPU


@dataclass(frozen=True)
class TracedCalls:
    calls: list[Trace]

    @property
    def waits(self) -> int:
        """How often a typical call waits for the GPU."""
        return int(median(len(call.waits) for call in self.calls))

    @property
    def saw_work(self) -> bool:
        return any(call.activities for call in self.calls)


@dataclass(frozen=True)
class GatedCalls:
    untraceable: Unavailable  # why CUPTI could not be used
    readings: list[dict[str, float]] = field(default_factory=list)
    """Seconds on each GPU, for each call that queued its work before the gate expired."""
    empty: float = 0.0  # seconds that the events read with no work between them
    unjoined: list[float] = field(default_factory=list)
    """For each call, seconds that other streams ran on after the caller's streams had finished."""
    ungateable: Unavailable | None = None  # why the stream gate could not be used either


def sample_device(
    workload: Workload, count: int, limit: float, host: float, detail: Detail = "waits"
) -> TracedCalls | GatedCalls:
    """Time `count` calls, or as many as fit in `limit` seconds. `host` is a call's host time."""
    try:
        deadline = workload.backend.now() + limit
        traced = trace_calls(workload, count, limit, detail)
        alike = traced.saw_work and len({len(call.activities) for call in traced.calls}) == 1
        if not alike and (left := deadline - workload.backend.now()) > host:
            more = trace_calls(workload, _CALLS_IF_UNEVEN, left, detail)
            return TracedCalls(traced.calls + more.calls)
        return traced
    except Unavailable as error:
        log("GPU work cannot be traced", error)
        untraceable = error.with_traceback(None)
    try:
        return _sample_with_events(workload, count, limit, host, untraceable)
    except Unavailable as error:
        return GatedCalls(untraceable, ungateable=error.with_traceback(None))


def trace_calls(workload: Workload, count: int, limit: float, detail: Detail) -> TracedCalls:
    backend = workload.backend
    with backend.trace(detail) as tracer:
        for _ in turns(backend, count + 1, limit):
            trace_call(workload, tracer)
    # The first traced call pays for instrumenting its kernels.
    return TracedCalls(tracer.calls[1:] or tracer.calls)


def trace_call(workload: Workload, tracer: Tracer) -> None:
    args = workload.prepare()
    tracer.begin_call()
    result = workload.fn(*args)
    tracer.call_returned()
    workload.settle(result)
    tracer.result_ready()
    workload.backend.wait()
    tracer.end_call()


def _sample_with_events(
    workload: Workload, count: int, limit: float, host: float, untraceable: Unavailable
) -> GatedCalls:
    backend = workload.backend
    hold = 2 * host + 5e-3  # seconds until the gate expires: ample time to queue the work
    readings: list[dict[str, float]] = []
    unjoined: list[float] = []
    with backend.gate() as gate:
        empty = median(_empty_reading(backend, gate, hold) for _ in range(_EMPTY_READINGS))
        for turn in turns(backend, count, limit):
            args = workload.prepare()
            gate.close(hold)
            result = workload.fn(*args)
            held = gate.open()
            workload.settle(result)
            unjoined.append(_wait_in_two_steps(backend))
            del result
            if held:
                readings.append(gate.elapsed())
            elif not readings and turn + 1 >= _EXPIRIES_TO_GIVE_UP:
                break
    return GatedCalls(untraceable, readings, empty, unjoined)


def _empty_reading(backend: Backend, gate: StreamGate, hold: float) -> float:
    gate.close(hold)
    gate.open()
    backend.wait()
    return max(gate.elapsed().values())


def _wait_in_two_steps(backend: Backend) -> float:
    """Wait for the caller's streams and then for the rest. Returns the second wait's seconds."""
    backend.wait_for_caller()
    began = backend.now()
    backend.wait()
    return backend.now() - began
