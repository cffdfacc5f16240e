"""A measured time with its confidence interval, and the clocks that it can be on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import NewType

from truelap.core.stats.series import INTERVAL_BATCHES, median_interval
from truelap.core.units import duration

CLOCKS = ("wall", "host", "pipelined", "device")
Signed = NewType("Signed", float)  # may be negative, unlike the times and ratios in a result


@dataclass(frozen=True)
class Estimate:
    """A time in seconds.

    `low` to `high` is a 95% confidence interval for the median within this run. With under ten
    samples it is their range.
    """

    median: float
    mean: float
    low: float
    high: float
    samples: tuple[float, ...] = field(repr=False)


def estimate(samples: Sequence[float]) -> Estimate:
    return Estimate(median(samples), fmean(samples), *median_interval(samples), tuple(samples))


def interval_text(time: Estimate) -> str:
    """The confidence interval, as in `405 to 407 µs`; labelled as a range if samples are few."""
    if len(time.samples) == 1:
        return "1 sample"
    low, high = duration(time.low), duration(time.high)
    few = f", range of {len(time.samples)}" if len(time.samples) < INTERVAL_BATCHES else ""
    return f"{low.removesuffix(high[high.index(' ') :])} to {high}{few}"


def median_text(time: Estimate | None) -> str:
    return duration(time.median) if time else "-"
