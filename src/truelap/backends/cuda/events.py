"""CUDA events, and the fallback clock that uses them where CUPTI cannot trace."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_float, c_size_t, c_uint32, c_uint64, c_void_p, sizeof

from truelap.backends.cuda import cupti, driver, kernels
from truelap.backends.cuda.driver import Context, CudaError
from truelap.core.errors import Unavailable

_MAPPED_ON_EVERY_GPU = 0x3  # cuda.h: CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP
_OPENED = 0  # index of the flag that the host sets, to end the gate kernel in kernels.ptx
_EXPIRED = 1  # index of the flag that the gate kernel sets if its time runs out first
_Flags = c_uint32 * 2


class Stopwatch:
    """A pair of CUDA events that times a stretch of one stream. `cleanup` destroys the events."""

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
        """Seconds between the two events. The stream must have passed both."""
        with self._context:
            return float(driver.fetch(c_float, "cuEventElapsedTime", self._start, self._end)) / 1e3


@contextmanager
def pairs(context: Context, stream: int, count: int) -> Iterator[list[Stopwatch]]:
    with ExitStack() as cleanup:
        yield [Stopwatch(context, stream, cleanup) for _ in range(count)]


def _event(context: Context, cleanup: ExitStack) -> c_void_p:
    with context:
        handle = driver.fetch(c_void_p, "cuEventCreate", 0)
    cleanup.callback(driver.release, context, "cuEventDestroy_v2", handle)
    return c_void_p(handle)


class StreamGate:
    """Holds the caller's streams while a call queues its work, so events see no host delays."""

    def __init__(self, streams: dict[Context, int], cleanup: ExitStack) -> None:
        self._streams = streams
        first = next(iter(streams))
        with first:
            size = c_size_t(sizeof(_Flags))
            memory = driver.fetch(c_void_p, "cuMemHostAlloc", size, _MAPPED_ON_EVERY_GPU)
            cleanup.callback(driver.release, first, "cuMemFreeHost", memory)
            pointer = c_void_p(memory)
            self._address = driver.fetch(c_uint64, "cuMemHostGetDevicePointer_v2", pointer, 0)
        self._flags = _Flags.from_address(memory)
        self._pairs = {c.device: Stopwatch(c, stream, cleanup) for c, stream in streams.items()}
        cleanup.callback(self._let_go)

    def close(self, limit: float) -> None:
        """Hold the streams, for `limit` seconds at most."""
        self._flags[_OPENED] = self._flags[_EXPIRED] = 0
        for context, stream in self._streams.items():
            kernels.Launch(context, kernels.GATE, self._address, round(limit * 1e9))(stream)
        for pair in self._pairs.values():
            pair.start()

    def open(self) -> bool:
        """Let the queued work run. False if the gate had already expired."""
        for pair in self._pairs.values():
            pair.stop()
        held = not self._flags[_EXPIRED]
        self._flags[_OPENED] = 1
        return held

    def elapsed(self) -> dict[str, float]:
        return {device: pair.elapsed() for device, pair in self._pairs.items()}

    def _let_go(self) -> None:
        """End the gate kernels, which must not still be reading the flags when those are freed."""
        self._flags[_OPENED] = 1
        driver.drain(self._streams)


@contextmanager
def gate(streams: dict[Context, int]) -> Iterator[StreamGate]:
    if cupti.under_nsight_compute():
        raise Unavailable("Nsight Compute replays kernels, which stretches every clock")
    with ExitStack() as cleanup:
        try:
            made = StreamGate(streams, cleanup)
            made.close(0.2)  # a trial: if launches block, the gate expires before it is opened
            held = made.open()
            for context in streams:
                context.synchronize()
        except CudaError as error:
            raise Unavailable(f"the stream gate cannot be set up ({error})") from None
        if not held:
            raise Unavailable("launches block here, as under CUDA_LAUNCH_BLOCKING")
        yield made
