"""Statistics of samples in the order in which they were taken, and lengths of spans of time.

Neighbouring timings are correlated, so intervals and trends rest on medians of contiguous batches.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, median

INTERVAL_BATCHES = 10  # batches; the second-lowest and second-highest median then bound over 95%
_DRIFT_BATCHES = 15  # batches; five in each third, which noise alone seldom separates
_FEWEST_FOR_DRIFT = 12  # samples; with under four in each third, noise separates them too often


def _batches(samples: Sequence[float], batches: int) -> list[Sequence[float]]:
    n, batches = len(samples), min(len(samples), batches)
    return [samples[i * n // batches : (i + 1) * n // batches] for i in range(batches)]


def batch_means(samples: Sequence[float], batches: int) -> list[float]:
    return [fmean(batch) for batch in _batches(samples, batches)]


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the median within this run; the range, when samples are too few."""
    if len(samples) < INTERVAL_BATCHES:
        return min(samples), max(samples)
    # Covers 97.9% for independent batches, which leaves room for some dependence.
    ordered = sorted(median(batch) for batch in _batches(samples, INTERVAL_BATCHES))
    centre = median(samples)
    return min(ordered[1], centre), max(ordered[-2], centre)


def quantile(samples: Sequence[float], share: float) -> float:
    """The value below which `share` of the samples lie, interpolated as NumPy and Triton do."""
    ordered = sorted(samples)
    rank = share * (len(ordered) - 1)
    below, above = ordered[math.floor(rank)], ordered[math.ceil(rank)]
    return below + (above - below) * (rank % 1)


def drift(samples: Sequence[float]) -> float:
    """The relative change from the first third to the last; 0 where noise could explain it."""
    if len(samples) < _FEWEST_FOR_DRIFT:
        return 0.0
    medians = [median(batch) for batch in _batches(samples, _DRIFT_BATCHES)]
    third = len(medians) // 3
    early, late = medians[:third], medians[-third:]
    separated = min(late) > max(early) or max(late) < min(early)
    return median(late) / median(early) - 1 if separated and median(early) > 0 else 0.0


def samples_needed(pilot: Sequence[float], precision: float) -> int:
    """How many samples like `pilot` give the median to a relative `precision`, at 95%."""
    centre = median(pilot)
    if centre <= 0:
        return 1
    sigma = 1.4826 * median(abs(sample - centre) for sample in pilot)  # for normal noise
    # The median's standard error is sqrt(pi / 2) times the mean's.
    return max(1, math.ceil(math.pi / 2 * (1.96 * sigma / centre / precision) ** 2))


def regrouped(means: Sequence[float], counts: Sequence[int], size: int) -> list[float]:
    """Turn means of `counts` values into means of `size`. A remainder at the start is dropped."""
    groups, total, room = [], 0.0, size
    for mean, count in zip(reversed(means), reversed(counts), strict=True):
        while count >= room:
            groups.append((total + mean * room) / size)
            count, total, room = count - room, 0.0, size
        total, room = total + mean * count, room - count
    return groups[::-1]


def union_length(spans: Iterable[tuple[float, float]]) -> float:
    """The time that at least one span covers."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        if end > reached:
            total += end - max(start, reached)
            reached = end
    return total


def merged(spans: Iterable[tuple[float, float]], gap: float) -> list[tuple[float, float]]:
    """The spans in order, joined wherever the space between them is no more than `gap`."""
    runs: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        if runs and start - runs[-1][1] <= gap:
            runs[-1] = runs[-1][0], max(end, runs[-1][1])
        else:
            runs.append((start, end))
    return runs
