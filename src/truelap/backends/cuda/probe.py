"""Looking at a GPU from inside a running program, without waiting for it."""

import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from ctypes import byref, c_float, c_void_p
from functools import cache
from typing import Any

from truelap.backends import cupy
from truelap.backends.backend import LiveTrace, Unavailable
from truelap.backends.cuda import cupti, driver, records, tracer
from truelap.backends.cuda.driver import Context, CudaError
from truelap.backends.pytorch import hookpoints


class Mark:
    """An event on a stream. It goes back to its pool when nothing refers to it."""

    __slots__ = ("_pool", "handle")

    def __init__(self, pool: list[c_void_p]) -> None:
        self._pool = pool
        self.handle = pool.pop() if pool else c_void_p(driver.fetch(c_void_p, "cuEventCreate", 0))

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._pool.append(self.handle)


class CudaProbe:
    def __init__(self, context: Context) -> None:
        self._context, self._pool = context, list[c_void_p]()
        self._torch_stream: Callable[[int], int] | None = None
        self._opening: tuple[float, int] | None = None
        self.device = context.device
        self._current = c_void_p()
        self._current_place = byref(self._current)
        with context:
            self._unused = Mark(self._pool)

    def describe(self) -> dict[str, Any]:
        return driver.properties(self._context.index).described()

    def identity(self) -> str:
        return driver.properties(self._context.index).uuid

    def stream(self) -> int:
        index = self._context.index
        self._torch_stream = self._torch_stream or hookpoints.raw_stream_getter()
        return self._torch_stream(index) if self._torch_stream else cupy.current_stream(index) or 0

    def capturing(self) -> bool:
        """While a CUDA graph is being captured, even a query would spoil it."""
        if capturing := bool((stream := self.stream()) and driver.capture_status(stream)):
            cupti.note_graphs()
        return capturing

    def mark(self, stream: int) -> Mark:
        driver.call("cuCtxGetCurrent", self._current_place)
        with nullcontext() if self._current.value == self._context.handle else self._context:
            mark = Mark(self._pool)
            driver.call("cuEventRecord", mark.handle, c_void_p(stream))
        return mark

    def reached(self, mark: Mark) -> bool:
        return driver.is_ready("cuEventQuery", mark.handle)

    def between(self, start: Mark, end: Mark) -> float | None:
        elapsed = c_float()
        known = driver.is_ready("cuEventElapsedTime", byref(elapsed), start.handle, end.handle)
        return max(0.0, elapsed.value / 1e3) if known else None

    def idle(self, stream: int, within: float) -> bool:
        deadline = time.perf_counter() + within
        with self._context:
            while not driver.is_ready("cuStreamQuery", c_void_p(stream)):
                if time.perf_counter() >= deadline:
                    return False
        return True

    def attach(self) -> None:
        """This and `detach` wait for the GPU's queue. Starting and stopping a trace then do not."""
        driver.drain([self._context])  # here, since CUPTI's own wait would hold the GIL
        self.start_trace()
        self.abandon_trace()

    def detach(self) -> str | None:
        return tracer.detach((self._context,))

    def start_trace(self) -> None:
        if not tracer.in_use.acquire(blocking=False):
            raise Unavailable("another measurement is using CUPTI", "Run one at a time.")
        self._opening = (0.0, 0)
        try:
            cupti.enable((records.SYNCHRONIZATION, records.RUNTIME))
        except BaseException:
            self.abandon_trace()
            raise
        self._opening = tracer.read_both_clocks()

    def note_time(self) -> None:
        """A poll leaves a record with both the time and the number of the next launch."""
        self.reached(self._unused)

    def stop_trace(self) -> LiveTrace:
        assert self._opening
        seconds, ticks = self._opening
        try:
            tick = tracer.tick_length(self._opening)
            cupti.disable()
            parsed = tracer.parsed_records()
        finally:
            self.abandon_trace()
        return records.live_trace(parsed, lambda at: seconds + (at - ticks) * tick)

    def abandon_trace(self) -> None:
        if self._opening:
            self._opening = None
            try:
                cupti.disable()
            finally:
                tracer.in_use.release()


@cache
def _probe(context: Context) -> CudaProbe:
    """One for each context, so that repeated watches share its events."""
    return CudaProbe(context)


def find(index: int | None) -> CudaProbe | None:
    """For a GPU that the program has started; without an index, this thread's current one."""
    with suppress(CudaError):
        if index is None:
            context = driver.current_context()
        else:
            context = next((c for c in driver.active_contexts() if c.index == index), None)
        return _probe(context) if context else None
    return None
