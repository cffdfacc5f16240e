"""Whether other programs on the host, and not the watched one, have changed a step's time.

A fixed Python loop cannot tell, as neighbours mostly take the caches and the memory bus. What shows
is that the loop's thread waits for a core, or that all phases need more CPU time together.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from truelap.core.stats.changes import without_spikes
from truelap.introspect.vitals import Vitals
from truelap.watching.journal import PHASES, StepSums
from truelap.watching.outliers import length

_WANDER = 1.17  # ratio of CPU times that a shared core reaches with no sign at all
_REACH = 3  # ratio that other programs do not slow a core beyond
_ACTIVE = 0.005  # of a step; a shorter phase says nothing of the host
_ROSE = 1.05  # ratio of a phase's median times; one that nothing has changed stays within it


class _CoreUse(NamedTuple):
    """Seconds in a step."""

    step: float
    phases: list[float]
    on_core: float
    queued: float


def _core_use(rows: Sequence[StepSums], vitals: Sequence[Vitals]) -> _CoreUse:
    step = fmean(without_spikes([length(row.sums, row.steps) for row in rows]))
    phases = [median(row.sums[i] / row.steps for row in rows) for i in range(len(PHASES))]
    done = [reading.done for reading in vitals]
    first, last = (
        bisect_left(done, rows[0].first),
        bisect_right(done, rows[-1].first + rows[-1].steps),
    )
    if len(own := vitals[first:last]) < 2:
        own = vitals[max(0, first - 1) : last + 1]
    if len(own) < 2 or (elapsed := own[-1].time - own[0].time) <= 0:
        return _CoreUse(step, phases, 0.0, 0.0)
    cpu, queued = own[-1].cpu - own[0].cpu, own[-1].queued - own[0].queued
    return _CoreUse(step, phases, step * min(1.0, cpu / elapsed), step * queued / elapsed)


def explains(one: Sequence[StepSums], other: Sequence[StepSums], vitals: Sequence[Vitals]) -> bool:
    """Whether the host accounts for most of the difference between two stretches of steps."""
    quick, slow = sorted((_core_use(one, vitals), _core_use(other, vitals)))
    active = [
        pair
        for pair in zip(quick.phases, slow.phases, strict=True)
        if pair[0] > _ACTIVE * quick.step
    ]
    rose = sum(now > _ROSE * was for was, now in active)
    is_spread = rose >= max(2, len(active) - 1) and slow.step < _REACH * quick.step
    hosts = slow.queued - quick.queued
    if is_spread or slow.step < _WANDER * quick.step:
        hosts += slow.on_core - quick.on_core
    return hosts > (slow.step - quick.step) / 2
