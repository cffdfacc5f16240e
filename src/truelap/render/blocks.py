"""The blocks that a report is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple

from truelap.core.units import duration
from truelap.render.grid import Grid
from truelap.results.base import Estimate

# Middle tones, which show on a light and on a dark ground.
BLUE, ORANGE, GREEN, RED, PURPLE = "#3b82d6", "#e8862e", "#2fa36b", "#dd5555", "#9470d4"
TEAL, PINK, OLIVE, GREY = "#22a6b3", "#d666a8", "#a3a12c", "#8b949e"
_PALETTE = (
    BLUE,
    ORANGE,
    GREEN,
    PURPLE,
    PINK,
    TEAL,
    OLIVE,
    RED,
    "#a9714b",
    "#e0b400",
    "#7fc4f0",
    GREY,
)
MOST_SERIES, MOST_LANES = len(_PALETTE), 30


def colour_of(number: int) -> str:
    return _PALETTE[number % len(_PALETTE)]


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


class Piece(NamedTuple):
    start: float
    end: float
    colour: str
    note: str = ""
    strength: float = 1.0


class Lane(NamedTuple):
    name: str
    text: str
    pieces: Sequence[Piece] = ()
    interval: tuple[float, float] | None = None
    dot: tuple[float, str] | None = None
    """With its colour."""


@dataclass(frozen=True)
class Lanes:
    """Named rows along one axis: bars, a waterfall, a timeline, intervals or a heat map."""

    title: str
    axis: Axis
    lanes: Sequence[Lane]
    caption: str = ""
    legend: Mapping[str, str] = field(default_factory=dict)
    rules: Sequence[float] = ()
    band: tuple[float, float] | None = None
    tall: bool = False


@dataclass(frozen=True)
class Headlines:
    figures: Mapping[str, str]


@dataclass(frozen=True)
class Code:
    title: str
    lines: Sequence[str]


Block = Plot | Lanes | Headlines | Code | Grid


def bar(name: str, length: float, colour: str, text: str | None = None) -> Lane:
    return Lane(name, duration(length) if text is None else text, [Piece(0, length, colour)])


def estimate_bar(name: str, time: Estimate, colour: str) -> Lane:
    return bar(name, time.median, colour)._replace(interval=(time.low, time.high))


def stacked(times: Mapping[str, float], colours: Mapping[str, str]) -> list[Piece]:
    return [
        Piece(end - time, end, colours.get(name, GREY), f"{name}: {duration(time)}")
        for (name, time), end in zip(times.items(), accumulate(times.values()), strict=True)
        if time
    ]


def first_of(count: int, shown: int, noun: str) -> str:
    """For a caption, if some are left out."""
    return f" Of {count:,} {noun}, {shown:,} are drawn." if count > shown else ""
