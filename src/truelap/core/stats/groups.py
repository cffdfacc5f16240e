"""Statistics of small sets of independent values, such as one from each process."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

_STEEPEST_SLOPE = 1.25  # change in y per unit of x; 1 is following x fully, and the rest is margin
_Pair = tuple[float, float]


@dataclass(frozen=True)
class Difference:
    value: float  # the new group's mean less the old group's
    error: float  # the standard error of `value`
    freedom: float  # degrees of freedom

    def chance_of(self, distance: float) -> float:
        """The probability that noise alone raises the value by at least `distance`."""
        if not self.error:
            return float(distance <= 0)
        return upper_tail(distance / self.error, self.freedom)

    def margin(self, alpha: float) -> float:
        """Half the width of the two-sided confidence interval, found by bisection."""
        low, high = 0.0, 1e4 * self.error
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (middle, high) if self.chance_of(middle) > alpha / 2 else (low, middle)
        return high


def difference(old: Sequence[float], new: Sequence[float]) -> Difference:
    """Welch's difference of two groups' means. At least one group needs two values or more."""
    value = fmean(new) - fmean(old)
    if min(len(old), len(new)) == 1:  # a single value is taken to vary as the other group does
        many = max(old, new, key=len)
        return Difference(value, math.sqrt(variance(many) * (1 + 1 / len(many))), len(many) - 1)
    parts = [(variance(group) / len(group), len(group) - 1) for group in (old, new)]
    total = sum(part for part, _ in parts)
    freedom = 1 / sum((part / total) ** 2 / own for part, own in parts) if total else 1.0
    return Difference(value, math.sqrt(total), freedom)


def adjusted_difference(old: Sequence[_Pair], new: Sequence[_Pair]) -> Difference:
    """The difference in y, less the part that a difference in x explains; each item is (x, y).

    The slope of y on x is fitted within the groups, and kept between 0 and `_STEEPEST_SLOPE`.
    The slope's uncertainty widens the standard error.
    """
    centred = [
        (x - fmean(x for x, _ in group), y - fmean(y for _, y in group))
        for group in (old, new)
        for x, y in group
    ]
    x_squares, freedom = sum(x * x for x, _ in centred), len(centred) - 3
    slope, slope_error = _STEEPEST_SLOPE / 2, _STEEPEST_SLOPE / 2
    if x_squares and freedom > 0:
        slope = min(max(sum(x * y for x, y in centred) / x_squares, 0.0), _STEEPEST_SLOPE)
        unexplained = sum((y - slope * x) ** 2 for x, y in centred)
        slope_error = min(slope_error, math.sqrt(unexplained / freedom / x_squares))
    found = difference(*([y - slope * x for x, y in group] for group in (old, new)))
    x_shift = fmean(x for x, _ in new) - fmean(x for x, _ in old)
    error = math.hypot(found.error, slope_error * x_shift)
    return Difference(found.value, error, max(1.0, min(found.freedom, freedom)))


def upper_tail(t: float, freedom: float) -> float:
    """P(T > t) for Student's t, integrated over the angle a for which t = sqrt(freedom) tan(a)."""
    steps, angle = 200, math.atan(t / math.sqrt(freedom))
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    width = (math.pi / 2 - abs(angle)) / steps
    area = sum(math.sin((i + 0.5) * width) ** (freedom - 1) for i in range(steps)) * width * scale
    return area if t >= 0 else 1 - area


def holm(chances: Sequence[float], alpha: float) -> list[bool]:
    """Which p-values are significant by Holm's method, with `alpha` for all the tests together."""
    significant = [False] * len(chances)
    for rank, i in enumerate(sorted(range(len(chances)), key=chances.__getitem__)):
        if chances[i] > alpha / (len(chances) - rank):
            break
        significant[i] = True
    return significant


def fit_line(xs: Sequence[float], ys: Sequence[float]) -> tuple[float, float]:
    """The intercept and slope with the least squared relative error.

    A time's noise grows with its length, so a plain fit would let long times swamp the intercept.
    There must be two different `xs`, and all `ys` must be positive.
    """
    weights = [1 / y**2 for y in ys]

    def mean(values: Sequence[float]) -> float:
        return fmean(w * v for w, v in zip(weights, values, strict=True)) / fmean(weights)

    x_mean, y_mean = mean(xs), mean(ys)
    covariance = mean([(x - x_mean) * (y - y_mean) for x, y in zip(xs, ys, strict=True)])
    slope = covariance / mean([(x - x_mean) ** 2 for x in xs])
    return y_mean - slope * x_mean, slope
