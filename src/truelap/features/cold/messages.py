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
    in_page_faults: float  # seconds since the last stack: the faults' count times their cost
    frames: tuple[str, ...]  # as `library:symbol`, innermost first; none if asleep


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
    warm_call: TimedPart  # one more sampled call, whose causes belong to every call
    steady: tuple[float, ...]
    spans: tuple[CauseSpan, ...]
    stacks: tuple[Stack, ...]
    unsampled: str | None  # why there are no stacks
    tunes_convolutions: bool
    result_bytes: int
    environment: dict[str, Any]
    preloaded: tuple[str, ...] = ()  # the statement's imports that truelap had already loaded
