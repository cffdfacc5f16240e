"""The result of `verify`."""

from dataclasses import dataclass, field
from typing import ClassVar

from truelap.core.estimate import Estimate, Signed
from truelap.core.units import Word
from truelap.results.base import Plottable


class Cause(Word):
    TF32 = "tf32"
    RANDOM = "random"
    LOWER_PRECISION = "lower-precision"
    CACHED = "cached-result"


@dataclass(frozen=True)
class OutputSample:
    """An evenly spaced sample of one output, for plots. What is not finite is None."""

    output: str
    step: int
    expected: tuple[Signed | None, ...]
    values: tuple[Signed | None, ...]
    errors: tuple[float, ...]
    """The largest error in each `step` elements, so that the plot misses no bad element."""


@dataclass(frozen=True, kw_only=True)
class Agreement:
    """How one result agrees with another. Errors are relative to the output's scale."""

    ok: bool
    relative_error: float | None = None
    """The mean error, in the output that agrees least. None if nothing could be compared."""
    largest_error: float | None = None
    tolerance: float | None = None
    """The mean error allowed. One element may be ten times as far off."""
    worst: str | None = None
    """The worst element, with its value and the expected one."""
    nan_mismatches: int = 0
    """Elements that are NaN or infinite on one side, and not the same on the other."""
    problem: str | None = None
    """A mismatch of shape or structure, or an exception."""
    trace: OutputSample | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class DeviceRow(Agreement):
    device: str
    cause: Cause | None = None
    """What explains the error, if anything does."""
    found_with: str | None = None
    """The new values that showed the error, if the given ones did not."""
    raised: bool = False
    """Whether `problem` is an exception that the function raised."""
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
    is_own_reference: bool = False
    """Whether the reference is just the function's result on the CPU, with no more precision."""
    backward: str | None = None
    """Which gradients were compared, or why none were. None if there could be no gradients."""

    @property
    def ok(self) -> bool:
        return all(row.ok for row in self.rows)
