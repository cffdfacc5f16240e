"""Whether the steps of the different passes did the same work, as a profile takes for granted."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from truelap.trace.cells import PARTS, Cell, Spent

_MATTERS = 0.1  # share of the time
_MATCHED = 0.8  # share of the matrix operators' time whose shapes the counted step must have had


def skip_some_modules(steps: Sequence[Mapping[Cell, Spent]]) -> bool:
    """Whether a module that matters runs in only some of the steps."""
    times, ran = defaultdict[object, float](float), Counter[object]()
    for step in steps:
        ran.update({_place(cell) for cell in step})
        for cell, spent in step.items():
            times[_place(cell)] += spent.device + spent.host
    occasional = (p for p in ran if ran[p] < len(steps) and p not in PARTS)
    return sum(times[place] for place in occasional) > _MATTERS * sum(times.values())


def _place(cell: Cell) -> object:
    origin = cell.origin
    return origin.part if origin.module is None else (origin.module, origin.backward)


def weights(counted: Sequence[Cell], steps: int, timed: Mapping[Cell, Spent]) -> list[float] | None:
    """How often each counted operator ran in a timed step; None if those had other matrices."""
    names = {cell.operator for cell in counted if "attention" not in cell.operator}
    shapes = {(cell.operator, cell.shapes[:2]) for cell in counted}
    own = {
        c: s.device + s.host
        for c, s in timed.items()
        if c.operator in names and not c.origin.compiled
    }
    matched = sum(time for cell, time in own.items() if (cell.operator, cell.shapes[:2]) in shapes)
    if matched < _MATCHED * sum(own.values()):
        return None
    calls = defaultdict[object, float](float)
    seen = Counter((_place(cell), cell.operator) for cell in counted)
    for cell, spent in timed.items():
        calls[_place(cell), cell.operator] += spent.calls
    keys = [(_place(cell), cell.operator) for cell in counted]
    # Other calls of an operator may have had no arithmetic, so there is never more than counted.
    return [min(calls[key] / seen[key], 1 / steps) if calls[key] else 1 / steps for key in keys]
