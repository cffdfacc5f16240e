"""NVIDIA GPUs, whichever framework drives them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from ctypes import c_size_t, c_uint64, c_void_p
from functools import partial
from typing import Any

from truelap.backends import cupy, jax, pytorch
from truelap.backends.backend import Backend
from truelap.backends.cuda import driver, events, kernels, peak_rates, range_profiler, tracer
from truelap.backends.cuda.cupti_session import SESSION
from truelap.backends.cuda.driver import Context, CudaError
from truelap.backends.cuda.events import Stopwatch, StreamGate
from truelap.system import nvml
from truelap.system.environment import Ceilings
from truelap.trace.counters import Counters, NthLaunch
from truelap.trace.model import Trace

_FLUSH_THREADS = 256  # in a block of the flush kernel; a usual size, which every GPU allows
_COOLING = 1.0  # seconds of rest before measuring a throttled GPU, enough for a power cap to lift
_known_ceilings: dict[str, Ceilings] = {}


class CudaBackend(Backend):
    asynchronous = True
    flushes_l2 = True

    def __init__(self, contexts: tuple[Context, ...]) -> None:
        self._contexts = contexts
        self._cards = {context.device: driver.properties(context.index) for context in contexts}
        self._streams = {context: _current_streams(context) for context in contexts}
        self._flushes: dict[Context, kernels.Launch] = {}
        self._cleanup = ExitStack()
        for context, streams in self._streams.items():
            with context:
                if any(stream and driver.capture_status(stream) for stream in streams):
                    raise RuntimeError("nothing can be timed while a CUDA graph is being captured")

    def gpus(self) -> dict[str, dict[str, Any]]:
        return {
            device: card.described() | {"driver": nvml.driver_version(card.uuid)}
            for device, card in self._cards.items()
        }

    def wait(self) -> None:
        for context in self._contexts:
            context.synchronize()

    def wait_for_caller(self) -> None:
        _wait_for_streams(self._streams)

    def own_stream(self, number: int) -> Callable[[], None]:
        if driver.current_context() is None:  # cuBLAS warns in a thread that has no context
            driver.call("cuCtxSetCurrent", c_void_p(self._contexts[0].handle))
        streams = {}
        for context in self._contexts:
            shared = pytorch.use_spare_stream(context.index, number)
            streams[context] = [cupy.use_new_stream(context.index, shared) or 0]
        return partial(_wait_for_streams, streams)

    def flush_cache(self) -> None:
        for context in self._contexts:
            with context:
                # Lines marked as persisting would survive the flush. Older GPUs have none.
                with suppress(CudaError):
                    driver.call("cuCtxResetPersistingL2Cache")
                if context not in self._flushes:
                    self._flushes[context] = self._prepare_flush(context)
                self._flushes[context]()
                driver.call("cuStreamSynchronize", None)

    def _prepare_flush(self, context: Context) -> kernels.Launch:
        size = 2 * self._cards[context.device].l2_bytes
        try:
            address = driver.fetch(c_uint64, "cuMemAlloc_v2", c_size_t(size))
        except CudaError as error:
            raise CudaError(f"flushing L2 needs {size >> 20} MiB of GPU memory ({error})") from None
        self._cleanup.callback(driver.release, context, "cuMemFree_v2", address)
        blocks = size // (16 * _FLUSH_THREADS)  # each thread reads 16 bytes
        return kernels.Launch(
            context, kernels.FLUSH, address, blocks=blocks, threads=_FLUSH_THREADS
        )

    def trace(self, detail: tracer.Detail) -> AbstractContextManager[tracer.Tracer]:
        # JAX orders its own streams, so it has no current stream that others should have joined.
        only_jax = jax.platform() == "gpu" and not any(map(_framework_streams, self._contexts))
        streams = {context: [] if only_jax else s for context, s in self._streams.items()}
        return tracer.trace(streams, detail)

    def record_launches(self, traces: list[Trace]) -> AbstractContextManager[None]:
        return tracer.record_launches(self._contexts, traces)

    def replaying(
        self,
        device: str,
        chosen: Sequence[NthLaunch],
        seconds: float,
        found: dict[NthLaunch, Counters],
    ) -> AbstractContextManager[None]:
        return range_profiler.replaying(self._context(device), chosen, seconds, found)

    def gate(self) -> AbstractContextManager[StreamGate]:
        return events.gate({context: streams[0] for context, streams in self._streams.items()})

    def stopwatches(self, device: str, count: int) -> AbstractContextManager[Sequence[Stopwatch]]:
        context = self._context(device)
        return events.pairs(context, self._streams[context][0], count)

    def ceilings(self, device: str, afresh: bool = False) -> Ceilings:
        card = self._cards[device]
        # The slices of a card under MIG share its UUID.
        key = f"{card.uuid}-{card.multiprocessors}-cuda{driver.cuda_version()}"
        found = None if afresh else _known_ceilings.get(key) or peak_rates.read_saved(key)
        if found is None:
            before = nvml.health(card.uuid)
            if before.throttle_reasons:
                self.sleep(_COOLING)
                before = nvml.health(card.uuid)
            found = peak_rates.measure(self._context(device))
            # Do not save ceilings that other work, throttling or a missing cuBLAS has lowered.
            if not before.other_processes and not before.throttle_reasons and len(found.flops) > 1:
                peak_rates.save(key, found)
        _known_ceilings[key] = found
        return found

    def _context(self, device: str) -> Context:
        return next(context for context in self._contexts if context.device == device)

    def watts(self, device: str) -> float | None:
        return nvml.watts(self._cards[device].uuid)

    def detach(self) -> str | None:
        return SESSION.detach(self._contexts, min(c.memory_bytes for c in self._cards.values()))

    def clock_mhz(self) -> int:
        return sum(nvml.clock_mhz(card.uuid) or 0 for card in self._cards.values())

    def health(self) -> dict[str, nvml.Health]:
        return {device: nvml.health(card.uuid) for device, card in self._cards.items()}

    def close(self) -> None:
        self._flushes.clear()
        self._cleanup.close()


def _wait_for_streams(streams: dict[Context, list[int]]) -> None:
    for context in streams:
        with context:
            for stream in streams[context]:
                driver.call("cuStreamSynchronize", c_void_p(stream))


def _framework_streams(context: Context) -> set[int]:
    known = pytorch.current_stream(context.index), cupy.current_stream(context.index)
    return {stream for stream in known if stream is not None}


def _current_streams(context: Context) -> list[int]:
    """The streams that the caller would launch on, with the default stream last."""
    return sorted({0, *_framework_streams(context)}, reverse=True)
