"""Sorting a program's steps into the steady ones and those that stand apart."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median, median_low
from typing import NamedTuple

from truelap.core.estimate import Estimate, estimate
from truelap.core.stats.series import quantile, regrouped
from truelap.features.training.result import Aside
from truelap.watching import journal
from truelap.watching.journal import (
    BETWEEN,
    EVALUATION,
    LOADING,
    SAMPLES,
    SLOW,
    TRAINING,
    UNDIFFERENTIATED,
    UPDATES,
    StepSums,
)
from truelap.watching.outliers import length, regular_part, slow_above

_GROUPS = {
    journal.EPOCH_START: Aside.EPOCH_STARTS,
    journal.CUT_SHORT: Aside.LAST,
    journal.TRACED: Aside.TRACED,
    SLOW: Aside.SLOW_STEPS,
}
_FEWEST_STEADY, _FEWEST_TO_JUDGE = 3, 5
_RARE, _NEARLY_FULL = 0.15, 0.9
_WARM, _JITTER = 1.3, 3e-4
_SKEWED = 0.1
_MOST_SAMPLES = 1024


class SortedSteps(NamedTuple):
    kind: str | None
    steps: list[StepSums]
    steady: list[StepSums]
    apart: dict[str, list[StepSums]]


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


def sort(rows: Sequence[StepSums], workers: int, validates: bool) -> SortedSteps:
    kind, steps = main_kind(rows), []
    groups: defaultdict[str, list[StepSums]] = defaultdict(list)
    cold_check = _cold_check(rows)
    for row in sorted(rows, key=lambda row: row.first):
        if row.kind == kind:
            steps.append(row)
            groups[_GROUPS.get(row.label, "") if row.first else Aside.FIRST].append(row)
        elif row.kind == LOADING or row.label == UNDIFFERENTIATED or row is cold_check:
            groups[Aside.BEFORE].append(row)
        elif row.kind == EVALUATION and row.label == journal.CUT_SHORT and not row.first:
            groups[Aside.UNFINISHED_STEP].append(row)  # it never got as far as its backward pass
        elif row.kind == BETWEEN:
            groups[
                Aside.UNFINISHED if row.label == journal.CUT_SHORT else Aside.BETWEEN_EPOCHS
            ].append(row)
        else:
            groups[Aside.VALIDATION if validates else Aside.INFERENCE].append(row)
    steady = groups.pop("", [])
    if _starts_are_usual(groups[Aside.EPOCH_STARTS], steady + groups[Aside.TRACED], workers):
        steady += groups.pop(Aside.EPOCH_STARTS)
    for fallback in (Aside.TRACED, Aside.EPOCH_STARTS):
        if count(steady) < _FEWEST_STEADY:
            steady += groups.pop(fallback, [])
    steady = _without_slow_ones(_in_order(steady), groups, workers)
    for fallback in (Aside.LAST, Aside.FIRST):
        steady = steady or groups.pop(fallback, [])
    return SortedSteps(
        kind, steps, steady, {name: groups[name] for name in Aside if groups.get(name)}
    )


def _starts_are_usual(starts: Sequence[StepSums], others: Sequence[StepSums], workers: int) -> bool:
    """If they are most of the steps, or if short epochs leave little but their smaller last one."""
    if count(starts) > count(others):
        return True
    if workers or not starts:  # the start of workers is better told apart
        return False
    return mean_of(others, SAMPLES) < _NEARLY_FULL * mean_of(starts, SAMPLES)


def _cold_check(rows: Sequence[StepSums]) -> StepSums | None:
    """A validation step that came first of all, and so paid for the program's start."""
    worked = [row for row in rows if row.kind in (TRAINING, EVALUATION)]
    later = [length(row.sums, row.steps) for row in worked[1:] if row.kind == EVALUATION]
    if not later or worked[0].kind != EVALUATION:
        return None
    return worked[0] if length(worked[0].sums) > slow_above(median(later)) else None


def _in_order(rows: list[StepSums]) -> list[StepSums]:
    return sorted(rows, key=lambda row: row.first)


def _without_slow_ones(
    rows: list[StepSums], groups: dict[str, list[StepSums]], workers: int
) -> list[StepSums]:
    single = [row for row in rows if row.steps == 1]
    if len(single) < _FEWEST_TO_JUDGE:
        return rows
    later = single[len(single) // 2 :]
    mean, accumulates = total_time(later) / len(later), mean_of(rows, UPDATES) < 0.9
    times = [regular_part(row.sums, mean, workers, accumulates) for row in single]
    usual = quantile(times[len(times) // 2 :], 0.75)
    warm = _WARM * usual + _JITTER
    cold = next((i for i, time in enumerate(times[: len(times) // 2]) if time <= warm), 0)
    limit = slow_above(max(usual, quantile(times[cold:], 0.75)))
    slow = [row for row, time in zip(single[cold:], times[cold:], strict=True) if time > limit]
    slow += groups.pop(Aside.SLOW_STEPS, [])
    groups[Aside.WARM_UP] = single[:cold]
    left_out = {row.first for row in (*single[:cold], *slow)}
    steady = [row for row in rows if row.first not in left_out]
    if count(slow) > max(1, _RARE * (count(steady) + count(slow))):
        return _in_order(steady + slow)  # so frequent that they are how the loop runs
    stalls = [row for row in slow if main_phase([row]) == "data"]
    if count(stalls) > 1:  # a loader that stalls again and again is a slow loader
        steady, slow = _in_order(steady + stalls), [r for r in slow if main_phase([r]) != "data"]
    groups[Aside.SLOW_STEPS] = slow
    return steady


def main_phase(rows: Sequence[StepSums]) -> str | None:
    """The one with most of their time, if one has."""
    times = {phase: sum(row.sums[i] for row in rows) for i, phase in enumerate(journal.PHASES)}
    return next((phase for phase, time in times.items() if 2 * time > sum(times.values())), None)


def in_whole_cycles(steady: list[StepSums], workers: int) -> tuple[list[StepSums], int]:
    """The rows without a broken cycle at their start, and the steps in a cycle.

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
    """The latest rows that have one update in `period`. Those set apart may have held more."""
    updating, others = ([r for r in rows if bool(r.sums[UPDATES]) == u] for u in (True, False))
    cycles = min(len(updating), len(others) // (period - 1))
    return _in_order(updating[-cycles:] + others[-cycles * (period - 1) :]) if cycles else rows


def estimate_of(rows: Sequence[StepSums], means: Sequence[float], cycle: int = 1) -> Estimate:
    """From each row's mean. In a long run a sample is the mean of several steps."""
    counts = [row.steps for row in rows]
    size = max(cycle, math.ceil(sum(counts) / _MOST_SAMPLES))
    mean = sum(value * steps for value, steps in zip(means, counts, strict=True)) / sum(counts)
    return replace(estimate([round(t, 9) for t in regrouped(means, counts, size)]), mean=mean)
