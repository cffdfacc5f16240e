"""The result of `verify`."""

from dataclasses import dataclass, field
from typing import ClassVar

from truelap.results.base import Estimate, Plottable, Signed

OWN_RESULT = "the CPU's own result"
RAISES = "it raises"


@dataclass(frozen=True)
class Trace:
    """An evenly spaced sample of one output, for plots. What is not finite is None."""

    output: str
    step: int
    expected: tuple[Signed | None, ...]
    values: tuple[Signed | None, ...]
    errors: tuple[float, ...]
    """The largest in each step, so that no bad element falls between two samples."""


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """How one result agrees with another. Errors are relative to the output's scale."""

    ok: bool
    relative_error: float | None = None
    """The mean, in the output that agrees least. None if nothing could be compared."""
    largest_error: float | None = None
    tolerance: float | None = None
    """For the mean. One element may be ten times as far off."""
    worst: str | None = None
    """The worst element, with its value and the expected one."""
    nan_mismatches: int = 0
    """Elements that are NaN or infinite on one side, and not the same on the other."""
    problem: str | None = None
    """A mismatch of shape or structure, or an exception."""
    trace: Trace | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class DeviceRow(Agreement):
    device: str
    cause: str | None = None
    """"tf32" or "random", if one explains the error."""
    host_time: Estimate | None = None
    """Wall time from inputs on the host to results on the host."""
    resident_time: Estimate | None = None
    """Wall time with inputs and results on the device."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification(Plottable):
    kind: ClassVar[str] = "verify"
    rows: tuple[DeviceRow, ...]
    reference: str
    skipped: dict[str, str] = field(default_factory=dict)
    """GPUs that were not asked for by name and could not be tried, with the reason."""

    @property
    def ok(self) -> bool:
        return all(row.ok for row in self.rows)
