"""What a GPU's hardware counters say about one launch of a kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from truelap.trace.limits import Limit

SECTOR = 32  # bytes; the caches move nothing smaller
REPLAYS = 13  # of a launch, at most, since the hardware holds only some counters at a time


class NthLaunch(NamedTuple):
    """One of a call's launches, in terms that hold for the next call too."""

    symbol: str
    earlier: int  # launches of that kernel which come before it


@dataclass(frozen=True)
class Counters:
    seconds: float  # that a replay took
    blocks: int
    utilization: Mapping[Limit, float]  # each unit's throughput, as a share of its peak
    occupancy: float  # as achieved
    active_lanes: float  # of a warp's 32, in the mean instruction
    evenness: float = 1.0  # the time in which the mean multiprocessor works, over the busiest one's
    dram_bytes: float = 0.0
    requested_bytes: float = 0.0  # of global memory, by the threads' own instructions
    global_requests: float = 0.0  # loads and stores, each of a whole warp
    global_sectors: float = 0.0  # that those requests touched
    local_sectors: float = 0.0
    host_sectors: float = 0.0  # of the host's memory
    l2_sectors: float = 0.0
    atomic_sectors: float = 0.0  # of those in L2
    shared_wavefronts: float = 0.0  # cycles in which shared memory served a request
    bank_conflicts: float = 0.0  # of those cycles, the ones that conflicts added
    conversions: float = 0.0  # instructions that change a number's type, for each thread
    float64_instructions: float = 0.0  # for each thread
    # By dtype, on the busiest pipe. None if much of the arithmetic is of an uncounted kind.
    flops: Mapping[str, float] | None = field(default_factory=dict)
