"""The result of `truelap diff`."""

from dataclasses import dataclass
from typing import ClassVar

from truelap.core.units import Word
from truelap.results.base import Result


class Status(Word):
    """The gate's verdict on one benchmark, in the order in which a report lists them."""

    REGRESSED = "regressed"
    IMPROVED = "improved"
    INCONCLUSIVE = "inconclusive"
    UNCHANGED = "unchanged"
    MISSING = "missing"
    OTHER_HARDWARE = "other-hardware"


@dataclass(frozen=True)
class Change:
    """One benchmark, before and after. `old` and `new` are medians over processes, in seconds.

    `ratio` is the new time over the old, and `low` to `high` is the range that it may lie in.
    """

    name: str
    status: Status
    note: str
    clock: str | None = None
    old: float | None = None
    new: float | None = None
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    old_processes: int = 0
    new_processes: int = 0
    doubt: str | None = None
    """Why it does not fail the gate, if it looks slower by more than the limit."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Diff(Result):
    kind: ClassVar[str] = "diff"
    rows: tuple[Change, ...]
    fail_above: float

    @property
    def ok(self) -> bool:
        return not any(row.status == Status.REGRESSED for row in self.rows)
