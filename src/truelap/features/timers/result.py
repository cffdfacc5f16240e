"""The result of `methods`."""

from dataclasses import dataclass
from typing import ClassVar

from truelap.core.estimate import Estimate
from truelap.features.timing.result import Timing
from truelap.results.base import Result


@dataclass(frozen=True)
class Reading:
    """What one way of timing gives for a call."""

    timer: str
    variant: str
    time: Estimate | None
    note: str
    """What it really measured or, if `time` is None, why it cannot be done."""

    @property
    def name(self) -> str:
        return f"{self.timer}, {self.variant}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Methods(Result):
    kind: ClassVar[str] = "methods"
    rows: tuple[Reading, ...]
    timing: Timing
    loops: dict[str, float]
    """Seconds for a synchronised loop, by its number of calls."""
    fixed_cost: float | None
    """The intercept of a line through `loops`, in seconds; None if noise hides it."""
    per_call: float | None
    """That line's slope, in seconds a call; None if there was time for only one loop length."""
