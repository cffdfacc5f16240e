"""Arithmetic on (start, end) spans."""

import math
from collections.abc import Iterable


def union_length(spans: Iterable[tuple[float, float]]) -> float:
    """The time that at least one span covers."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        if end > reached:
            total += end - max(start, reached)
            reached = end
    return total


def merged(spans: Iterable[tuple[float, float]], gap: float) -> list[tuple[float, float]]:
    """The spans in order, with those joined that are no more than `gap` apart."""
    runs: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        if runs and start - runs[-1][1] <= gap:
            runs[-1] = runs[-1][0], max(end, runs[-1][1])
        else:
            runs.append((start, end))
    return runs
