"""The result of `sweep`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from truelap.results.base import Estimate, Plottable, Signed


@dataclass(frozen=True)
class Point:
    """One candidate at one combination of the axes. If it failed, `error` says how."""

    params: dict[str, Any]
    """Numbers, booleans and strings as they are; other values as text."""
    candidate: str | None
    time: Estimate | None = None
    """On the sweep's clock."""
    wall: Estimate | None = None
    device: Estimate | None = None
    rates: dict[str, float] = field(default_factory=dict)
    """By unit, such as "FLOP/s"."""
    ratio: Estimate | None = None
    """Over the first candidate that ran at this point, if there are several."""
    verdict: str | None = None
    """Among several candidates "baseline" or that of `compare`, and else that of `bench`."""
    codes: tuple[str, ...] = ()
    """Of its findings."""
    hardware: str = ""
    error: str | None = None
    host_pace: float | None = None

    @property
    def throughput(self) -> float | None:
        return next(iter(self.rates.values()), None)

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
    """Interpolated between the two."""
    params: dict[str, Any]
    """The other axes."""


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
        differ = any("outputs-differ" in row.codes for row in self.rows)
        return any(row.time for row in self.rows) and not differ

    def to_pandas(self) -> Any:
        """A row for each point, with a column for each axis. Times are medians, in seconds."""
        from truelap.features.sweeps.view import to_pandas

        return to_pandas(self)
