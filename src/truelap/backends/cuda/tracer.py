"""One traced pass through CUPTI."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from truelap.backends.backend import Detail, TracedCall, Unavailable
from truelap.backends.cuda import cupti, driver, kernels, records
from truelap.backends.cuda.driver import Context

in_use = threading.Lock()
_SHORTEST_CALIBRATION = 2e-3
_HOST_KINDS: dict[Detail, tuple[int, ...]] = {
    "work": (),
    "waits": (records.SYNCHRONIZATION,),
    "api": (records.SYNCHRONIZATION, *records.API_KINDS),
}


class CuptiTracer:
    def __init__(self, streams: dict[Context, list[int]], detail: Detail) -> None:
        self._mark = kernels.Launch(next(iter(streams)), kernels.MARK)
        self._joins = [
            (kernels.Launch(context, kernels.JOIN), stream)
            for context in (streams if detail == "waits" else ())
            for stream in streams[context]
        ]
        self._began = 0
        self.on_host: list[tuple[int, int]] = []
        self.calls: list[TracedCall] = []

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
def trace(streams: dict[Context, list[int]], detail: Detail) -> Iterator[CuptiTracer]:
    """`streams` has the caller's streams in each context."""
    if in_use.locked():
        raise Unavailable("another measurement is using CUPTI", "Run one measurement at a time.")
    with in_use:
        tracer = CuptiTracer(streams, detail)
        try:
            cupti.enable(_HOST_KINDS[detail])
            opening = read_both_clocks()
            yield tracer
            tick = tick_length(opening)
        finally:
            driver.drain(streams)
            cupti.disable()
        parsed = parsed_records()
        tracer.calls = records.split_into_calls(parsed, tracer.on_host, tick, cache(cupti.api_name))


def parsed_records() -> list[records.Record]:
    name_at = cache(cupti.name_at)
    parsed = [
        record
        for buffer, offsets in cupti.completed_buffers()
        for offset in offsets
        if (record := records.parse(buffer, offset, name_at)) is not None
    ]
    if dropped := cupti.dropped_records():
        raise Unavailable(f"CUPTI dropped {dropped} records", "Time a smaller piece.")
    return parsed


def detach(contexts: tuple[Context, ...]) -> str | None:
    if in_use.locked():
        return "another measurement is using it"
    with in_use:
        memory = min(driver.properties(context.index).memory_bytes for context in contexts)
        return cupti.detach(memory, contexts)


def read_both_clocks() -> tuple[float, int]:
    """Seconds and CUPTI's ticks at one moment: the tightest of a few tries."""
    tries = [(time.perf_counter(), cupti.timestamp(), time.perf_counter()) for _ in range(5)]
    before, ticks, after = min(tries, key=lambda reading: reading[2] - reading[0])
    return (before + after) / 2, ticks


def tick_length(opening: tuple[float, int]) -> float:
    """A nanosecond, unless torch.profiler has left CUPTI counting CPU cycles."""
    while True:
        seconds, ticks = read_both_clocks()
        elapsed = seconds - opening[0]
        tick = elapsed / max(1, ticks - opening[1])
        if abs(tick / 1e-9 - 1) < 0.005:
            return 1e-9
        if elapsed >= _SHORTEST_CALIBRATION:
            return tick
