"""The result of `truelap doctor`."""

from dataclasses import dataclass, field
from typing import ClassVar

from truelap.results.base import Result
from truelap.system.environment import Ceilings


@dataclass(frozen=True)
class Check:
    """A workload of known duration, and the seconds that truelap measured for it."""

    name: str
    expected: float
    tolerance: float
    measured: float | None
    method: str
    """How it was measured, or why it was not."""

    @property
    def failed(self) -> bool:
        return self.measured is not None and abs(self.measured - self.expected) > self.tolerance


@dataclass(frozen=True)
class AllReduce:
    """One size's time, back to back on the slowest rank, and nccl-tests' two bandwidths in B/s."""

    nbytes: int
    time: float
    algorithm_bandwidth: float
    bus_bandwidth: float


@dataclass(frozen=True, kw_only=True, repr=False)
class Checkup(Result):
    kind: ClassVar[str] = "doctor"
    facts: dict[str, str] = field(default_factory=dict)
    checks: tuple[Check, ...] = ()
    ceilings: dict[str, Ceilings] = field(default_factory=dict)
    all_reduce: tuple[AllReduce, ...] = ()

    @property
    def ok(self) -> bool:
        return not any(check.failed for check in self.checks)
