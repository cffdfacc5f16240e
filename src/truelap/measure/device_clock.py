"""Device time: from a trace, or else from events behind a gate."""

from dataclasses import dataclass, field
from statistics import median

from truelap.backends.backend import Backend, Detail, Gate, TracedCall, Tracer, Unavailable
from truelap.measure.workload import Job, turns

_CALLS_IF_UNEVEN = 200
_EMPTY_READINGS = 3
_EXPIRIES_TO_GIVE_UP = 3


@dataclass(frozen=True)
class Traced:
    calls: list[TracedCall]

    @property
    def waits(self) -> int:
        """How often a usual call waits for the GPU."""
        return int(median(len(call.waits) for call in self.calls))

    @property
    def saw_work(self) -> bool:
        return any(call.activities for call in self.calls)


@dataclass(frozen=True)
class Gated:
    untraceable: Unavailable
    readings: list[dict[str, float]] = field(default_factory=list)
    """For each call that fitted behind the gate, seconds on each GPU."""
    empty: float = 0.0
    """What the events read with nothing between them."""
    unjoined: list[float] = field(default_factory=list)
    """For each call, how long work ran on after the caller's streams had finished."""
    ungateable: Unavailable | None = None


def sample_device(
    job: Job, count: int, limit: float, host: float, detail: Detail = "waits"
) -> Traced | Gated:
    """`count` calls, or as many as fit in `limit` seconds. `host` is about how long one takes."""
    try:
        deadline = job.backend.now() + limit
        traced = trace_calls(job, count, limit, detail)
        alike = traced.saw_work and len({len(call.activities) for call in traced.calls}) == 1
        if not alike and (left := deadline - job.backend.now()) > host:
            # Work that comes only now and then takes many calls to be seen, and to be averaged.
            return Traced(traced.calls + trace_calls(job, _CALLS_IF_UNEVEN, left, detail).calls)
        return traced
    except Unavailable as error:
        untraceable = error.with_traceback(None)
    try:
        return _gated(job, count, limit, host, untraceable)
    except Unavailable as error:
        return Gated(untraceable, ungateable=error.with_traceback(None))


def trace_calls(job: Job, count: int, limit: float, detail: Detail) -> Traced:
    backend = job.backend
    with backend.trace(detail) as tracer:
        for _ in turns(backend, count + 1, limit):
            trace_call(job, tracer)
    # The first traced call pays for instrumenting its kernels.
    return Traced(tracer.calls[1:] or tracer.calls)


def trace_call(job: Job, tracer: Tracer) -> None:
    args = job.prepare()
    tracer.begin_call()
    result = job.fn(*args)
    tracer.call_returned()
    job.settle(result)
    tracer.result_ready()
    job.backend.wait()
    tracer.end_call()


def _gated(job: Job, count: int, limit: float, host: float, untraceable: Unavailable) -> Gated:
    backend = job.backend
    hold = 2 * host + 5e-3
    readings: list[dict[str, float]] = []
    unjoined: list[float] = []
    with backend.gate() as gate:
        empty = median(_empty_reading(backend, gate, hold) for _ in range(_EMPTY_READINGS))
        for turn in turns(backend, count, limit):
            args = job.prepare()
            gate.close(hold)
            result = job.fn(*args)
            held = gate.open()
            job.settle(result)
            unjoined.append(_wait_in_two_steps(backend))
            del result
            if held:
                readings.append(gate.elapsed())
            elif not readings and turn + 1 >= _EXPIRIES_TO_GIVE_UP:
                break
    return Gated(untraceable, readings, empty, unjoined)


def _empty_reading(backend: Backend, gate: Gate, hold: float) -> float:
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
