"""Figures laid out in percent of their box, so that a browser fits them to any width.

An SVG from matplotlib would shrink its text on a narrow screen, and could not follow a dark theme.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from truelap.render.axes import Scale, fit_scale, scales_of
from truelap.render.blocks import Piece, Table
from truelap.render.plots import Dot, Plot

_COLUMN_WIDTH = 0.25  # percent of the axis; narrower pieces are merged into columns this wide
_THINNEST_BOX = 0.15  # percent of the axis, so that a row's only piece is always visible
_LEAST_HEIGHT = 0.08  # of a row's height, so that a column with any work in it is visible
_LETTER_WIDTH = 2.6  # percent of the axis that one character takes on a phone
_OVERHANG = 2.5  # percent of the axis by which a label may stick out past its end
_LONGEST_LABEL = 13  # characters; the style sheet cuts longer labels
MOST_CIRCLES = 60  # in one series; more dots are drawn as one path, which keeps the page small


class Box(NamedTuple):
    left: float
    width: float
    piece: Piece


class Tick(NamedTuple):
    at: float
    label: str
    shift: int  # the percent of the label that lies left of the tick


def scale_of(table: Table) -> Scale:
    values = [*table.rules, *(table.band or ())]
    for row in table.rows:
        values += [end for piece in row.pieces for end in piece[:2]]
        values += [*(row.interval or ()), *(row.dot or ())[:1]]
    return fit_scale(table.axis, values, 0.06 if any(row.dot for row in table.rows) else 0.0)


def has_bars(table: Table) -> bool:
    return any(row.pieces or row.dot for row in table.rows)


def column_widths(table: Table) -> list[int]:
    """The width of each column of cells in characters, so that the figures beside bars line up."""
    columns = zip_longest(table.header, *(row.cells for row in table.rows), fillvalue="")
    return [max(map(len, column)) for column in columns]


def boxes(pieces: Sequence[Piece], scale: Scale) -> tuple[list[Box], dict[str, str]]:
    """A box for each wide piece, and one SVG path per colour for the thin ones, often thousands.

    Thin pieces become columns whose height is the share of time that they fill. A line for each
    would make an idle GPU look busy.
    """
    wide, filled = [], defaultdict[str, defaultdict[int, float]](lambda: defaultdict(float))
    for piece in pieces:
        left, right = scale.at(piece.start), scale.at(piece.end)
        if right - left >= _COLUMN_WIDTH or len(pieces) == 1:
            least = _THINNEST_BOX if piece.end > piece.start else 0
            wide.append(Box(left, round(max(right - left, least), 3), piece))
            continue
        column, share = divmod(left / _COLUMN_WIDTH, 1)
        inside = min((right - left) / _COLUMN_WIDTH, 1 - share)
        filled[piece.colour][int(column)] += inside
        if beyond := (right - left) / _COLUMN_WIDTH - inside:
            filled[piece.colour][int(column) + 1] += beyond
    return wide, {colour: _columns(shares) for colour, shares in filled.items()}


def _columns(shares: Mapping[int, float]) -> str:
    return "".join(
        f"M{column * _COLUMN_WIDTH:g} 1v-{min(max(share, _LEAST_HEIGHT), 1):.2f}h{_COLUMN_WIDTH}V1z"
        for column, share in shares.items()
    )


def ticks_that_fit(scale: Scale) -> list[Tick]:
    """Every tick, or every second or third one: as many as have room for labels on a phone."""
    ticks = []
    for at, label in sorted((scale.at(value), text) for value, text in scale.ticks.items()):
        half = _LETTER_WIDTH * min(len(label), _LONGEST_LABEL) / 2
        shift = 0 if at < half - _OVERHANG else 100 if at > 100 - half + _OVERHANG else 50
        ticks.append((Tick(at, label, shift), at - half * shift / 50, 2 * half + _LETTER_WIDTH))
    for stride in range(1, len(ticks) + 1):
        some = ticks[::stride]
        if all(left + room <= following[1] for (_, left, room), following in pairwise(some)):
            return [tick for tick, _, _ in some]
    return []


class Canvas:
    """A plot's scales, and its dots as SVG paths in a box of 100 by 100."""

    def __init__(self, plot: Plot) -> None:
        self.x, self.y = scales_of(plot)
        longest = max(map(len, self.y.ticks.values()), default=0)
        self.gutter = 10 + 7 * min(longest, _LONGEST_LABEL)  # pixels for the labels of the y axis

    def from_top(self, value: float) -> float:
        return round(100 - self.y.at(value), 2)

    def _point(self, x: float, y: float) -> str:
        return f"{round(self.x.at(x), 2):g} {self.from_top(y):g}"

    def line(self, dots: Iterable[Dot]) -> str:
        return "M" + "L".join(self._point(dot.x, dot.y) for dot in dots)

    def area(self, dots: Sequence[Dot]) -> str:
        floor = (Dot(dot.x, dot.interval[0]) for dot in reversed(dots) if dot.interval)
        return self.line([*dots, *floor]) + "z"

    def specks(self, dots: Iterable[Dot]) -> str:
        """Dots as one path of zero-length lines, which round line caps make visible."""
        return "".join(dict.fromkeys(f"M{self._point(dot.x, dot.y)}h0" for dot in dots))

    def error_bars(self, dots: Iterable[Dot]) -> str:
        return "".join(
            f"M{self._point(dot.x, dot.interval[0])}V{self.from_top(dot.interval[1]):g}"
            for dot in dots
            if dot.interval
        )
