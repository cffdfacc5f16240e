"""Plots as data, with the axes and colours that bars share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from truelap.core.units import Word


class Colour(Word):
    """Middle tones, which show on both light and dark backgrounds."""

    BLUE, ORANGE, GREEN, PURPLE = "#3b82d6", "#e8862e", "#2fa36b", "#9470d4"
    PINK, TEAL, OLIVE, RED = "#d666a8", "#22a6b3", "#a3a12c", "#dd5555"
    BROWN, YELLOW, SKY, GREY = "#a9714b", "#e0b400", "#7fc4f0", "#8b949e"


MOST_SERIES = len(Colour)
MOST_BARS = 30  # in one chart: about a screenful
_MOST_DOTS = 300  # in one series; more would overlap, and make the page large


def colour_of(number: int) -> str:
    return list(Colour)[number % MOST_SERIES]


@dataclass(frozen=True)
class Axis:
    label: str = ""
    unit: str = "s"  # or "x" for ratios, "%" for shares, "#" for counts, "" for none, or any other
    scale: Literal["linear", "log", "either"] = "linear"  # "either" is log for a wide range
    from_zero: bool = True
    ticks: Mapping[float, str] = field(default_factory=dict)  # labels by value; empty for automatic
    spans: Sequence[float] = ()  # values that the axis includes even if nothing is drawn there


class Dot(NamedTuple):
    x: float
    y: float
    interval: tuple[float, float] | None = None
    note: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    dots: Sequence[Dot]
    colour: str
    style: Literal["line", "dots", "rings", "marked line", "guide", "area"] = "marked line"
    """An "area" fills each dot's interval, and a "guide" is a dashed line."""


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    caption: str = ""
    rules: Sequence[float] = ()  # values of x at which to draw a vertical line
    wide: bool = False


def extremes(values: Sequence[float], first: int) -> list[Dot]:
    """Dots numbered from `first`. A long series keeps each chunk's extremes, so spikes survive."""
    size = -(-2 * len(values) // _MOST_DOTS) if len(values) > _MOST_DOTS else 1
    chunks = (range(at, min(at + size, len(values))) for at in range(0, len(values), size))
    kept = {pick(chunk, key=values.__getitem__) for chunk in chunks for pick in (min, max)}
    return [Dot(first + i, values[i]) for i in sorted(kept)]


def only_some(count: int, shown: int, noun: str) -> str:
    """A sentence for a caption if only `shown` of `count` things are drawn, and else nothing."""
    return f" Of {count:,} {noun}, {shown:,} are drawn." if count > shown else ""
