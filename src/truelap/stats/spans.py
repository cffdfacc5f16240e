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
