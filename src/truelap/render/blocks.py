"""A report as data. Text, Markdown and HTML all draw the same blocks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from truelap.core.estimate import Estimate
from truelap.core.units import duration, ratio_text
from truelap.render.plots import Axis, Colour, Plot


class Piece(NamedTuple):
    """A coloured stretch of a row's bar."""

    start: float
    end: float
    colour: str
    note: str = ""
    strength: float = 1.0


class Row(NamedTuple):
    name: str
    cells: Sequence[str] = ()
    note: str = ""
    """Text that is too long for a cell."""
    pieces: Sequence[Piece] = ()
    interval: tuple[float, float] | None = None
    dot: tuple[float, str] | None = None
    """A value on the axis, and its colour."""


@dataclass(frozen=True)
class Table:
    """Named rows of figures. With pieces or dots it is also a bar chart, timeline or heat map."""

    title: str
    rows: Sequence[Row]
    header: Sequence[str] = ()
    """The names of the columns of `cells`."""
    # The rest belongs to the bars, and is shown where they are drawn as a picture.
    axis: Axis = field(default_factory=Axis)
    caption: str = ""
    legend: Mapping[str, str] = field(default_factory=dict)
    rules: Sequence[float] = ()
    band: tuple[float, float] | None = None
    tall: bool = False


@dataclass(frozen=True)
class Facts:
    """Lines of a label and a text. A line without text is left out."""

    lines: Sequence[tuple[str, str | None]]
    title: str = ""


@dataclass(frozen=True)
class Code:
    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Headlines:
    """A few large figures, by name, at the top of a page."""

    figures: Mapping[str, str]


Chart = Plot | Table | Headlines


@dataclass(frozen=True)
class Charts:
    """Pictures, which text and Markdown leave out. Give a generator, and they then cost nothing."""

    charts: Iterable[Chart]


Block = Table | Facts | Code | Charts


@dataclass(frozen=True)
class Report:
    title: str
    setting: str
    """Where and how it was measured."""
    verdict: str
    """The conclusion, in one sentence."""
    blocks: Iterable[Block]
    # A view leaves the rest out: they are the same for every kind of result.
    findings: Sequence[tuple[str, str, str]] = ()
    """Each as its code, message and remedy."""
    ok: bool = True
    footer: str = ""


def bar(name: str, length: float, colour: str, *cells: str, note: str = "") -> Row:
    """A row with a plain bar. Without `cells` it shows `length` as a time."""
    return Row(name, cells or [duration(length)], note, [Piece(0, length, colour)])


def estimate_bar(name: str, time: Estimate, colour: str, note: str = "") -> Row:
    return bar(name, time.median, colour, note=note)._replace(interval=(time.low, time.high))


def stacked(times: Mapping[str, float], colours: Mapping[str, str]) -> list[Piece]:
    return [
        Piece(end - time, end, colours.get(name, Colour.GREY), f"{name}: {duration(time)}")
        for (name, time), end in zip(times.items(), accumulate(times.values()), strict=True)
        if time
    ]


def ratio_row(
    name: str, ratio: float, interval: tuple[float, float], verdict: str, colour: str | None
) -> Row:
    dot = ratio, colour or Colour.GREY
    return Row(name, [f"{ratio_text(ratio)}, {verdict}"], interval=interval, dot=dot)
