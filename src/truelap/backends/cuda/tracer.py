"""Tracing a series of calls through CUPTI."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from truelap.backends.cuda import cupti, kernels, records
from truelap.backends.cuda.cupti_session import SESSION
from truelap.backends.cuda.driver import Context
from truelap.trace.model import Activity, HostCall, Trace

Detail = Literal["work", "waits", "api"]
_HOST_KINDS: dict[Detail, tuple[int, ...]] = {
    "work": (),  # only the GPU's work
    "waits": (records.SYNCHRONIZATION,),  # also the host's waits, and streams that run on
    "api": (records.SYNCHRONIZATION, *records.API_KINDS),  # also the host's waits and API calls
}


class Tracer:
    """Marks where each call begins and ends. `calls` is filled when tracing has ended."""

    def __init__(self, streams: dict[Context, list[int]], detail: Detail) -> None:
        self._mark = kernels.Launch(next(iter(streams)), kernels.MARK)
        self._joins = [
            (kernels.Launch(context, kernels.JOIN), stream)
            for context in (streams if detail == "waits" else ())
            for stream in streams[context]
        ]
        self._began = 0
        self.on_host: list[tuple[int, int]] = []
        self.calls: list[Trace] = []

    def begin_call(self) -> None:
        self._mark()
        self._began = cupti.timestamp()

    def call_returned(self) -> None:
        self.on_host.append((self._began, cupti.timestamp()))

    def result_ready(self) -> None:
        for join, stream in self._joins:
            join(stream)

    def end_call(self) -> None:
        self._mark()


@contextmanager
def trace(streams: dict[Context, list[int]], detail: Detail) -> Iterator[Tracer]:
    """Trace the calls made in the block. `streams` has the caller's streams in each context."""
    tracer = Tracer(streams, detail)
    try:
        SESSION.start(tracer, _HOST_KINDS[detail])
        yield tracer
        recorded, _, _, seconds_at = SESSION.read(streams)
    finally:
        SESSION.release(tracer, streams)
    on_host = [(seconds_at(began), seconds_at(returned)) for began, returned in tracer.on_host]
    tracer.calls = records.split_into_calls(recorded, on_host)


@contextmanager
def record_launches(contexts: Sequence[Context], traces: list[Trace]) -> Iterator[None]:
    """Trace the block as a whole, with the host's call for each launch."""
    try:
        SESSION.start(traces, records.API_KINDS)
        yield
        recorded, start, end, _ = SESSION.read(contexts, on_host_clock=True)
    finally:
        SESSION.release(traces, contexts)
    work = tuple(record for record in recorded if isinstance(record, Activity) and record.end)
    calls = tuple(record for record in recorded if isinstance(record, HostCall))
    traces.append(Trace(work, start, end, api_calls=calls))
