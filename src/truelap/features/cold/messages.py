"""What the parent asks of the child, and what comes back. Times are by `time.monotonic`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Request:
    statement: str
    setup: str
    before_each: str | None
    calls: int
    timeout: float


@dataclass(frozen=True)
class TimedPart:
    """The setup, or one call."""

    began: float
    ended: float
    new_memory: int


@dataclass(frozen=True)
class Stack:
    began: float
    ended: float
    in_page_faults: float
    """Seconds since the last stack, from their number and the cost of one."""
    frames: tuple[str, ...]
    """As `library:symbol`, innermost first; none if the thread was asleep."""


@dataclass(frozen=True)
class CauseSpan:
    began: float
    ended: float
    cause: str


@dataclass(frozen=True)
class ColdRecord:
    python_started: float
    setup: TimedPart
    calls: tuple[TimedPart, ...]
    warm_call: TimedPart
    """One more call under the sampler: what it shows is no cost of being first."""
    steady: tuple[float, ...]
    spans: tuple[CauseSpan, ...]
    stacks: tuple[Stack, ...]
    unsampled: str | None
    """Why there are no stacks."""
    tunes_convolutions: bool
    result_bytes: int
    environment: dict[str, Any]
    preloaded: tuple[str, ...] = ()
    """Modules that the statement imports, and that truelap had loaded for itself."""
