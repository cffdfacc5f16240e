"""Statistics of small sets of independent values, such as one from each process."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

_STEEPEST = 1.25
_Pair = tuple[float, float]


@dataclass(frozen=True)
class Difference:
    value: float
    error: float
    """Its standard error."""
    freedom: float

    def chance_of(self, distance: float) -> float:
        """That noise alone moves the value at least this far upwards."""
        if not self.error:
            return float(distance <= 0)
        return upper_tail(distance / self.error, self.freedom)

    def margin(self, alpha: float) -> float:
        """Half the width of the two-sided interval."""
        low, high = 0.0, 1e4 * self.error
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (middle, high) if self.chance_of(middle) > alpha / 2 else (low, middle)
        return high


def difference(old: Sequence[float], new: Sequence[float]) -> Difference:
    """Welch's. A group of one is taken to vary as the other does, which must then have more."""
    value = fmean(new) - fmean(old)
    if min(len(old), len(new)) == 1:
        many = max(old, new, key=len)
        return Difference(value, math.sqrt(variance(many) * (1 + 1 / len(many))), len(many) - 1)
    parts = [(variance(group) / len(group), len(group) - 1) for group in (old, new)]
    total = sum(part for part, _ in parts)
    freedom = 1 / sum((part / total) ** 2 / own for part, own in parts) if total else 1.0
    return Difference(value, math.sqrt(total), freedom)


def adjusted_difference(old: Sequence[_Pair], new: Sequence[_Pair]) -> Difference:
    """The difference in y, less what a difference in x explains; each item is (x, y).

    How far y follows x is fitted within the groups, and lies between not at all and a bit over
    fully. What is not known of that slope widens the error.
    """
    centred = [
        (x - fmean(x for x, _ in group), y - fmean(y for _, y in group))
        for group in (old, new)
        for x, y in group
    ]
    spread, spare = sum(x * x for x, _ in centred), len(centred) - 3
    slope, doubt = _STEEPEST / 2, _STEEPEST / 2
    if spread and spare > 0:
        slope = min(max(sum(x * y for x, y in centred) / spread, 0.0), _STEEPEST)
        unexplained = sum((y - slope * x) ** 2 for x, y in centred)
        doubt = min(doubt, math.sqrt(unexplained / spare / spread))
    found = difference(*([y - slope * x for x, y in group] for group in (old, new)))
    apart = fmean(x for x, _ in new) - fmean(x for x, _ in old)
    error = math.hypot(found.error, doubt * apart)
    return Difference(found.value, error, max(1.0, min(found.freedom, spare)))


def upper_tail(t: float, freedom: float) -> float:
    """Of Student's t. With t = sqrt(freedom) tan(a), its density is a power of cos(a)."""
    steps, angle = 200, math.atan(t / math.sqrt(freedom))
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    width = (math.pi / 2 - abs(angle)) / steps
    area = sum(math.sin((i + 0.5) * width) ** (freedom - 1) for i in range(steps)) * width * scale
    return area if t >= 0 else 1 - area


def holm(chances: Sequence[float], alpha: float) -> list[bool]:
    """Which tests stand, with `alpha` for a false alarm among all of them together."""
    stands = [False] * len(chances)
    for rank, i in enumerate(sorted(range(len(chances)), key=chances.__getitem__)):
        if chances[i] > alpha / (len(chances) - rank):
            break
        stands[i] = True
    return stands


def fit_line(xs: Sequence[float], ys: Sequence[float]) -> tuple[float, float]:
    """The intercept and slope with the least squared relative error.

    A time's noise grows with its length, so a plain fit would let long ones swamp the intercept.
    It needs two different `xs`, and positive `ys`.
    """
    weights = [1 / y**2 for y in ys]

    def mean(values: Sequence[float]) -> float:
        return fmean(w * v for w, v in zip(weights, values, strict=True)) / fmean(weights)

    x_mean, y_mean = mean(xs), mean(ys)
    covariance = mean([(x - x_mean) * (y - y_mean) for x, y in zip(xs, ys, strict=True)])
    slope = covariance / mean([(x - x_mean) ** 2 for x in xs])
    return y_mean - slope * x_mean, slope
