"""Finding where a series of times changes for good, by a jump or by a creep."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from statistics import fmean, median
from typing import NamedTuple

SHORTEST = 8  # values in a stretch: two for each of its batches
LEAST_RATIO = 1.1  # between the means of two stretches; a smaller change is not worth telling
_BATCHES = 4  # in the shorter stretch; longer batches would average slow noise out, and hide it
_CLEAR = 2.8  # standard deviations of a batch, which is at least four of the means' difference
_DEPTH = 5  # rounds of cutting, which give up to 32 stretches
_NEIGHBOURS = SHORTEST - 1  # on each side of a value; what is too short for a stretch is a spike
_SPIKE = 1.5  # times the median of those
_TRIED_ONSETS = 100  # places at which a creep is tried to begin


def without_spikes(values: Sequence[float]) -> list[float]:
    """Each value, or the median around it if it is far above that. A lasting jump stays sharp."""
    width, calm = 2 * _NEIGHBOURS + 1, []
    for place, value in enumerate(values):
        first = max(0, min(place - _NEIGHBOURS, len(values) - width))
        usual = median(values[first : first + width])
        calm.append(usual if value > _SPIKE * usual else value)
    return calm


def change_points(
    values: Sequence[float], is_noise: Callable[[int, int, int], bool] = lambda *_: False
) -> list[int]:
    """The places at which a new stretch of even values begins.

    The series is cut too finely by least squares, and neighbours that do not clearly differ are
    then joined. Cutting alone would miss a stretch in the middle, as neither half is even.
    `is_noise` gets the three ends of two neighbours, and can have them joined all the same.
    """
    sums = [0.0, *accumulate(values)]
    ends = [0, len(values)]
    for _ in range(_DEPTH):
        ends = sorted({*ends, *(_best_cut(sums, *pair) for pair in pairwise(ends))})
    while len(ends) > 2:
        for place in range(1, len(ends) - 1):
            ends[place] = _best_cut(sums, ends[place - 1], ends[place + 1])
        clarity = [_clarity(sums, *ends[i - 1 : i + 2]) for i in range(1, len(ends) - 1)]
        weakest_first = sorted(range(len(clarity)), key=clarity.__getitem__)
        unclear = (i for i in weakest_first if clarity[i] < 1 or is_noise(*ends[i : i + 3]))
        if (joined := next(unclear, None)) is None:
            break
        del ends[joined + 1]
    return ends[1:-1]


def _best_cut(sums: Sequence[float], low: int, high: int) -> int:
    """The cut that leaves the least squared error; `low` if the stretch is too short to cut."""

    def explained(cut: int) -> float:
        left, right = sums[cut] - sums[low], sums[high] - sums[cut]
        return left * left / (cut - low) + right * right / (high - cut)

    return max(range(low + SHORTEST, high - SHORTEST + 1), key=explained, default=low)


def _clarity(sums: Sequence[float], low: int, cut: int, high: int) -> float:
    """From 1 on, two stretches differ by enough, and by far more than their batches do."""
    size = min(cut - low, high - cut) // _BATCHES
    means, steps = [], []
    for first, last in ((low, cut), (cut, high)):
        batches = [(sums[i + size] - sums[i]) / size for i in range(first, last - size + 1, size)]
        means.append(fmean(batches))
        # From neighbours' differences, so that a creep does not count as noise.
        steps += [(b - a) ** 2 for a, b in pairwise(batches)]
    change = abs(means[1] - means[0])
    needed = max(_CLEAR * math.sqrt(fmean(steps) / 2), (LEAST_RATIO - 1) * min(means))
    return change / needed if needed > 0 else math.inf if change > 0 else 0.0


def is_jump(before: Sequence[float], after: Sequence[float]) -> bool:
    """Whether most of the difference between two stretches comes where they meet."""
    near = max(SHORTEST // 2, min(len(before), len(after)) // 4)
    across = fmean(after[:near]) - fmean(before[-near:])
    whole = fmean(after) - fmean(before)
    return across * whole > 2 / 3 * whole * whole


class Creep(NamedTuple):
    turn: int  # the index at which the level turns into a slope
    first: float
    last: float
    error: float  # the sum of squares that the fit leaves


def squared_error(values: Sequence[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values)


def fit_creep(places: Sequence[float], values: Sequence[float]) -> Creep:
    mean, fits = fmean(values), []
    for turn in range(0, len(values) - 1, math.ceil(len(values) / _TRIED_ONSETS)):
        past = [max(0.0, place - places[turn]) for place in places]
        centre = fmean(past)
        spread = sum((x - centre) ** 2 for x in past)
        slope = sum((x - centre) * y for x, y in zip(past, values, strict=True)) / spread
        level = mean - slope * centre
        fits.append((slope * slope * spread, turn, level, level + slope * past[-1]))
    explained, turn, first, last = max(fits)
    lowest = min(values)  # a line can fall below zero where the creep is a curve
    return Creep(turn, max(first, lowest), max(last, lowest), squared_error(values) - explained)
