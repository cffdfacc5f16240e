"""A confidence interval for a median that stays valid however often it is checked while sampling.

It is the beta-binomial confidence sequence of Robbins, as Howard and Ramdas apply it to quantiles.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from itertools import count
from math import lgamma, log

_PRIOR = 10  # both parameters of the beta prior; more narrows late intervals, but delays the first


def _log_beta(a: float, b: float) -> float:
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def droppable(n: int, alpha: float) -> int | None:
    """How many of `n` sorted values lie beyond each end of the interval; None if it has no ends."""

    def too_many(k: int) -> bool:
        evidence = n * log(2) + _log_beta(_PRIOR + k, _PRIOR + n - k) - _log_beta(_PRIOR, _PRIOR)
        return evidence < -log(alpha)

    first_refused = bisect_left(range((n + 1) // 2), True, key=too_many)
    return first_refused - 1 if first_refused else None


@cache
def fewest_samples(alpha: float) -> int:
    return next(n for n in count(1) if droppable(n, alpha) is not None)


def anytime_interval(samples: Sequence[float], alpha: float) -> tuple[float, float] | None:
    if (k := droppable(len(samples), alpha)) is None:
        return None
    ordered = sorted(samples)
    return ordered[k], ordered[-1 - k]
