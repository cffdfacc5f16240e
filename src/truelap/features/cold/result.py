"""The result of `cold_start`."""

from dataclasses import dataclass
from typing import ClassVar

from truelap.results.base import Result

CACHES = ("current", "empty", "filled")


@dataclass(frozen=True)
class Stage:
    """The setup, or one call."""

    time: float
    causes: dict[str, float]
    """Seconds for each cause, largest first, and last the remainder. They add up to `time`."""
    new_memory: int = 0
    """Bytes by which the allocator's pool grew; on a CPU, the process's resident memory."""


@dataclass(frozen=True, kw_only=True, repr=False)
class ColdStart(Result):
    """The time until a statement's first result in a new process, in seconds."""

    kind: ClassVar[str] = "cold"
    startup: float
    """The time to start Python."""
    setup: Stage
    calls: tuple[Stage, ...]
    """The first few calls. Each one's result is held until the next has returned."""
    steady: float
    """The median wall time of later calls."""
    result_bytes: int
    caches: str
    hardware: str
    method: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.calls:
            raise ValueError("a cold start has at least one call")

    @property
    def first_call(self) -> float:
        return self.calls[0].time

    @property
    def causes(self) -> dict[str, float]:
        """Seconds of the first call for each cause. With "remainder" they sum to `first_call`."""
        return self.calls[0].causes

    @property
    def total(self) -> float:
        """Seconds from starting the process to the first result."""
        return self.startup + self.setup.time + self.first_call
