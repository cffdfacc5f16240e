"""A run's time for a step when nothing after start-up is left out, for the regression gate."""

import math
from itertools import pairwise
from statistics import median

from truelap.core.estimate import Estimate
from truelap.core.stats.series import INTERVAL_BATCHES, batch_means
from truelap.features.training.result import RECURRING, Run

_MARGIN = 2.4  # times the median difference of neighbouring batches: Student's t for ten, at 95%


def with_stalls(run: Run, step: Estimate | None) -> Estimate | None:
    """The mean of `step`, plus a step's share of the slow steps, validation and the like.

    The interval allows for one stall more or fewer in each group, so one hiccup shows nothing. Its
    noise is from neighbouring batches, so that a change of speed does not count as noise.
    """
    if not step or not run.step or not step.mean:
        return None
    low, high = min(step.low, step.mean), max(step.high, step.mean)
    if len(step.samples) >= INTERVAL_BATCHES:
        batches = batch_means(step.samples, INTERVAL_BATCHES)
        noise = median(abs(b - a) for a, b in pairwise(batches))
        margin = min(_MARGIN * noise / math.sqrt(INTERVAL_BATCHES), step.mean / 2)
        low, high = step.mean - margin, step.mean + margin
    mean = step.mean
    for name in (name for name in run.apart if name in RECURRING):
        more = max(0.0, run.excess(name, run.step.mean)) / run.warm_steps
        one = more / (run.apart[name].count or 1)
        mean, low, high = mean + more, low + more - one, high + more + one
    return Estimate(mean, mean, low, high, step.samples)
