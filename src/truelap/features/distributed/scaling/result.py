"""The result of `truelap scale`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar

from truelap.core.estimate import Estimate, Signed
from truelap.core.units import Word
from truelap.features.distributed.job.result import Job
from truelap.results.base import Result
from truelap.results.findings import ABOUT_SHARED_HARDWARE


class ScalingKind(Word):
    STRONG = "strong"  # the ranks share out the same work
    WEAK = "weak"  # each rank brings its own work
    MIXED = "mixed"


@dataclass(frozen=True)
class Size:
    """A job at one number of ranks, compared with the smallest job that ran."""

    ranks: int
    job: Job
    error: str | None = None
    throughput: float | None = None
    speedup: float | None = None
    efficiency: float | None = None
    lost: dict[str, Signed] = field(default_factory=dict)
    """Shares that add up to 1 - efficiency: "communication", "waiting" and "compute"."""

    @property
    def latency(self) -> Estimate | None:
        return self.job.latency

    @property
    def latencies(self) -> dict[int, float]:
        return self.job.latencies

    @property
    def straggler(self) -> int | None:
        return self.job.straggler


@dataclass(frozen=True)
class Projection:
    """A speed-up that was predicted from a fit to the other sizes, and not measured."""

    ranks: int
    speedup: float
    efficiency: float


@dataclass(frozen=True, kw_only=True, repr=False)
class Scaling(Result):
    kind: ClassVar[str] = "scale"
    rows: tuple[Size, ...]
    scaling: ScalingKind
    unit: str
    """What `throughput` counts in a second."""
    threads: int
    hardware: str
    projections: tuple[Projection, ...] = ()
    methods: dict[str, str] = field(default_factory=dict)
    interrupted: bool = False

    @property
    def ok(self) -> bool:
        return not any(row.error for row in self.rows)


def shares_hardware(size: Size) -> bool:
    return any(finding.code in ABOUT_SHARED_HARDWARE for finding in size.job.findings)


def lacks_a_group(sizes: Iterable[Size]) -> bool:
    """Whether several ranks ran without ever setting up a process group."""
    return any(size.ranks > 1 and size.speedup and size.job.group_setup is None for size in sizes)
