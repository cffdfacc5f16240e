"""Figures laid out in percent of their box, so that a browser fits them to any width.

An SVG from matplotlib would shrink its text along with it, and has one set of colours.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from truelap.render.axes import Scale, fitted, scales_of
from truelap.render.blocks import Piece, Table
from truelap.render.plots import Dot, Plot

_COLUMN, _HAIR, _LOWEST = 0.25, 0.15, 0.08
_LETTER, _OVERHANG, _LONGEST_LABEL = 2.6, 2.5, 13  # on a phone
_MOST_MARKS = 60


class Box(NamedTuple):
    left: float
    width: float
    piece: Piece


class Tick(NamedTuple):
    at: float
    label: str
    shift: int
    """The percent of the label that lies left of it."""


def scale_of(table: Table) -> Scale:
    values = [*table.rules, *(table.band or ())]
    for row in table.rows:
        values += [end for piece in row.pieces for end in piece[:2]]
        values += [*(row.interval or ()), *(row.dot or ())[:1]]
    return fitted(table.axis, values, 0.06 if any(row.dot for row in table.rows) else 0.0)


def has_bars(table: Table) -> bool:
    return any(row.pieces or row.dot for row in table.rows)


def column_widths(table: Table) -> list[int]:
    """In characters, so that the figures beside the bars line up."""
    columns = zip_longest(table.header, *(row.cells for row in table.rows), fillvalue="")
    return [max(map(len, column)) for column in columns]


def boxes(pieces: Sequence[Piece], scale: Scale) -> tuple[list[Box], dict[str, str]]:
    """The wide pieces, and a path by colour for the thin ones, of which there can be thousands.

    Those become columns as high as their share of the time. Hairlines would look like a busy GPU.
    """
    wide, filled = [], defaultdict[str, defaultdict[int, float]](lambda: defaultdict(float))
    for piece in pieces:
        left, right = scale.at(piece.start), scale.at(piece.end)
        if right - left >= _COLUMN or len(pieces) == 1:
            least = _HAIR * (piece.end > piece.start)
            wide.append(Box(left, round(max(right - left, least), 3), piece))
            continue
        column, share = divmod(left / _COLUMN, 1)
        inside = min((right - left) / _COLUMN, 1 - share)
        filled[piece.colour][int(column)] += inside
        if beyond := (right - left) / _COLUMN - inside:
            filled[piece.colour][int(column) + 1] += beyond
    return wide, {colour: _columns(shares) for colour, shares in filled.items()}


def _columns(shares: Mapping[int, float]) -> str:
    return "".join(
        f"M{column * _COLUMN:g} 1v-{min(max(share, _LOWEST), 1):.2f}h{_COLUMN}V1z"
        for column, share in shares.items()
    )


def spaced(scale: Scale) -> list[Tick]:
    """Every tick, or every second or third: as many as have room on a phone."""
    ticks = []
    for at, label in sorted((scale.at(value), text) for value, text in scale.ticks.items()):
        half = _LETTER * min(len(label), _LONGEST_LABEL) / 2
        shift = 0 if at < half - _OVERHANG else 100 if at > 100 - half + _OVERHANG else 50
        ticks.append((Tick(at, label, shift), at - half * shift / 50, 2 * half + _LETTER))
    for stride in range(1, len(ticks) + 1):
        some = ticks[::stride]
        if all(left + room <= following[1] for (_, left, room), following in pairwise(some)):
            return [tick for tick, _, _ in some]
    return []


class Canvas:
    def __init__(self, plot: Plot) -> None:
        self.x, self.y = scales_of(plot)

    @property
    def gutter(self) -> int:
        """Pixels for the labels of the y axis."""
        return 10 + 7 * min(max(map(len, self.y.ticks.values()), default=0), _LONGEST_LABEL)

    def down(self, value: float) -> float:
        return round(100 - self.y.at(value), 2)

    def _point(self, x: float, y: float) -> str:
        return f"{round(self.x.at(x), 2):g} {self.down(y):g}"

    def line(self, dots: Iterable[Dot]) -> str:
        return "M" + "L".join(self._point(dot.x, dot.y) for dot in dots)

    def area(self, dots: Sequence[Dot]) -> str:
        floor = (Dot(dot.x, dot.interval[0]) for dot in reversed(dots) if dot.interval)
        return self.line([*dots, *floor]) + "z"

    def specks(self, dots: Iterable[Dot]) -> str:
        """Lines without length, which round caps turn into dots."""
        return "".join(dict.fromkeys(f"M{self._point(dot.x, dot.y)}h0" for dot in dots))

    def whiskers(self, dots: Iterable[Dot]) -> str:
        return "".join(
            f"M{self._point(dot.x, dot.interval[0])}V{self.down(dot.interval[1]):g}"
            for dot in dots
            if dot.interval
        )

    @staticmethod
    def are_few(dots: Sequence[Dot]) -> bool:
        return len(dots) <= _MOST_MARKS
