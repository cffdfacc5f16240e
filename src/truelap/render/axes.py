"""Fitting an axis to its values: its ends and its ticks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from truelap.core.units import amount, unit_of_time
from truelap.render.plots import Axis, Plot

_LOG_SCALE_RATIO = 12  # largest value over smallest, above which a linear axis hides small values
_MOST_TICKS = 5  # on one axis, so that their labels have room
_LARGEST = 1e300  # values are clipped to this, so that adding a margin cannot overflow
_SMALLEST = 1e-300  # smaller values count as zero, so that a logarithmic axis cannot underflow


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool
    ticks: dict[float, str]

    def at(self, value: float) -> float:
        """The position of `value` along the axis, in percent."""
        value = min(value, self.high) if value > self.low else self.low
        transform = math.log10 if self.log else float
        low, high = transform(self.low), transform(self.high)
        return round(100 * (transform(value) - low) / (high - low), 3)


def fit_scale(axis: Axis, values: Iterable[float], margin: float = 0.04) -> Scale:
    values = [*values, *axis.spans]
    usable = [max(-_LARGEST, min(value, _LARGEST)) for value in values if not math.isnan(value)]
    positive = [value for value in usable if value > _SMALLEST]
    far_apart = positive == usable != [] and are_far_apart(usable)
    if log := bool(positive) and (axis.scale == "log" or (axis.scale == "either" and far_apart)):
        ends = _widened(math.log10(min(positive)), math.log10(max(positive)), margin, 0.01)
        low, high = (10 ** max(-301, min(end, 301)) for end in ends)
    else:
        low, high = min(usable, default=0.0), max(usable, default=0.0)
        starts_at_zero = axis.from_zero and low >= 0
        low, high = _widened(0.0 if starts_at_zero else low, high, margin, 0.01 * abs(high))
        low = 0.0 if starts_at_zero else low
    if axis.ticks:
        return Scale(low, high, log, {at: t for at, t in axis.ticks.items() if low <= at <= high})
    by_decades = log and high > 4 * low
    places = _log_ticks(low, high) if by_decades else _linear_ticks(low, high, axis.unit)
    return Scale(low, high, log, {at: _label(at, at if log else high, axis.unit) for at in places})


def are_far_apart(positive: list[float]) -> bool:
    return max(positive) > _LOG_SCALE_RATIO * min(positive)


def scales_of(plot: Plot) -> tuple[Scale, Scale]:
    dots = [dot for series in plot.series for dot in series.dots]
    filled = all(series.style == "area" for series in plot.series)
    return (
        fit_scale(plot.x, (dot.x for dot in dots), 0.0 if filled else 0.04),
        fit_scale(plot.y, (y for dot in dots for y in (dot.y, *(dot.interval or ())))),
    )


def _widened(low: float, high: float, margin: float, fallback: float) -> tuple[float, float]:
    """The range plus a `margin` (a share of it) at each end, or plus `fallback` if it is empty."""
    if high - low > max(1e-9 * abs(high), _SMALLEST):
        return low - margin * (high - low), high + margin * (high - low)
    room = fallback if fallback > _SMALLEST else 1.0
    return low - room, high + room


def _linear_ticks(low: float, high: float, unit: str) -> list[float]:
    least = max((high - low) / _MOST_TICKS, 1 if unit == "#" else 0)
    decade = 10.0 ** math.floor(math.log10(least))
    step = next(decade * size for size in (1, 2, 5, 10, 20) if decade * size >= least)
    return [i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    for sizes in ((1, 2, 5), (1, 3), (1,)):
        places = [at for p in powers for size in sizes if low <= (at := size * 10.0**p) <= high]
        if len(places) <= _MOST_TICKS:
            return places
    return places[:: math.ceil(len(places) / _MOST_TICKS)]


def _label(value: float, typical: float, unit: str) -> str:
    if unit == "s" and value:
        size, name = unit_of_time(typical)
        return f"{value / size:.7g} {name}"
    if unit in ("x", "%"):
        return f"{value * (100 if unit == '%' else 1):.7g}{unit}"
    if unit == "#":
        return f"{value:,.12g}"
    return amount(value, unit) if unit and value > 0 else f"{value:.7g}"
