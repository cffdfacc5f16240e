"""The parts of a `Timing` that only some options measure."""

from dataclasses import dataclass

from truelap.results.base import Estimate


@dataclass(frozen=True)
class Rate:
    """FLOPs or bytes: how many in a call, and how many a second of device time."""

    amount: float
    per_second: float
    ceiling: float | None = None
    """The most a second that this GPU was seen to do."""
    ceiling_name: str = ""
    """The dtype or level of memory that the ceiling holds for; without a ceiling, why not."""

    @property
    def share(self) -> float | None:
        return self.per_second / self.ceiling if self.ceiling else None


@dataclass(frozen=True)
class Roofline:
    compute: Rate | None
    memory: Rate | None
    fill: float | None
    """The share of the GPU's multiprocessors that the kernels' grids can occupy, over time."""


@dataclass(frozen=True)
class Replay:
    """The call's clocks as a CUDA graph."""

    wall: Estimate
    pipelined: Estimate


@dataclass(frozen=True)
class Memory:
    """GPU memory in a warm call."""

    held: int | None
    """Bytes in use by PyTorch and CuPy before the call."""
    peak: int | None
    """The most in use during it, `held` included."""
    driver_allocations: float | None
    """How often a call asks the driver for memory, on average."""


@dataclass(frozen=True)
class Load:
    """A GPU under calls that run back to back. What NVML cannot say is None."""

    time: Estimate
    clock_mhz: int | None = None
    throttle_reasons: tuple[str, ...] = ()
    watts: float | None = None
    joules: float | None = None
    """For one call, the GPU's idle power included."""


@dataclass(frozen=True)
class Threaded:
    """Several host threads calling at once."""

    count: int
    latency: Estimate
    """From a call until its own work is done."""
    throughput: float
    """Calls a second, by all threads together."""
    alone: float
    """Calls a second by one such thread."""
