"""Finding the rank that the others wait for. It goes by lengths of time, not by clocks."""

from collections.abc import Mapping, Sequence
from statistics import median

from truelap.core.estimate import Estimate
from truelap.trace.cells import COMMUNICATION

_EXCESS = 0.05  # of a step; a rank with this much more own time is a straggler
_CERTAIN_EXCESS = 0.025  # of a step; this much must hold across the confidence intervals too
_SHORTEST_EXCESS = 2e-4  # seconds; a smaller excess is jitter, however short the step
CLOCKS_DIFFER = 1.0  # seconds, at most, between nodes; starting a job anew takes longer
LARGEST_JOB = 1 << 20  # ranks; a larger size comes from a damaged file

OwnTimes = Mapping[tuple[str, bool], float]  # seconds by phase, and by whether they are the GPU's


def straggler(own: Mapping[int, Estimate], step: float) -> tuple[int, float] | None:
    """The rank with clearly the most time in which it is not blocked, and its excess."""
    last = max(own, key=lambda rank: own[rank].median)
    if not (others := [own[rank] for rank in own if rank != last]):
        return None
    usual = median(each.median for each in others)
    excess = own[last].median - usual
    at_least = min(own[last].low - usual, own[last].median - median(each.high for each in others))
    named = excess >= max(_EXCESS * step, _SHORTEST_EXCESS) and at_least >= _CERTAIN_EXCESS * step
    return (last, excess) if named else None


def slow_phase(own: OwnTimes, others: Sequence[OwnTimes]) -> tuple[str | None, float]:
    """The phase in which a rank takes longest over the others, and by how much."""
    excess = {
        key: own[key] - median(other.get(key, 0.0) for other in others)
        for key in own
        if key[0] != COMMUNICATION
    }
    worst = max(excess, key=excess.__getitem__, default=None)
    return (worst[0], excess[worst]) if worst else (None, 0.0)
