"""What makes a step a slow one. The journal asks this of late steps, and analysis of early ones."""

from collections.abc import Sequence

from truelap.watching.journal import COMMUNICATION, DATA, OPTIMIZER, PACE, PACED, PHASES

_FACTOR, _LEAST_EXCESS = 2, 5e-3
_ROUNDS_OF_WAITING = 3


def host_time(sums: Sequence[float], steps: int = 1) -> float:
    return sum(sums[: len(PHASES)]) / steps


def length(sums: Sequence[float], steps: int = 1) -> float:
    """A mean step. The host may run ahead, so the GPU's timeline counts where it is known."""
    return sums[PACE] / sums[PACED] if sums[PACED] else host_time(sums, steps)


def regular_part(sums: Sequence[float], mean: float, workers: int, accumulates: bool) -> float:
    """A step without what comes in bursts by design: workers' batches, and rare updates."""
    bursts = min(sums[DATA], _ROUNDS_OF_WAITING * workers * mean)
    if accumulates:
        bursts += sums[OPTIMIZER] + sums[COMMUNICATION]
    return max(0.0, length(sums) - bursts)


def slow_above(usual: float) -> float:
    return max(_FACTOR * usual, usual + _LEAST_EXCESS)
