"""The difference between two small groups of independent values, such as one from each process."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

_TRIMMED = 0.2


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
    """Welch's, on trimmed means (Yuen's): from five values on, one slow process does not hide all.

    A group of one is taken to vary as the other does, which must then have more.
    """
    (old_mean, *old_spread), (new_mean, *new_spread) = _trimmed(old), _trimmed(new)
    spreads = [(variance, kept) for variance, kept in (old_spread, new_spread) if kept > 1]
    total = sum(variance for variance, _ in spreads)
    if len(spreads) == 1:
        ((variance, kept),) = spreads
        return Difference(new_mean - old_mean, math.sqrt(variance * (kept + 1)), kept - 1)
    freedom = 1 / sum((v / total) ** 2 / (kept - 1) for v, kept in spreads) if total else 1.0
    return Difference(new_mean - old_mean, math.sqrt(total), freedom)


def _trimmed(values: Sequence[float]) -> tuple[float, float, int]:
    """The trimmed mean, its variance, and how many values it keeps."""
    cut = int(_TRIMMED * len(values))
    kept = sorted(values)[cut : len(values) - cut]
    clipped = [kept[0]] * cut + kept + [kept[-1]] * cut
    centre, count = fmean(clipped), len(kept)
    squares = sum((value - centre) ** 2 for value in clipped)
    return fmean(kept), squares / max(1, count * (count - 1)), count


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
