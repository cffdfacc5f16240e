"""Spans of time in NumPy arrays, as a trace can have millions."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

Column = Any  # a NumPy array with one dimension
Rows = Any  # one with the fields of `ROW`, in the order of their starts
ROW = [("start", "f8"), ("end", "f8"), ("thread", "i4"), ("label", "i4"), ("number", "i8")]
_AT_A_TIME = 1 << 14  # rows that become Python objects


def each_row(*columns: Column) -> Iterator[tuple[Any, ...]]:
    for first in range(0, len(columns[0]), _AT_A_TIME):
        yield from zip(*(own[first : first + _AT_A_TIME].tolist() for own in columns), strict=True)


def index_in(known: Column, wanted: Column) -> Column:
    """For each wanted number, the first place that has it among the known ones, or -1."""
    order = np.append(np.argsort(known, kind="stable"), -1)
    found = order[np.searchsorted(known[order[:-1]], wanted)]
    return np.where(np.append(known, 0)[found] == wanted, found, -1)


def middles(rows: Rows) -> Column:
    """Nesting goes by these, since a file rounds its starts and lengths."""
    return (rows["start"] + rows["end"]) / 2


def are_outermost(rows: Rows, can_hold: Column = True) -> Column:
    """Which of a thread's rows are inside no other row that `can_hold` any."""
    reach = np.maximum.accumulate(np.where(can_hold, rows["end"], -np.inf))
    return middles(rows) >= np.append(-np.inf, reach)[:-1]


class Covered:
    """The time that at least one of some spans covers."""

    def __init__(self, starts: Column, ends: Column) -> None:
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        begins = starts > np.append(-np.inf, reach)[:-1]
        self.starts, self.ends = starts[begins], reach[np.roll(begins, -1)]
        sums = np.append(0.0, np.cumsum(self.ends - self.starts))
        self._edges = np.append(-1.0, np.column_stack((self.starts, self.ends)))
        self._sums = np.repeat(sums, 2)[:-1]

    def between(self, starts: Column, ends: Column) -> Column:
        before, after = (np.interp(at, self._edges, self._sums) for at in (starts, ends))
        return np.maximum(0.0, after - before)

    def holds(self, moments: Column) -> Column:
        return np.searchsorted(self._edges, moments, "right") % 2 == 0


class Layer(NamedTuple):
    """A number that changes at some moments, such as that of the module in which a thread is."""

    moments: Column
    numbers: Column  # from each moment on; 0 outside any span

    def at(self, moments: Column) -> Column:
        return self.numbers[np.searchsorted(self.moments, moments, "right") - 1]


def innermost(
    spans: Iterable[tuple[Any, ...]],
    within: Callable[[int, int], int] = lambda outer, label: label,
) -> Layer:
    """`spans` has starts, ends and labels in order. `within` gives each span its number."""
    moments, numbers, running = array("d", [-np.inf]), array("i", [0]), [(np.inf, 0)]

    def close(reaching: float, latest: float) -> None:
        while len(running) > 1 and running[-1][0] <= reaching:
            moments.append(max(moments[-1], min(running.pop()[0], latest)))
            numbers.append(running[-1][1])

    for start, end, label in spans:
        close((start + end) / 2, start)
        running.append((end, within(running[-1][1], label)))
        moments.append(start)
        numbers.append(running[-1][1])
    close(np.inf, np.inf)
    return Layer(np.asarray(moments), np.asarray(numbers))
