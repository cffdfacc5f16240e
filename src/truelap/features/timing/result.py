"""The result of `bench`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar

from truelap.features.timing.result_parts import Load, Memory, Replay, Roofline, Threaded
from truelap.results.base import Estimate, Result
from truelap.trace.timeline import Timeline

CLOCKS = ("wall", "host", "pipelined", "device")


@dataclass(frozen=True)
class Kernel:
    """A kernel, copy or memset on one stream. `count` and `time` are means for one call."""

    name: str
    count: float
    time: float
    stream: int
    device: str
    kind: str
    full_name: str = field(repr=False)


def launches_in(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.count for kernel in kernels)


def are_uneven(kernels: Iterable[Kernel]) -> bool:
    """Whether the calls do not all launch the same work."""
    return any(kernel.count % 1 for kernel in kernels)


@dataclass(frozen=True, kw_only=True, repr=False)
class Timing(Result):
    """How long one call takes, in seconds, on four clocks."""

    kind: ClassVar[str] = "bench"
    wall: Estimate
    """From the call on an idle device until all its work is done."""
    host: Estimate
    """Until the call returns."""
    pipelined: Estimate
    """A call's share when calls run back to back."""
    device: Estimate | None
    """Time in which the GPU was busy with the call's work. If None, `methods` says why."""
    first_call: float
    verdict: str
    hardware: str
    cache: str = "warm"
    devices: dict[str, Estimate] = field(default_factory=dict)
    """Device time on each GPU in use, by names such as "cuda:0"."""
    kernels: tuple[Kernel, ...] = ()
    methods: dict[str, str] = field(default_factory=dict)
    """For each clock and each further part asked for, how it was measured or why it was not."""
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
    """Whose figures these are, if ranks measured together: at the top, the slowest one's."""
    ranks: tuple["Timing", ...] = ()
    timeline: Timeline | None = None
    """One traced call; None without CUPTI."""
