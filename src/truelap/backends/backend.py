"""What measuring needs from a device. The base class is the CPU, which has nothing to wait for."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from truelap.backends import cupy, pytorch
from truelap.core.stats.spans import union_length
from truelap.results.ceilings import Ceilings
from truelap.system import environment
from truelap.system.nvml import Health

TO_HOST = "copy device to host"
Detail = Literal["work", "waits", "api"]
"""What a trace adds to GPU work: nothing, waits and unjoined streams, or waits and API calls."""


class Unavailable(Exception):
    """An instrument cannot be used here. Its text says why, as a clause."""

    def __init__(self, reason: str, remedy: str = "Run `truelap doctor`.") -> None:
        super().__init__(reason)
        self.remedy = remedy


class Activity(NamedTuple):
    """A kernel, copy or memset, in seconds. A tuple, because one call may have 100,000."""

    kind: str  # "kernel", "transfer" (to or from the host), "copy" or "memset"
    name: str
    device: str
    stream: int
    start: float
    end: float
    blocks: int = 0
    threads: int = 0  # in a block


@dataclass(frozen=True)
class TracedCall:
    activities: tuple[Activity, ...]
    host: float
    """Seconds until the call returned, which tracing lengthens."""
    waits: tuple[tuple[float, float], ...] = ()
    """When the host waited for the GPU before the call returned, in seconds since it began."""
    unjoined: float = 0.0
    """How long work ran on after the caller's streams had finished."""
    api_calls: tuple[str, ...] = ()
    began: float = 0.0
    """On the clock of `activities`."""

    def busy(self, device: str) -> float:
        """Seconds of work on one GPU. What overlaps counts once."""
        return union_length((a.start, a.end) for a in self.activities if a.device == device)


class Tracer(Protocol):
    """Records all GPU work in the process, and sorts it into calls."""

    calls: list[TracedCall]
    """Filled when tracing ends."""

    def begin_call(self) -> None: ...
    def call_returned(self) -> None: ...
    def result_ready(self) -> None: ...
    def end_call(self) -> None: ...


class LiveTrace(NamedTuple):
    """A stretch of a running program, in the seconds of `time.perf_counter`."""

    work: list[tuple[float, Activity]]
    """Each with the last noted time before its launch. Unfinished work has no length."""
    waits: list[tuple[float, float, int]]
    """When a thread waited for the GPU, and 32 bits of its id; 0 if that is not known."""
    threads: frozenset[int] = frozenset()
    """The ids of all that called the runtime."""


class Probe(Protocol):
    """One GPU of a running program. Only `attach` and `detach` wait for it."""

    device: str

    def describe(self) -> dict[str, Any]: ...
    def identity(self) -> str: ...
    def stream(self) -> int: ...
    def capturing(self) -> bool: ...
    def mark(self, stream: int) -> Any: ...
    def reached(self, mark: Any) -> bool: ...
    def between(self, start: Any, end: Any) -> float | None:
        """None until the GPU has passed both."""

    def idle(self, stream: int, within: float) -> bool: ...
    def attach(self) -> None: ...
    def detach(self) -> str | None:
        """If CUPTI has to stay, why."""

    def start_trace(self) -> None: ...
    def note_time(self) -> None: ...
    def stop_trace(self) -> LiveTrace: ...
    def abandon_trace(self) -> None: ...


class Gate(Protocol):
    """Holds the caller's streams while a call queues its work, so events see no host delays."""

    def close(self, limit: float) -> None:
        """Hold the streams, for `limit` seconds at most."""

    def open(self) -> bool:
        """Let the queued work run. False if the gate had already expired."""

    def elapsed(self) -> dict[str, float]:
        """Seconds between the events on each GPU, once the work is done."""


class Stopwatch(Protocol):
    """Two events on the caller's stream."""

    def start(self) -> None: ...
    def stop(self) -> None: ...
    def elapsed(self) -> float: ...


class Backend:
    asynchronous = False
    flushes_l2 = False
    now = staticmethod(time.perf_counter)
    sleep = staticmethod(time.sleep)
    _cache_filler = b""

    def gpus(self) -> dict[str, dict[str, Any]]:
        """The GPUs in use, by names such as "cuda:0". Each has at least a "name"."""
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
        """Give the calling thread a stream of its own for good. Returns what waits for it."""
        return self.wait

    def trace(self, detail: Detail) -> AbstractContextManager[Tracer]:
        raise Unavailable("only NVIDIA GPUs can be traced", "Use wall and pipelined time.")

    def gate(self) -> AbstractContextManager[Gate]:
        raise Unavailable("only NVIDIA GPUs have a device clock")

    def stopwatches(self, device: str, count: int) -> AbstractContextManager[Sequence[Stopwatch]]:
        raise Unavailable("only NVIDIA GPUs have CUDA events")

    def ceilings(self, device: str, afresh: bool = False) -> Ceilings:
        raise Unavailable("only NVIDIA GPUs have ceilings")

    def watts(self, device: str) -> float | None:
        return None

    def detach(self) -> str | None:
        """Undo what tracing costs each launch. If that cannot be done, say why."""
        return None

    def counters(self) -> dict[str, int]:
        """Counts that stand still once a program is warm."""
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
        """Give back what measuring took."""
        self._cache_filler = b""
