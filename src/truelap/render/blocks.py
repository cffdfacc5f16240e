"""A report as data. Text, Markdown and HTML all draw the same blocks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from truelap.core.estimate import Estimate
from truelap.core.units import duration, ratio_text
from truelap.render.plots import Axis, Colour, Plot

_DEEPEST_INDENT = 32  # spaces before a row's name; more would leave the name no room


class Piece(NamedTuple):
    """A coloured segment of a row's bar."""

    start: float
    end: float
    colour: str
    note: str = ""
    strength: float = 1.0  # opacity, from 0 to 1


class Row(NamedTuple):
    name: str  # leading spaces indent it in every format
    cells: Sequence[str] = ()
    note: str = ""  # text that is too long for a cell
    pieces: Sequence[Piece] = ()
    interval: tuple[float, float] | None = None  # drawn as an error bar
    dot: tuple[float, str] | None = None  # a value on the axis, and its colour

    @property
    def indent(self) -> int:
        return min(_DEEPEST_INDENT, len(self.name) - len(self.name.lstrip(" ")))


@dataclass(frozen=True)
class Table:
    """Named rows of figures. With pieces or dots it is also a bar chart, timeline or heat map."""

    title: str
    rows: Sequence[Row]
    header: Sequence[str] = ()  # the names of the columns of `cells`
    # The other fields describe the bars, and are shown only where those are drawn as a picture.
    axis: Axis = field(default_factory=Axis)
    caption: str = ""
    legend: Mapping[str, str] = field(default_factory=dict)  # colours, by name
    rules: Sequence[float] = ()  # values at which to draw a vertical line
    band: tuple[float, float] | None = None  # a range of values to shade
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


class Branch(NamedTuple):
    name: str
    size: float  # seconds, those of its children included
    cells: Sequence[str] = ()
    note: str = ""
    children: Sequence["Branch"] = ()


@dataclass(frozen=True)
class Tree:
    """Nested rows. A page draws them twice: as a flame graph, and as a table to open row by row."""

    title: str
    branches: Sequence[Branch]
    header: Sequence[str] = ()  # the names of the columns of `cells`
    caption: str = ""


Chart = Plot | Table | Headlines | Tree


@dataclass(frozen=True)
class Charts:
    """Pictures, which text and Markdown skip. Pass a generator, so that skipping them is free."""

    charts: Iterable[Chart]


Block = Table | Facts | Code | Charts


@dataclass(frozen=True)
class Report:
    title: str
    setting: str  # where and how it was measured
    verdict: str  # the conclusion, in one sentence
    blocks: Iterable[Block]
    # `report_of` fills in the other fields, in the same way for every kind of result.
    findings: Sequence[tuple[str, str, str]] = ()  # each one's code, message and remedy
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
