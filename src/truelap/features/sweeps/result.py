"""The result of `sweep`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from truelap.core.estimate import Estimate, Signed
from truelap.results import findings
from truelap.results.base import Plottable
from truelap.results.verdicts import Bound, Speed


@dataclass(frozen=True)
class Point:
    """One candidate at one combination of the axes. If it failed, `error` says how."""

    params: dict[str, Any]
    """Each axis's value: numbers, booleans and strings as they are, and others as text."""
    candidate: str | None
    time: Estimate | None = None
    """The time on the sweep's clock."""
    wall: Estimate | None = None
    device: Estimate | None = None
    rates: dict[str, float] = field(default_factory=dict)
    """Throughput by unit, such as "FLOP/s"."""
    ratio: Estimate | None = None
    """`time` over that of the first candidate that ran at this point, if there are several."""
    verdict: Speed | Bound | None = None
    """With several candidates, "baseline" or `compare`'s verdict; with one, `bench`'s."""
    codes: tuple[str, ...] = ()
    """The codes of this row's findings."""
    hardware: str = ""
    error: str | None = None
    host_pace: float | None = None
    replays: bool = False
    """Whether the candidate hands back a stored result where the first one does the work."""

    @property
    def throughput(self) -> float | None:
        return next(iter(self.rates.values()), None)

    @property
    def outputs_differ(self) -> bool:
        return any(
            k.code in self.codes for k in (findings.outputs_differ, findings.lower_precision)
        )

    @property
    def is_wrong(self) -> bool:
        """Whether the time is that of other work than the first candidate's."""
        return self.replays or findings.outputs_differ.code in self.codes

    @property
    def name(self) -> str:
        place = ", ".join(f"{axis}={value}" for axis, value in self.params.items())
        return place if self.candidate is None else f"{self.candidate}, {place}"


@dataclass(frozen=True)
class Crossover:
    """Along `axis`, `before` is the faster of two candidates at `low`, and `after` at `high`."""

    axis: str
    before: str
    after: str
    low: Signed
    high: Signed
    at: Signed
    """Where the two are equally fast, interpolated between `low` and `high`."""
    params: dict[str, Any]
    """The values of the other axes."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Sweep(Plottable):
    kind: ClassVar[str] = "sweep"
    rows: tuple[Point, ...]
    crossovers: tuple[Crossover, ...]
    clock: str
    cache: str
    interrupted: bool = False

    @property
    def ok(self) -> bool:
        failed_check = any(row.outputs_differ or row.replays for row in self.rows)
        return any(row.time for row in self.rows) and not failed_check

    def to_pandas(self) -> Any:
        """A row for each point, with a column for each axis. Times are medians, in seconds."""
        try:
            import pandas
        except ImportError:
            raise ImportError("to_pandas needs pandas: pip install pandas") from None
        return pandas.DataFrame([columns_of(row) for row in self.rows])


def columns_of(row: Point, taken: tuple[str, ...] = ()) -> dict[str, Any]:
    """A row as columns. An axis named like another column, or one `taken`, is "axis NAME"."""

    def of(time: Estimate | None, part: str = "median") -> float | None:
        return getattr(time, part) if time else None

    figures = {
        "candidate": row.candidate,
        "time": of(row.time),
        "low": of(row.time, "low"),
        "high": of(row.time, "high"),
        "wall_time": of(row.wall),
        "device_time": of(row.device),
        "throughput": row.throughput,
        "unit": next(iter(row.rates), None),
        "ratio": of(row.ratio),
        "verdict": row.verdict,
        "findings": " ".join(row.codes),
        "error": row.error,
    }
    clashes = (*figures, *taken)
    return {f"axis {a}" if a in clashes else a: v for a, v in row.params.items()} | figures
