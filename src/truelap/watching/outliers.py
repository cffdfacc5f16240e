"""What makes a step slow. `JournalWriter` applies this to late steps, and analysis to early."""

from collections.abc import Sequence

from truelap.watching.journal import COMMUNICATION, DATA, GPU_LENGTH, GPU_TIMED, OPTIMIZER, PHASES

_SLOW_FACTOR = 2  # a slow step takes over this many times the usual
_LEAST_EXCESS = 5e-3  # and this many seconds more, so that jitter in short steps does not count
_BURST_STEPS = 3  # mean steps for each worker; a wait for data up to this is a normal burst
_ACCUMULATING = 0.9  # if a smaller share of the steps update, the loop accumulates gradients


def host_time(sums: Sequence[float], steps: int = 1) -> float:
    return sum(sums[: len(PHASES)]) / steps


def length(sums: Sequence[float], steps: int = 1) -> float:
    """The mean step: on the GPU's clock where that is known, since the host may run ahead."""
    return sums[GPU_LENGTH] / sums[GPU_TIMED] if sums[GPU_TIMED] else host_time(sums, steps)


def without_bursts(
    sums: Sequence[float], mean: float, workers: int, update_share: float, steps: int = 1
) -> float:
    """The mean step without the costs that come in bursts: workers' batches and rare updates."""
    bursts = min(sums[DATA] / steps, _BURST_STEPS * workers * mean)
    if update_share < _ACCUMULATING:
        bursts += (sums[OPTIMIZER] + sums[COMMUNICATION]) / steps
    return max(0.0, length(sums, steps) - bursts)


def slow_above(usual: float) -> float:
    return max(_SLOW_FACTOR * usual, usual + _LEAST_EXCESS)
