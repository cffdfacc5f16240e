"""Plots as data, with the axes and colours that bars share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from truelap.core.units import Word


class Colour(Word):
    """Middle tones, which show on a light and on a dark ground."""

    BLUE, ORANGE, GREEN, PURPLE = "#3b82d6", "#e8862e", "#2fa36b", "#9470d4"
    PINK, TEAL, OLIVE, RED = "#d666a8", "#22a6b3", "#a3a12c", "#dd5555"
    BROWN, YELLOW, SKY, GREY = "#a9714b", "#e0b400", "#7fc4f0", "#8b949e"


MOST_SERIES = len(Colour)
MOST_BARS = 30  # in one chart: about a screenful
_MOST_DOTS = 300  # in one series; more cannot be told apart, and make the page large


def colour_of(number: int) -> str:
    return list(Colour)[number % MOST_SERIES]


@dataclass(frozen=True)
class Axis:
    label: str = ""
    unit: str = "s"
    """"s", "x" for ratios, "%" for shares, "" for plain numbers, "#" for counts, or any other."""
    scale: Literal["linear", "log", "either"] = "linear"
    """"either" is logarithmic if the values lie far apart."""
    from_zero: bool = True
    ticks: Mapping[float, str] = field(default_factory=dict)
    spans: Sequence[float] = ()
    """Values that it covers even if nothing is drawn there."""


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
    """An area fills each dot's interval."""


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    caption: str = ""
    rules: Sequence[float] = ()
    """Places on the x axis."""
    wide: bool = False


def extremes(values: Sequence[float], first: int) -> list[Dot]:
    """All of a short series. Of a long one each stretch's least and most, so no spike is lost."""
    size = -(-2 * len(values) // _MOST_DOTS) if len(values) > _MOST_DOTS else 1
    stretches = (range(at, min(at + size, len(values))) for at in range(0, len(values), size))
    kept = {pick(some, key=values.__getitem__) for some in stretches for pick in (min, max)}
    return [Dot(first + i, values[i]) for i in sorted(kept)]


def only_some(count: int, shown: int, noun: str) -> str:
    """A sentence for a caption if some of the `count` things are not drawn, and else nothing."""
    return f" Of {count:,} {noun}, {shown:,} are drawn." if count > shown else ""
