"""Cutting a run into stretches of even speed, and saying what changed between them."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

from truelap.core.stats import changes
from truelap.features.training import host_noise, slow_lines
from truelap.features.training.result import Segment
from truelap.features.training.steady import EvenSteps, count, in_order, mean_of, total_time
from truelap.introspect.vitals import Vitals
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.watching.journal import PHASES, SAMPLES, SLOW, UPDATES, GpuStep, Setting, StepSums
from truelap.watching.outliers import length, without_bursts

_WARM_UP = 0.1  # of the later steps' time; a slower start that loses less is the warm-up
_COLD = 1.3  # times the speed that follows, likewise
_LARGE = 1.5  # ratio of step times; a smaller change must last, as noise comes and goes too
_LASTING = 0.1  # of the run's rows, which are spaced ever wider in a long run
_OTHER_BATCHES = 1.15  # ratio of mean batch sizes; short last batches make a smaller one
_MOST_FINDINGS = 3  # the largest changes; the table of segments has them all


def stretches(
    rows: Sequence[StepSums], settings: Sequence[Setting], vitals: Sequence[Vitals]
) -> list[EvenSteps]:
    """`rows` are in order. A new setting of the loader always begins a new stretch."""
    found: list[EvenSteps] = []
    for first, workers, own in _by_setting(rows, settings):
        # In a long run one row has many steps, while each slow step still has its own.
        usual = [row for row in own if row.label != SLOW]
        times = calm_times(usual, workers)
        cuts = changes.change_points(times, partial(_is_hosts_noise, usual, vitals))
        if cuts and not found and _is_warm_up(usual, times, cuts):
            del cuts[0]
        slow, ends = {row.first for row in own if row.label == SLOW}, [0, *cuts, len(usual)]
        parts = [EvenSteps(first, workers, usual[: ends[1]])]
        for low, cut, high in zip(ends, ends[1:], ends[2:], strict=False):
            start = _first_step(usual, times, low, cut, high)
            while start - 1 in slow:  # the first steps after a jump looked like stalls
                start -= 1
            parts.append(EvenSteps(start, workers, usual[cut:high]))
        for row in (row for row in own if row.label == SLOW):
            next(part for part in reversed(parts) if part.first <= row.first).rows.append(row)
        found += [part._replace(rows=in_order(part.rows)) for part in parts]
    return found


def _by_setting(
    rows: Sequence[StepSums], settings: Sequence[Setting]
) -> Iterator[tuple[int, int, list[StepSums]]]:
    """The rows of each setting. Loaders that take short turns are one setting."""
    firsts = [row.first for row in rows]
    places = [bisect_left(firsts, setting.step) for setting in settings[1:]]
    parts = [list(rows[a:b]) for a, b in pairwise([0, *places, len(rows)])]
    if len(parts) == 1 or min(map(len, parts)) < changes.SHORTEST // 2:
        yield 0, max((setting.workers for setting in settings), default=0), list(rows)
        return
    for place, (setting, part) in enumerate(zip(settings, parts, strict=True)):
        yield setting.step if place else 0, setting.workers, part


def calm_times(rows: Sequence[StepSums], workers: int) -> list[float]:
    """Each row's mean step without stalls, but with the costs that always come in bursts."""
    if not rows:
        return []
    mean, updating = total_time(rows) / count(rows), mean_of(rows, UPDATES)
    times = [length(row.sums, row.steps) for row in rows]
    even = [without_bursts(row.sums, mean, workers, updating, row.steps) for row in rows]
    calm = changes.without_spikes(even)
    return [time - was + now for time, was, now in zip(times, even, calm, strict=True)]


def _is_warm_up(rows: Sequence[StepSums], times: Sequence[float], cuts: Sequence[int]) -> bool:
    """Whether the first stretch is a slow start that ends soon, or costs little."""
    cut, end = [*cuts, len(times)][:2]
    cold, warm = fmean(times[:cut]), fmean(times[cut:end])
    costs_little = (cold - warm) * count(rows[:cut]) < _WARM_UP * total_time(rows[cut:])
    return cold > _COLD * warm and (cut == changes.SHORTEST or costs_little)


def _first_step(
    rows: Sequence[StepSums], times: Sequence[float], low: int, cut: int, high: int
) -> int:
    """Where a row has many steps, its mean tells how many of them came before the change."""
    if rows[cut].steps == 1:
        return rows[cut].first
    before, after = fmean(times[low : cut - 1]), fmean(times[cut + 1 : high])
    shares = ((after - times[i]) / (after - before or 1) for i in (cut - 1, cut))
    early = sum(
        row.steps * min(1, max(0, s)) for row, s in zip(rows[cut - 1 :], shares, strict=False)
    )
    return rows[cut - 1].first + round(early)


def segments_of(found: Sequence[EvenSteps], steps: int, vitals: Sequence[Vitals]) -> list[Segment]:
    """`found` has only the steady rows of each stretch."""
    segments: list[Segment] = []
    ends, earlier = [*(each.first for each in found[1:]), steps], [None, *found]
    for (first, workers, rows), end, before in zip(found, ends, earlier, strict=False):
        step = total_time(rows) / count(rows)
        phases = {phase: mean_of(rows, column) for column, phase in enumerate(PHASES)}
        scale = min(1.0, step / (sum(phases.values()) or 1))
        phases = {phase: time * scale for phase, time in phases.items()}
        phases["other"] += max(0.0, step - sum(phases.values()))
        segment = Segment(first, end - first, step, phases, workers, mean_of(rows, SAMPLES) or None)
        if before and not _is_new_setting(segments[-1], segment):
            segment = replace(segment, host_changed=host_noise.explains(before.rows, rows, vitals))
        segments.append(segment)
    return segments


def _is_new_setting(before: Segment, after: Segment) -> bool:
    return before.workers != after.workers or _has_other_batches(before, after)


def _has_other_batches(before: Segment, after: Segment) -> bool:
    return _ratio(before.samples or 0, after.samples or 0) > _OTHER_BATCHES


def _is_hosts_noise(
    rows: Sequence[StepSums], vitals: Sequence[Vitals], low: int, cut: int, high: int
) -> bool:
    """A large change stays a segment of its own, whatever its cause."""
    sides = rows[low:cut], rows[cut:high]
    ratio = _ratio(*(total_time(side) / count(side) for side in sides))
    return ratio < _LARGE and host_noise.explains(*sides, vitals)


class _SpeedChange(NamedTuple):
    first: int  # the indices of the segments before and after it
    last: int
    creep: changes.Creep | None  # None for a jump


def about_speed(
    segments: Sequence[Segment], found: Sequence[EvenSteps], traced: Sequence[GpuStep]
) -> list[Finding]:
    """A finding for each jump, and for each series of segments that creeps one way."""
    if len(segments) < 2:
        return []
    times = [calm_times(stretch.rows, stretch.workers) for stretch in found]
    made = [
        _finding(change, segments, found, traced)
        for change in _changes(segments, found, times)
        if _lasts(change, segments, list(map(len, times))) and not _only_warms_up(change, found)
    ]
    made.sort(key=lambda each: -_ratio(each.evidence["before"], each.evidence["after"]))
    return sorted(made[:_MOST_FINDINGS], key=lambda each: each.evidence["step"])


def _changes(
    segments: Sequence[Segment], found: Sequence[EvenSteps], times: Sequence[Sequence[float]]
) -> Iterator[_SpeedChange]:
    def creep(lasts: Sequence[int]) -> _SpeedChange:
        own = slice(lasts[0] - 1, lasts[-1] + 1)
        places = [row.first for stretch in found[own] for row in stretch.rows]
        fit = changes.fit_creep(places, [time for part in times[own] for time in part])
        return _SpeedChange(lasts[0] - 1, lasts[-1], fit._replace(turn=places[fit.turn]))

    def direction(last: int) -> tuple[bool, int]:
        before, after = segments[last - 1 : last + 1]
        return after.step > before.step, last * _is_new_setting(before, after)

    for (_, new_setting), group in groupby(range(1, len(segments)), direction):
        lasts = list(group)
        if new_setting:
            yield _SpeedChange(new_setting - 1, new_setting, None)
            continue
        own = [last for last in lasts if not segments[last].host_changed]
        # One slope may fit better than the stairs. If not, it may still be a curve.
        stairs = sum(map(changes.squared_error, times[lasts[0] - 1 : lasts[-1] + 1]))
        if (
            own == lasts
            and len(lasts) > 1
            and (whole := creep(lasts)).creep
            and whole.creep.error < stairs
        ):
            yield whole
            continue
        for jumps, part in groupby(own, lambda last: changes.is_jump(*times[last - 1 : last + 1])):
            series = list(part)
            yield from [_SpeedChange(n - 1, n, None) for n in series] if jumps else [creep(series)]


def _ratio(one: float, other: float) -> float:
    return max(one, other) / (min(one, other) or max(one, other) or 1)


def _lasts(change: _SpeedChange, segments: Sequence[Segment], sizes: Sequence[int]) -> bool:
    """Whether a change is large, or else parts all that came before it from all that came after."""
    before, after = segments[change.first], segments[change.last]
    ratio = _ratio(before.step, after.step)
    is_brief = min(sizes[change.first], sizes[change.last]) < _LASTING * sum(sizes)
    is_noisy = any(segment.host_changed for segment in segments)
    if _is_new_setting(before, after) or (ratio >= _LARGE and not (is_brief and is_noisy)):
        return ratio >= changes.LEAST_RATIO
    middle, rises = (before.step * after.step) ** 0.5, after.step > before.step
    early, late = slice(change.first + 1), slice(change.last, None)
    return (
        ratio >= changes.LEAST_RATIO
        and min(sum(sizes[early]), sum(sizes[late])) >= _LASTING * sum(sizes)
        and all((segment.step < middle) == rises for segment in segments[early])
        and all((segment.step > middle) == rises for segment in segments[late])
    )


def _only_warms_up(change: _SpeedChange, found: Sequence[EvenSteps]) -> bool:
    """Whether steps get a little faster from the very start, as they do while caches fill."""
    if not change.creep:
        return False
    turn, was, became = change.creep[:3]
    return turn <= found[0].rows[0].first and became < was < _LARGE * became


def _finding(
    change: _SpeedChange,
    segments: Sequence[Segment],
    found: Sequence[EvenSteps],
    traced: Sequence[GpuStep],
) -> Finding:
    before, after = segments[change.first], segments[change.last]
    step, was, became = (change.creep or (after.first_step, before.step, after.step))[:3]
    phase, on_gpu = _phase_that_changed(before, after, traced)
    line = None
    if phase and not on_gpu:
        quick, slow = sorted((change.first, change.last), key=lambda place: segments[place].step)
        line = slow_lines.that_grew(found[quick].rows, found[slow].rows, PHASES.index(phase))
    return findings.speed_changed(
        how="creep" if change.creep else "jump",
        step=step,
        before=was,
        after=became,
        phase=phase,
        on_gpu=on_gpu,
        line=line,
        workers=[before.workers, after.workers] if before.workers != after.workers else None,
        samples=[before.samples or 0, after.samples or 0]
        if _has_other_batches(before, after)
        else None,
    )


def _phase_that_changed(
    before: Segment, after: Segment, traced: Sequence[GpuStep]
) -> tuple[str | None, bool]:
    """The phase with most of the change, if one has it, and whether it changed on the GPU."""
    change = after.step - before.step

    def most_of(more: Sequence[float]) -> str | None:
        return next((p for p, time in zip(PHASES, more, strict=True) if time / change > 0.5), None)

    sides = [[step for step in traced if segment.holds(step.number)] for segment in (before, after)]
    on_host = most_of([after.phases[phase] - before.phases[phase] for phase in PHASES])
    if all(sides) and all(step.busy is not None for side in sides for step in side):
        was, now = (
            [fmean(s.device[i] for s in side) for i in range(len(PHASES))] for side in sides
        )
        more = [b - a for a, b in zip(was, now, strict=True)]
        if sum(more) / change > 0.5:
            return most_of(more), True
    elif on_host and any(
        step.waits and step.waits[PHASES.index(on_host)] > abs(change) / 10 for step in traced
    ):
        return None, False  # the host may only be waiting longer there
    return on_host, False
