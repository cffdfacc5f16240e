"""Device time: from a trace, or else from events behind a gate."""

from dataclasses import dataclass, field
from statistics import median

from truelap.backends.backend import Backend
from truelap.backends.cuda.events import StreamGate
from truelap.backends.cuda.tracer import Detail, Tracer
from truelap.core.errors import Unavailable
from truelap.core.log import log
from truelap.measure.workload import Workload, turns
from truelap.trace.model import Trace

_CALLS_IF_UNEVEN = 200
_EMPTY_READINGS = 3
_EXPIRIES_TO_GIVE_UP = 3


@dataclass(frozen=True)
class TracedCalls:
    calls: list[Trace]

    @property
    def waits(self) -> int:
        """How often a usual call waits for the GPU."""
        return int(median(len(call.waits) for call in self.calls))

    @property
    def saw_work(self) -> bool:
        return any(call.activities for call in self.calls)


@dataclass(frozen=True)
class GatedCalls:
    untraceable: Unavailable
    readings: list[dict[str, float]] = field(default_factory=list)
    """For each call that fitted behind the gate, seconds on each GPU."""
    empty: float = 0.0
    """What the events read with nothing between them."""
    unjoined: list[float] = field(default_factory=list)
    """For each call, how long work ran on after the caller's streams had finished."""
    ungateable: Unavailable | None = None


def sample_device(
    workload: Workload, count: int, limit: float, host: float, detail: Detail = "waits"
) -> TracedCalls | GatedCalls:
    """`count` calls, or as many as fit in `limit` seconds. `host` is about how long one takes."""
    try:
        deadline = workload.backend.now() + limit
        traced = trace_calls(workload, count, limit, detail)
        alike = traced.saw_work and len({len(call.activities) for call in traced.calls}) == 1
        if not alike and (left := deadline - workload.backend.now()) > host:
            # Work that comes only now and then takes many calls to be seen, and to be averaged.
            return TracedCalls(
                traced.calls + trace_calls(workload, _CALLS_IF_UNEVEN, left, detail).calls
            )
        return traced
    except Unavailable as error:
        log("GPU work cannot be traced", error)
        untraceable = error.with_traceback(None)
    try:
        return _gated(workload, count, limit, host, untraceable)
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


def _gated(
    workload: Workload, count: int, limit: float, host: float, untraceable: Unavailable
) -> GatedCalls:
    backend = workload.backend
    hold = 2 * host + 5e-3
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
    """Wait for everything, and return how much longer that took than for the caller's streams."""
    backend.wait_for_caller()
    began = backend.now()
    backend.wait()
    return backend.now() - began
