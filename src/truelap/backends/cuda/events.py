"""CUDA events."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_float, c_void_p

from truelap.backends.cuda import driver
from truelap.backends.cuda.driver import Context


class EventPair:
    """Times a stretch of one stream. `cleanup` destroys the events."""

    def __init__(self, context: Context, stream: int, cleanup: ExitStack) -> None:
        self._context, self._stream = context, c_void_p(stream)
        self._start, self._end = _event(context, cleanup), _event(context, cleanup)

    def start(self) -> None:
        with self._context:
            driver.call("cuEventRecord", self._start, self._stream)

    def stop(self) -> None:
        with self._context:
            driver.call("cuEventRecord", self._end, self._stream)

    def elapsed(self) -> float:
        """Seconds, once the stream has passed both events."""
        with self._context:
            return float(driver.fetch(c_float, "cuEventElapsedTime", self._start, self._end)) / 1e3


@contextmanager
def pairs(context: Context, stream: int, count: int) -> Iterator[list[EventPair]]:
    with ExitStack() as cleanup:
        yield [EventPair(context, stream, cleanup) for _ in range(count)]


def _event(context: Context, cleanup: ExitStack) -> c_void_p:
    with context:
        handle = driver.fetch(c_void_p, "cuEventCreate", 0)
    cleanup.callback(driver.release, context, "cuEventDestroy_v2", handle)
    return c_void_p(handle)
