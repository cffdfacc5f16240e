"""Where, along an axis of a sweep, one candidate overtakes another."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

from truelap.core.estimate import Estimate, Signed
from truelap.features.sweeps.result import Crossover, Point

_RatioCurve = dict[float, dict[str, Estimate]]
"""Each candidate's ratio, at each value of an axis."""


def crossovers(rows: Sequence[Point], band: float) -> Iterator[Crossover]:
    rows = [row for row in rows if row.ratio and not row.is_wrong]
    for axis in rows[0].params if rows else ():
        if not all(type(row.params[axis]) in (int, float) for row in rows):
            continue
        lines: defaultdict[tuple[tuple[str, object], ...], _RatioCurve] = defaultdict(dict)
        for row in rows:
            others = tuple(pair for pair in row.params.items() if pair[0] != axis)
            if row.ratio and row.candidate is not None:
                lines[others].setdefault(row.params[axis], {})[row.candidate] = row.ratio
        for others, line in lines.items():
            names = dict.fromkeys(name for ratios in line.values() for name in ratios)
            for one, other in combinations(names, 2):
                for low, high, at, one_led in _flips(line, one, other, band):
                    leaders = (one, other) if one_led else (other, one)
                    yield Crossover(axis, *leaders, low, high, at, dict(others))


def _flips(
    line: _RatioCurve, one: str, other: str, band: float
) -> Iterator[tuple[Signed, Signed, Signed, bool]]:
    """Where the lead passes between two candidates. Only clear leads count, not noise in a tie."""
    leads = []
    for x, ratios in sorted(line.items()):
        if one in ratios and other in ratios:
            a, b = ratios[one], ratios[other]
            if a.high * (1 + band) < b.low or b.high * (1 + band) < a.low:
                leads.append((x, math.log(b.median / a.median)))
    for (low, before), (high, after) in pairwise(leads):
        if before * after < 0:
            share = before / (before - after)
            at = low * (high / low) ** share if low > 0 else low + (high - low) * share
            yield Signed(low), Signed(high), Signed(at), before > 0
