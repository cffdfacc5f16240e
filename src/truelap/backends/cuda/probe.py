"""Looking at a GPU from inside a running program, without waiting for it."""

import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from ctypes import byref, c_float, c_void_p
from functools import cache
from typing import Any

from truelap.backends import cupy
from truelap.backends.cuda import driver, records
from truelap.backends.cuda.cupti_session import SESSION
from truelap.backends.cuda.driver import Context, CudaError
from truelap.backends.pytorch import hookpoints
from truelap.trace.model import Trace


class Mark:
    """A CUDA event on a stream. The event goes back to its pool when nothing refers to the mark."""

    __slots__ = ("_pool", "handle")

    def __init__(self, pool: list[c_void_p]) -> None:
        self._pool = pool
        self.handle = pool.pop() if pool else c_void_p(driver.fetch(c_void_p, "cuEventCreate", 0))

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._pool.append(self.handle)


class Probe:
    """One GPU of a running program. Only `attach` and `detach` wait for it."""

    def __init__(self, context: Context) -> None:
        self._context, self._pool = context, list[c_void_p]()
        self._torch_stream: Callable[[int], int] | None = None
        self.device = context.device
        self._current = c_void_p()
        self._current_pointer = byref(self._current)
        with context:
            self._event_to_poll = Mark(self._pool)

    def describe(self) -> dict[str, Any]:
        return driver.properties(self._context.index).described()

    def identity(self) -> str:
        return driver.properties(self._context.index).uuid

    def stream(self) -> int:
        index = self._context.index
        self._torch_stream = self._torch_stream or hookpoints.raw_stream_getter()
        return self._torch_stream(index) if self._torch_stream else cupy.current_stream(index) or 0

    def capturing(self) -> bool:
        """Whether the stream is capturing a CUDA graph, which even an event query would spoil."""
        if capturing := bool((stream := self.stream()) and driver.capture_status(stream)):
            SESSION.has_graphs = True
        return capturing

    def mark(self, stream: int) -> Mark:
        driver.call("cuCtxGetCurrent", self._current_pointer)
        with nullcontext() if self._current.value == self._context.handle else self._context:
            mark = Mark(self._pool)
            driver.call("cuEventRecord", mark.handle, c_void_p(stream))
        return mark

    def reached(self, mark: Mark) -> bool:
        return driver.is_ready("cuEventQuery", mark.handle)

    def between(self, start: Mark, end: Mark) -> float | None:
        """Seconds from one mark to the other; None until the GPU has passed both."""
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
        """Wait for the GPU and attach CUPTI. Starting and stopping a trace then need no wait."""
        driver.drain([self._context])  # here, since CUPTI's own wait would hold the GIL
        self.start_trace()
        self.abandon_trace()

    def detach(self) -> str | None:
        return SESSION.detach([self._context], driver.properties(self._context.index).memory_bytes)

    def start_trace(self) -> None:
        SESSION.start(self, (records.SYNCHRONIZATION, records.RUNTIME))

    def note_time(self) -> None:
        """Poll an event, so that the trace has a record of the time and of the next launch id."""
        self.reached(self._event_to_poll)

    def stop_trace(self) -> Trace:
        try:
            recorded, start, end, _ = SESSION.read(on_host_clock=True)
        finally:
            self.abandon_trace()
        return records.live_trace(recorded, start, end)

    def abandon_trace(self) -> None:
        SESSION.release(self)


_probe = cache(Probe)  # one for each context, so that repeated watches share its events


def find(index: int | None) -> Probe | None:
    """The probe of a GPU that the program has started; without an index, this thread's GPU."""
    with suppress(CudaError):
        if index is None:
            context = driver.current_context()
        else:
            context = next((c for c in driver.active_contexts() if c.index == index), None)
        return _probe(context) if context else None
    return None
