"""A job's ranks, merged into one result."""

from dataclasses import dataclass, field
from typing import ClassVar

from truelap.core.estimate import Estimate
from truelap.results.base import Result
from truelap.results.verdicts import Bound


@dataclass(frozen=True)
class Member:
    """One rank's steady step, in mean seconds."""

    rank: int
    node: int
    """The node's number. Nodes are numbered in the order of their lowest ranks."""
    steps: int
    latency: float
    blocked: float
    """The time in collectives, with the wait for other ranks."""
    phases: dict[str, float] = field(default_factory=dict)
    verdict: Bound = Bound.UNKNOWN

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
    """The slowest rank's step. Its mean is `compute` + `communication` + `waiting`."""
    compute: float = 0.0
    """Seconds a step outside collectives, as a mean over the ranks."""
    communication: float = 0.0
    """Seconds a step in collectives on the least-blocked rank: communication without waiting."""
    waiting: float = 0.0
    """Seconds a step that the mean rank waits for slower ones."""
    samples: float | None = None
    """Samples in a step, over all ranks."""
    steps_per_update: float | None = None
    straggler: int | None = None
    straggler_phase: str | None = None
    """The phase in which the straggler is slow, or a key of `Run.apart` if it is slow there."""
    straggler_sought: bool = False
    """False if there were too few ranks or steps to tell whether one rank holds the others up."""
    ended: str | None = None
    failed: tuple[int, ...] = ()
    """The ranks that died or hung, without those that failed only as a result."""
    process_start: float | None = None
    """Seconds until the loop, less `group_setup`. This and the next two are the worst rank's."""
    group_setup: float | None = None
    first_step: float | None = None
    with_stalls: Estimate | None = None
    """`latency`, with a step's share of the slowest rank's slow steps and validation."""
    communicates: bool = True
    """False if the ranks work each by itself. None waits then, and `compute` is the slowest's."""

    @property
    def ok(self) -> bool:
        return not self.failed

    @property
    def latencies(self) -> dict[int, float]:
        return {member.rank: member.latency for member in self.members}
