"""The result of `bench`."""

from dataclasses import dataclass, field
from typing import ClassVar

from truelap.core.estimate import Estimate
from truelap.core.units import Word
from truelap.results.base import Result
from truelap.results.verdicts import Bound
from truelap.trace.kernel_table import Kernel
from truelap.trace.timeline import Timeline

UNDERFILLED_BELOW = 0.5  # share of the multiprocessors; below it, most of the GPU has no work


@dataclass(frozen=True)
class Rate:
    """FLOPs or bytes: how many in a call, and how many a second of device time."""

    amount: float
    per_second: float
    ceiling: float | None = None
    """The highest rate that this GPU was measured to reach."""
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
    """The most bytes in use during the call, `held` included."""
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
    """Energy for one call, the GPU's idle power included."""


@dataclass(frozen=True)
class Threaded:
    """Several host threads calling at once."""

    count: int
    latency: Estimate
    """Seconds from a call until its own work is done."""
    throughput: float
    """Calls a second, by all threads together."""
    alone: float
    """Calls a second when only one of the threads runs."""


class Instrument(Word):
    CUPTI = "CUPTI"
    EVENTS = "CUDA events"


@dataclass(frozen=True, kw_only=True, repr=False)
class Timing(Result):
    """How long one call takes, in seconds, on four clocks."""

    kind: ClassVar[str] = "bench"
    wall: Estimate
    """Time from the call on an idle device until all its work is done."""
    host: Estimate
    """Time until the call returns."""
    pipelined: Estimate
    """A call's share of the time when calls run back to back."""
    device: Estimate | None
    """Time in which the GPU was busy with the call's work. If None, `methods` says why."""
    first_call: float
    verdict: Bound
    hardware: str
    cache: str = "warm"
    devices: dict[str, Estimate] = field(default_factory=dict)
    """Device time on each GPU in use, by names such as "cuda:0"."""
    kernels: tuple[Kernel, ...] = ()
    methods: dict[str, str] = field(default_factory=dict)
    """For each clock and each further part asked for, how it was measured or why it was not."""
    instrument: Instrument | None = None
    """What measured `device`."""
    batch: int = 1
    """How many calls a sample of the host's clocks averages, if one is too short to time."""
    still_attached: str | None = None
    """Why CUPTI stayed attached, which slows launches, while the host's clocks were read."""
    warmup: tuple[float, ...] = ()
    """Wall times of the warm-up, which no estimate includes."""
    host_pace: float | None = None
    """Seconds that a fixed Python loop took between the calls; None if they mostly slept."""
    roofline: Roofline | None = None
    graph: Replay | None = None
    memory: Memory | None = None
    burst: Load | None = None
    sustained: Load | None = None
    threaded: Threaded | None = None
    rank: int | None = None
    """The rank that these figures are from: the slowest, unless this is one of `ranks`."""
    ranks: "tuple[Timing, ...]" = ()  # Python 3.10 resolves no quoted name inside `tuple[]`
    timeline: Timeline | None = None
    """One traced call; None without CUPTI."""
    span: float | None = None
    """Seconds from the start of the warm-up to the last sample. A slower change is not seen."""
    items: float | None = None
    """How many items a call handles, as given."""

    @property
    def items_per_second(self) -> float | None:
        """By wall time; None unless `items` was given."""
        return (
            self.items / self.wall.median if self.items is not None and self.wall.median else None
        )
