"""One traced pass through CUPTI."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from truelap.backends.base import TracedCall, Unavailable
from truelap.backends.cuda import cupti, driver, kernels, records
from truelap.backends.cuda.driver import Context, CudaError

_in_use = threading.Lock()
_SHORTEST_CALIBRATION = 2e-3


class CuptiTracer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._began = 0
        self.on_host: list[tuple[int, int]] = []
        self.calls: list[TracedCall] = []

    def begin_call(self) -> None:
        kernels.mark(self._context)
        self._began = cupti.timestamp()

    def call_returned(self) -> None:
        self.on_host.append((self._began, cupti.timestamp()))

    def end_call(self) -> None:
        kernels.mark(self._context)


@contextmanager
def trace(contexts: tuple[Context, ...], waits: bool) -> Iterator[CuptiTracer]:
    if _in_use.locked():
        raise Unavailable("another measurement is using CUPTI", "Run one measurement at a time.")
    with _in_use:
        tracer = CuptiTracer(contexts[0])
        try:
            cupti.enable(waits)
            _load_kernels(contexts[0])
            opening = _read_both_clocks()
            yield tracer
            tick = _tick_length(opening)
        finally:
            # After a fault on the GPU this fails too, and must not hide the user's exception.
            with suppress(CudaError):
                for context in contexts:
                    context.synchronize()
            cupti.disable()
        name_at = cache(cupti.name_at)
        parsed = [
            record
            for buffer, offsets in cupti.completed_buffers()
            for offset in offsets
            if (record := records.parse(buffer, offset, name_at)) is not None
        ]
        if dropped := cupti.dropped_records():
            raise Unavailable(f"CUPTI dropped {dropped} records", "Time a smaller piece.")
        tracer.calls = records.split_into_calls(parsed, tracer.on_host, tick)


def detach(contexts: tuple[Context, ...]) -> str | None:
    if _in_use.locked():
        return "another measurement is using it"
    with _in_use:
        return cupti.detach(min(driver.properties(c.index).memory_bytes for c in contexts))


def _load_kernels(context: Context) -> None:
    """Load truelap's kernels now, so that a failure is not taken for one in the user's code."""
    try:
        kernels.spin(context, 0)
    except CudaError as error:
        raise Unavailable(f"truelap's own kernels do not run here ({error})") from None


def _read_both_clocks() -> tuple[float, int]:
    """Seconds and CUPTI's ticks at one moment: the tightest of a few tries."""
    tries = [(time.perf_counter(), cupti.timestamp(), time.perf_counter()) for _ in range(5)]
    before, ticks, after = min(tries, key=lambda reading: reading[2] - reading[0])
    return (before + after) / 2, ticks


def _tick_length(opening: tuple[float, int]) -> float:
    """A nanosecond, unless torch.profiler has left CUPTI counting CPU cycles."""
    while True:
        seconds, ticks = _read_both_clocks()
        elapsed = seconds - opening[0]
        tick = elapsed / max(1, ticks - opening[1])
        if abs(tick / 1e-9 - 1) < 0.005:
            return 1e-9
        if elapsed >= _SHORTEST_CALIBRATION:
            return tick
