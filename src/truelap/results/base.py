"""What every kind of result is made of."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from statistics import fmean, median
from typing import Any, ClassVar, NewType

from truelap.core.stats.series import median_interval

Signed = NewType("Signed", float)
"""A number that may be negative, unlike the times and ratios in a result."""


@dataclass(frozen=True)
class Estimate:
    """A time in seconds.

    `low` to `high` is a 95% interval for the median within this run. With under ten samples it is
    their range.
    """

    median: float
    mean: float
    low: float
    high: float
    samples: tuple[float, ...] = field(repr=False)


def estimate(samples: Sequence[float]) -> Estimate:
    return Estimate(median(samples), fmean(samples), *median_interval(samples), tuple(samples))


@dataclass(frozen=True)
class Finding:
    """Something that bears on the numbers. `code` is stable; the wording is not."""

    code: str
    message: str
    remedy: str


def _timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """The part that all results share.

    Rendering lives a layer above, so these methods import it when they are called.
    """

    kind: ClassVar[str]
    name: str
    findings: tuple[Finding, ...] = ()
    environment: dict[str, Any] = field(default_factory=dict)
    created: str = field(default_factory=_timestamp)

    @property
    def ok(self) -> bool:
        """False if a check in it failed."""
        return True

    def save(self, path: str | os.PathLike[str], *, format: str | None = None) -> None:
        """Write this result, as `truelap.save` does."""
        from truelap.results.export import save

        save(self, path, format=format)

    def __repr__(self) -> str:
        from truelap.render.text import render

        return render(self)

    def _repr_html_(self) -> str:
        from truelap.render.html.page import html_fragment

        return html_fragment(self)


@dataclass(frozen=True, kw_only=True, repr=False)
class Plottable(Result):
    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write a picture; the extension picks PNG or SVG."""
        from truelap.render.pictures import plot

        plot(self, path)
