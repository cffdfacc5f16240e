"""The fallback clock: CUDA events on the caller's streams, behind a gate that expires."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_size_t, c_uint32, c_uint64, c_void_p, sizeof

from truelap.backends.backend import Unavailable
from truelap.backends.cuda import cupti, driver, kernels
from truelap.backends.cuda.driver import Context, CudaError
from truelap.backends.cuda.events import EventPair

_MAPPED_ON_EVERY_GPU = 0x3
_OPENED, _EXPIRED = 0, 1
_Flags = c_uint32 * 2


class EventGate:
    def __init__(self, streams: dict[Context, int], cleanup: ExitStack) -> None:
        self._streams = streams
        first = next(iter(streams))
        with first:
            size = c_size_t(sizeof(_Flags))
            memory = driver.fetch(c_void_p, "cuMemHostAlloc", size, _MAPPED_ON_EVERY_GPU)
            cleanup.callback(driver.release, first, "cuMemFreeHost", memory)
            self._address = driver.fetch(
                c_uint64, "cuMemHostGetDevicePointer_v2", c_void_p(memory), 0
            )
        self._flags = _Flags.from_address(memory)
        self._pairs = {c.device: EventPair(c, stream, cleanup) for c, stream in streams.items()}
        cleanup.callback(self._let_go)

    def close(self, limit: float) -> None:
        self._flags[_OPENED] = self._flags[_EXPIRED] = 0
        for context, stream in self._streams.items():
            kernels.Launch(context, kernels.GATE, self._address, round(limit * 1e9))(stream)
        for pair in self._pairs.values():
            pair.start()

    def open(self) -> bool:
        for pair in self._pairs.values():
            pair.stop()
        held = not self._flags[_EXPIRED]
        self._flags[_OPENED] = 1
        return held

    def elapsed(self) -> dict[str, float]:
        return {device: pair.elapsed() for device, pair in self._pairs.items()}

    def _let_go(self) -> None:
        """No gate may still be reading the flags when they are freed."""
        self._flags[_OPENED] = 1
        driver.drain(self._streams)


@contextmanager
def gate(streams: dict[Context, int]) -> Iterator[EventGate]:
    if cupti.under_nsight_compute():
        raise Unavailable("Nsight Compute replays kernels, which stretches every clock")
    with ExitStack() as cleanup:
        try:
            made = EventGate(streams, cleanup)
            made.close(0.2)
            held = made.open()
            for context in streams:
                context.synchronize()
        except CudaError as error:
            raise Unavailable(f"the gate cannot be set up ({error})") from None
        if not held:
            raise Unavailable("launches block here, as under CUDA_LAUNCH_BLOCKING")
        yield made
