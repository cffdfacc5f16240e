"""What measuring needs from a device. The base class is the CPU, which has nothing to wait for."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from truelap.backends import cupy, pytorch
from truelap.backends.cuda.events import Stopwatch, StreamGate
from truelap.backends.cuda.tracer import Detail, Tracer
from truelap.core.errors import Unavailable
from truelap.system import environment
from truelap.system.environment import Ceilings
from truelap.system.nvml import Health
from truelap.trace.counters import Counters, NthLaunch
from truelap.trace.model import Trace


class Backend:
    asynchronous = False
    flushes_l2 = False
    now = staticmethod(time.perf_counter)
    sleep = staticmethod(time.sleep)
    _cache_filler = b""

    def gpus(self) -> dict[str, dict[str, Any]]:
        """Facts about each GPU in use, under keys such as "cuda:0". Each has at least a "name"."""
        return {}

    def host(self) -> "Backend":
        """The backend for code that turns out not to use this device."""
        return Backend()

    def wait(self) -> None:
        """Wait for every stream of every device in use."""

    def wait_for_caller(self) -> None:
        """Wait for the calling thread's current streams only."""

    def flush_cache(self) -> None:
        if not self._cache_filler:
            self._cache_filler = b"\1" * (2 * environment.largest_cpu_cache())
        self._cache_filler.find(0)

    def own_stream(self, number: int) -> Callable[[], None]:
        """Give the calling thread its own stream from now on. Returns a function to wait for it."""
        return self.wait

    def trace(self, detail: Detail) -> AbstractContextManager[Tracer]:
        raise Unavailable("only NVIDIA GPUs can be traced", "Use wall and pipelined time.")

    def record_launches(self, traces: list[Trace]) -> AbstractContextManager[None]:
        """Add to `traces` the block's GPU work and CUDA calls, timed by `time.perf_counter`."""
        raise Unavailable("only NVIDIA GPUs can be traced", "Go by the host's times.")

    def replaying(
        self,
        device: str,
        chosen: Sequence[NthLaunch],
        seconds: float,
        found: dict[NthLaunch, Counters],
    ) -> AbstractContextManager[None]:
        """Add to `found` the hardware counters of chosen launches, as far as `seconds` allow."""
        raise Unavailable("only those of NVIDIA GPUs can be read", "")

    def gate(self) -> AbstractContextManager[StreamGate]:
        raise Unavailable("only NVIDIA GPUs have a device clock")

    def stopwatches(self, device: str, count: int) -> AbstractContextManager[Sequence[Stopwatch]]:
        raise Unavailable("only NVIDIA GPUs have CUDA events")

    def ceilings(self, device: str, afresh: bool = False) -> Ceilings:
        raise Unavailable("ceilings can be measured only on NVIDIA GPUs")

    def watts(self, device: str) -> float | None:
        return None

    def detach(self) -> str | None:
        """Detach the tracer, which slows every launch. If it must stay, return the reason."""
        return None

    def counters(self) -> dict[str, int]:
        """Counts that stop growing once a program is warm, by the activity that makes them grow."""
        return {
            "compiling": pytorch.compiled_graphs(),
            "taking more GPU memory": pytorch.driver_allocations() + cupy.pool_bytes(),
        }

    def clock_mhz(self) -> int:
        """The GPUs' clocks, summed; 0 if not known."""
        return 0

    def health(self) -> dict[str, Health]:
        return {}

    def close(self) -> None:
        """Free the memory that measuring has allocated."""
        self._cache_filler = b""
