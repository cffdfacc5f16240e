"""Sorting a program's steps into the steady ones and the rest, such as warm-up and validation."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median, median_low
from typing import NamedTuple

from truelap.core.estimate import Estimate, estimate
from truelap.core.stats.series import quantile, regrouped
from truelap.features.training.result import Aside
from truelap.watching import journal
from truelap.watching.journal import EVALUATION, LOADING, SAMPLES, TRAINING, UPDATES, StepSums
from truelap.watching.outliers import length, slow_above, without_bursts

_GROUPS = {
    journal.EPOCH_START: Aside.EPOCH_STARTS,
    journal.CUT_SHORT: Aside.LAST,
    journal.TRACED: Aside.TRACED,
    journal.PRELOADED: Aside.WARM_UP,
}
_FEWEST_STEADY = 3  # steps; with fewer, traced steps and epoch starts count as steady too
_FEWEST_TO_JUDGE = 5  # steps; fewer do not show what is usual, so none counts as warm-up or slow
_RARE = 0.15  # of all steps; slow steps beyond this share are how the loop runs, and so steady
_NEARLY_FULL = 0.9  # of an epoch's first batch; steps with fewer samples are its short last batch
_WARM = 1.3  # times the usual step; warm-up ends at the first step that is within this
_JITTER = 3e-4  # seconds allowed on top of that, for the noise in short steps
_SKEWED = 0.1  # of the mean; a median further from it than this shows that batches come in bursts
_MOST_SAMPLES = 1024  # in an estimate, to keep the result of a long run small


class EvenSteps(NamedTuple):
    """Steps of even speed."""

    first: int
    workers: int
    rows: list[StepSums]


class SortedSteps(NamedTuple):
    kind: str | None  # the kind of step that the report is about
    steps: list[StepSums]  # all rows of that kind
    steady: list[StepSums]
    apart: dict[str, list[StepSums]]  # the rows that are not steady, by `Aside`
    stretches: list[EvenSteps]  # the steady rows again


def count(rows: Sequence[StepSums]) -> int:
    return sum(row.steps for row in rows)


def mean_of(rows: Sequence[StepSums], column: int) -> float:
    return sum(row.sums[column] for row in rows) / count(rows)


def total_time(rows: Sequence[StepSums]) -> float:
    return sum(length(row.sums, row.steps) * row.steps for row in rows)


def main_kind(rows: Sequence[StepSums]) -> str | None:
    kinds = {row.kind for row in rows}
    if kinds & {TRAINING, EVALUATION}:
        return TRAINING if TRAINING in kinds else EVALUATION
    return LOADING if count([row for row in rows if row.kind == LOADING]) > 1 else None


def sort(
    rows: Sequence[StepSums],
    workers: int,
    validates: bool,
    cut: Callable[[list[StepSums]], list[EvenSteps]],
) -> SortedSteps:
    """`cut` parts rows where their speed changes. A step is slow only within its own stretch."""
    kind, steps = main_kind(rows), []
    groups: defaultdict[str, list[StepSums]] = defaultdict(list)
    cold_start = _cold_validation(rows)
    for row in in_order(rows):
        if row.kind == kind:
            steps.append(row)
            groups[_GROUPS.get(row.label, "") if row.first else Aside.FIRST].append(row)
        elif row.kind == LOADING or row.label == journal.NO_BACKWARD or row is cold_start:
            groups[Aside.BEFORE].append(row)
        elif row.kind == EVALUATION and row.label == journal.CUT_SHORT and not row.first:
            groups[Aside.UNFINISHED_STEP].append(row)  # it never got as far as its backward pass
        elif row.kind == journal.BETWEEN:
            cut_short = row.label == journal.CUT_SHORT
            groups[Aside.UNFINISHED if cut_short else Aside.BETWEEN_EPOCHS].append(row)
        else:
            groups[Aside.VALIDATION if validates else Aside.INFERENCE].append(row)
    steady = groups.pop("", [])
    if not any(row.sums[journal.DATA] for row in (*steady, *groups[Aside.EPOCH_STARTS])):
        steady += groups.pop(Aside.WARM_UP, [])  # all batches were read before the loop
    if _starts_are_usual(groups[Aside.EPOCH_STARTS], steady + groups[Aside.TRACED], workers):
        steady += groups.pop(Aside.EPOCH_STARTS)
    for fallback in (Aside.TRACED, Aside.EPOCH_STARTS):
        if count(steady) < _FEWEST_STEADY:
            steady += groups.pop(fallback, [])
    stretches = [
        stretch._replace(rows=_without_slow_ones(stretch, groups))
        for stretch in cut(in_order(steady))
    ]
    steady = [row for stretch in stretches for row in stretch.rows]
    for fallback in (Aside.LAST, Aside.FIRST):
        steady = steady or groups.pop(fallback, [])
    stretches = stretches if len(stretches) > 1 else [EvenSteps(0, workers, steady)]
    apart = {str(name): groups[name] for name in Aside if groups.get(name)}
    return SortedSteps(kind, steps, steady, apart, stretches)


def _starts_are_usual(starts: Sequence[StepSums], others: Sequence[StepSums], workers: int) -> bool:
    """Whether epoch starts are steady: if they are most steps, or the rest are short batches."""
    if count(starts) > count(others):
        return True
    if workers or not starts:  # starting workers is slow, so it is reported separately
        return False
    return mean_of(others, SAMPLES) < _NEARLY_FULL * mean_of(starts, SAMPLES)


def _cold_validation(rows: Sequence[StepSums]) -> StepSums | None:
    """A validation step that came first of all, and so paid for the program's start."""
    worked = [row for row in rows if row.kind in (TRAINING, EVALUATION)]
    later = [length(row.sums, row.steps) for row in worked[1:] if row.kind == EVALUATION]
    if not later or worked[0].kind != EVALUATION:
        return None
    return worked[0] if length(worked[0].sums) > slow_above(median(later)) else None


def in_order(rows: Sequence[StepSums]) -> list[StepSums]:
    return sorted(rows, key=lambda row: row.first)


def _without_slow_ones(stretch: EvenSteps, groups: dict[str, list[StepSums]]) -> list[StepSums]:
    """Move the warm-up and the rare slow steps into `groups`, and return the other rows."""
    rows = stretch.rows
    if len(plain := [row for row in rows if row.label != journal.SLOW]) < _FEWEST_TO_JUDGE:
        return rows
    later = plain[len(plain) // 2 :]
    mean, update_share = total_time(later) / count(later), mean_of(rows, UPDATES)

    def time(row: StepSums) -> float:
        return without_bursts(row.sums, mean, stretch.workers, update_share, row.steps)

    times = list(map(time, plain))
    usual = quantile(times[len(times) // 2 :], 0.75)
    early = [] if stretch.first else times[: len(times) // 2]
    cold = next((i for i, each in enumerate(early) if each <= _WARM * usual + _JITTER), 0)
    groups[Aside.WARM_UP] += rows[:cold]
    limit = slow_above(max(usual, quantile(times[cold:], 0.75)))
    slow = [row for row in rows[cold:] if time(row) > limit]
    if count(slow) > max(1, _RARE * count(rows[cold:])):
        return rows[cold:]  # so frequent that they are how the loop runs
    if count([row for row in slow if main_phase([row]) == "data"]) > 1:
        # A loader that stalls again and again is a slow loader.
        slow = [row for row in slow if main_phase([row]) != "data"]
    groups[Aside.SLOW_STEPS] += slow
    left_out = {row.first for row in slow}
    return [row for row in rows[cold:] if row.first not in left_out]


def main_phase(rows: Sequence[StepSums]) -> str | None:
    """The phase that took over half of the rows' time, if one did."""
    times = {phase: sum(row.sums[i] for row in rows) for i, phase in enumerate(journal.PHASES)}
    return next((phase for phase, time in times.items() if 2 * time > sum(times.values())), None)


def in_whole_cycles(steady: list[StepSums], workers: int) -> tuple[list[StepSums], int]:
    """The rows, trimmed at their start to whole cycles, and the number of steps in a cycle.

    Workers deliver in bursts, and updates come every few steps. A median of single steps would
    then show neither.
    """
    times = [length(row.sums) for row in steady if row.steps == 1]
    if len(times) < len(steady):
        return steady, 1
    updates = [row.first for row in steady if row.sums[UPDATES]]
    cycle = median_low([b - a for a, b in pairwise(updates)] or [1])
    if cycle > 1:
        steady = _balanced(steady, cycle)
    if abs(median(times) - fmean(times)) > _SKEWED * fmean(times):
        cycle = math.lcm(max(1, workers), cycle)
    return (steady[len(steady) % cycle :], cycle) if len(steady) >= 2 * cycle else (steady, 1)


def _balanced(rows: list[StepSums], period: int) -> list[StepSums]:
    """The latest rows that have one update in `period` steps. Leaving steps out upsets that."""
    updating, others = ([r for r in rows if bool(r.sums[UPDATES]) == u] for u in (True, False))
    cycles = min(len(updating), len(others) // (period - 1))
    return in_order(updating[-cycles:] + others[-cycles * (period - 1) :]) if cycles else rows


def estimate_of(rows: Sequence[StepSums], time: Callable[..., float], cycle: int = 1) -> Estimate:
    """An estimate of a step's `time`. In a long run a sample is the mean of several steps."""
    means, counts = [time(row.sums, row.steps) for row in rows], [row.steps for row in rows]
    size = max(cycle, math.ceil(sum(counts) / _MOST_SAMPLES))
    samples = [round(sample, 9) for sample in regrouped(means, counts, size)]
    return replace(estimate(samples), mean=mean_over_steps(rows, means))


def mean_over_steps(rows: Sequence[StepSums], means: Sequence[float]) -> float:
    return sum(mean * row.steps for mean, row in zip(means, rows, strict=True)) / count(rows)
