"""A tree cut to a size that a page can hold, and laid out as rows and as a flame graph."""

import heapq
import math
import zlib
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from truelap.core.units import duration, percent
from truelap.render.blocks import Branch, Tree
from truelap.render.plots import Colour
from truelap.render.text import shortened

_MOST_BRANCHES = 800  # in one tree, at about 400 bytes each, so that the page opens quickly
_MOST_LEVELS = 32  # a flame graph of more would not fit a screen
_ALWAYS_SHOWN = 30  # rows of the first level, however small: a remainder of 0 is worth seeing
_LONGEST_TEXT = 200  # characters of a name or a note, as a kernel's name can have thousands
_THINNEST_FRAME = 0.1  # percent of the flame graph's width, which is about a pixel
_HUES = [colour for colour in Colour if colour not in (Colour.GREY, Colour.RED)]

_Route = tuple[int, ...]  # a branch's index among its siblings, and before that its ancestors'


class Twig(NamedTuple):
    """A row of the table. Those that `nest` hold the rows after them, until one `closes` them."""

    name: str
    cells: Sequence[str]
    note: str
    level: int
    share: float = 0.0  # percent of the whole tree
    nests: bool = False
    is_open: bool = False
    closes: int = 0  # how many of the rows that hold this one end after it


class Flame(NamedTuple):
    """A box of the flame graph, in percent of its width."""

    name: str
    tooltip: str
    level: int
    left: float
    width: float
    colour: str


class TreeLayout:
    def __init__(self, tree: Tree) -> None:
        self._kept = _largest(tree.branches)
        self._total = sum(map(_size, tree.branches))
        self.rows = list(self._rows(tree.branches, (), True))
        self.flames = list(self._flames(tree.branches, (), 0.0, 100.0))
        self.levels = max((flame.level + 1 for flame in self.flames), default=0)
        columns = zip_longest(tree.header, *(row.cells for row in self.rows), fillvalue="")
        self.widths = [max(map(len, column)) for column in columns]
        count, self.left_out = _count(tree.branches), ""
        if count > len(self._kept):
            self.left_out = f" Of {count:,} rows, {len(self._kept):,} are shown: the largest"
            self.left_out += f", down to {_MOST_LEVELS} levels."

    def _share(self, branch: Branch) -> float:
        return _size(branch) / self._total if self._total else 0.0

    def _rows(self, siblings: Sequence[Branch], parent: _Route, on_path: bool) -> Iterator[Twig]:
        """`on_path` says that the siblings' parent lies on the path of the largest branches."""
        level, rest = len(parent), []
        largest = max(range(len(siblings)), key=lambda i: _size(siblings[i]), default=None)
        for i, branch in enumerate(siblings):
            if (route := (*parent, i)) not in self._kept:
                rest.append(_size(branch))
                continue
            name, note = (shortened(text, _LONGEST_TEXT) for text in (branch.name, branch.note))
            leads, share = on_path and i == largest, round(min(100, 100 * self._share(branch)), 1)
            is_open = leads or not level
            yield Twig(name, branch.cells, note, level, share, bool(branch.children), is_open)
            if branch.children:
                *others, last = self._rows(branch.children, route, leads)
                yield from (*others, last._replace(closes=last.closes + 1))
        if rest:
            yield Twig(f"{len(rest):,} left out", (), f"{duration(sum(rest))} in all", level)

    def _flames(
        self, siblings: Sequence[Branch], parent: _Route, left: float, room: float
    ) -> Iterator[Flame]:
        # Work that overlaps can add up to more than its parent, and is then squeezed to fit.
        needed = 100 * sum(map(self._share, siblings))
        squeeze = room / needed if needed > room else 1.0
        for i, branch in enumerate(siblings):
            route, share = (*parent, i), self._share(branch)
            width = 100 * share * squeeze
            if route in self._kept and width >= _THINNEST_FRAME:
                name = shortened(branch.name, _LONGEST_TEXT)
                tooltip = f"{name}: {duration(branch.size)}, {percent(share)}"
                # By name, so that the same layer has the same colour in every block.
                colour = _HUES[zlib.crc32(name.encode()) % len(_HUES)]
                yield Flame(name, tooltip, len(parent), round(left, 2), round(width, 2), colour)
                yield from self._flames(branch.children, route, left, width)
            left += width


def _size(branch: Branch) -> float:
    return branch.size if 0 < branch.size < math.inf else 0.0


def _largest(roots: Sequence[Branch]) -> set[_Route]:
    """The branches to show. One is a candidate only once its parent is shown."""
    by_size = sorted(enumerate(roots), key=lambda pair: -_size(pair[1]))
    waiting: list[tuple[float, int, _Route, Branch]] = [
        (-math.inf if place < _ALWAYS_SHOWN else -_size(root), 1, (i,), root)
        for place, (i, root) in enumerate(by_size)
    ]
    heapq.heapify(waiting)
    kept: set[_Route] = set()
    while waiting and len(kept) < _MOST_BRANCHES:
        _, levels, route, branch = heapq.heappop(waiting)
        kept.add(route)
        for i, child in enumerate(branch.children if levels < _MOST_LEVELS else ()):
            heapq.heappush(waiting, (-_size(child), levels + 1, (*route, i), child))
    return kept


def _count(branches: Sequence[Branch]) -> int:
    count = 0
    while branches:  # level by level, since a tree can be deeper than Python's stack
        count += len(branches)
        branches = [child for branch in branches for child in branch.children]
    return count
