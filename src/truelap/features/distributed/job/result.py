"""A job's ranks merged into one result, and the result of `truelap scale`."""

from dataclasses import dataclass, field
from typing import ClassVar

from truelap.results.base import Estimate, Result, Signed

STRONG, WEAK, MIXED = "strong", "weak", "mixed"


@dataclass(frozen=True)
class Member:
    """One rank's steady step, in mean seconds."""

    rank: int
    node: int
    """Numbered in the order of their lowest ranks."""
    steps: int
    latency: float
    blocked: float
    """In communication, its wait for other ranks included."""
    phases: dict[str, float] = field(default_factory=dict)
    verdict: str = "unknown"

    @property
    def own(self) -> float:
        return max(0.0, self.latency - self.blocked)


@dataclass(frozen=True, kw_only=True, repr=False)
class Job(Result):
    """All ranks of one run. Only lengths of time are compared, so no clocks have to agree."""

    kind: ClassVar[str] = "job"
    ranks: int
    members: tuple[Member, ...]
    missing: tuple[int, ...]
    token: str
    hardware: str
    lap: str | None = None
    """The lap that stands in for a step, if one does."""
    latency: Estimate | None = None
    """The slowest rank's step. Its mean is the sum of the next three."""
    compute: float = 0.0
    """The mean rank's own time."""
    communication: float = 0.0
    """That of the rank which waits least."""
    waiting: float = 0.0
    """For slower ranks."""
    samples: float | None = None
    """In a step, over all ranks."""
    steps_per_update: float | None = None
    straggler: int | None = None
    straggler_phase: str | None = None
    """Or the kind of step that stands apart, if the rank is slow only in those."""
    ended: str | None = None
    failed: tuple[int, ...] = ()
    """The ranks that died or hung, and not those that only followed."""
    process_start: float | None = None
    """Until the loop begins, without `group_setup`. This and the next two are the longest."""
    group_setup: float | None = None
    first_step: float | None = None

    @property
    def ok(self) -> bool:
        return not self.failed

    @property
    def latencies(self) -> dict[int, float]:
        return {member.rank: member.latency for member in self.members}


@dataclass(frozen=True)
class Size:
    """A job at one number of ranks, set against the smallest that ran."""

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
    """From a fit. It was not measured."""

    ranks: int
    speedup: float
    efficiency: float


@dataclass(frozen=True, kw_only=True, repr=False)
class Scaling(Result):
    kind: ClassVar[str] = "scale"
    rows: tuple[Size, ...]
    scaling: str
    """"strong" if the ranks share out the same work, and "weak" if each brings its own."""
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
