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
    """Numbered in the order of their lowest ranks."""
    steps: int
    latency: float
    blocked: float
    """In communication, its wait for other ranks included."""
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
    straggler_sought: bool = False
    """False if there were too few ranks or steps to tell whether one rank holds the others up."""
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
