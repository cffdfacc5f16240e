"""Straight lines through timings."""

from collections.abc import Sequence
from statistics import fmean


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
