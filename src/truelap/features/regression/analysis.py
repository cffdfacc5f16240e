"""Whether saved benchmarks have regressed. Each process counts as one observation.

Samples from one process share its memory layout, its core and the machine's load at the time. A
test that took them as independent would find most identical runs different.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from truelap.core.stats.groups import Difference, adjusted_difference, difference, holm
from truelap.core.units import duration, ratio_text
from truelap.features.regression.renames import renamed
from truelap.features.regression.result import Change, Diff, Status
from truelap.results.base import Benchmark
from truelap.results.benchmarks import ByProcess, Files, Processes, by_machine, grouped

_FALSE_ALARMS = 0.01  # the accepted chance of any false alarm, over all benchmarks together
_CLEAR_RATIO = 1.25  # ratio of times that needs no test: the same code seldom differs by this much
_CLEAR_RATIO_IF_ONCE = 3.0  # that ratio for a time with only one sample, such as a cold start
_FEWEST_FOR_A_TEST = 4  # old and new processes together; fewer say too little about the noise
_LARGEST_LOG = 50  # log ratios are clipped to this, so that exp() cannot overflow


class _JudgedChange(NamedTuple):
    row: Change
    p_value: float | None = None  # None with too few processes for a test
    advice: str = ""  # added to the note if the row stays inconclusive
    lacks_clock: bool = False


def diff(old: Files, new: Files, fail_above: float, clock: str | None = None) -> Diff:
    before, after = grouped(old), grouped(new)
    new_names = renamed(before, after)
    before = {new_names.get(name, name): runs for name, runs in before.items()}
    was = {now: f"was {then}" for then, now in new_names.items()}
    if not before.keys() & after.keys():
        raise ValueError(
            f"the two sides have no benchmark in common: the old one has {_first_names(before)}, "
            f"and the new one {_first_names(after)}"
        )
    any_gone = bool(before.keys() - after.keys())
    judged = [
        _change(name, before.get(name, {}), after.get(name, {}), 1 + fail_above, clock, any_gone)
        for name in before | after
    ]
    if clock and all(each.lacks_clock or each.row.status == Status.MISSING for each in judged):
        raise ValueError(f"no benchmark has {clock} time on both sides")
    p_values = [each.p_value for each in judged if each.p_value is not None]
    significant = iter(holm(p_values, _FALSE_ALARMS))
    rows = []
    for row, p_value, advice, _ in judged:
        ratio = row.ratio or 1
        if p_value is not None and next(significant) and max(ratio, 1 / ratio) > 1 + fail_above:
            row = replace(row, status=Status.REGRESSED if ratio > 1 else Status.IMPROVED)
        looks = f"looks {'slower' if ratio > 1 else 'faster'}, but {advice}" if advice else ""
        notes = was.get(row.name), row.note, looks if row.status == Status.INCONCLUSIVE else ""
        doubt = advice if row.status == Status.INCONCLUSIVE and ratio > 1 + fail_above else None
        rows.append(replace(row, note="; ".join(filter(None, notes)), doubt=doubt))
    rows.sort(key=lambda row: list(Status).index(row.status))
    return Diff(name="diff", rows=tuple(rows), fail_above=fail_above)


def _on_all_steps(benchmark: Benchmark) -> Benchmark:
    assert benchmark.with_stalls
    return replace(benchmark, clocks=benchmark.clocks | {"wall": benchmark.with_stalls})


def _first_names(names: Mapping[str, object]) -> str:
    shown = ", ".join(map(repr, list(names)[:3]))
    return (f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown) or "none"


def _change(
    name: str, old: ByProcess, new: ByProcess, limit: float, clock: str | None, any_gone: bool
) -> _JudgedChange:
    was_broken, is_broken = (
        next((each.broken for runs in side.values() for each in runs if each.broken), None)
        for side in (old, new)
    )
    # A sweep's point that fails for all candidates gets a new name, while its old names are gone.
    if is_broken and not was_broken and (old or any_gone):
        return _JudgedChange(Change(name, Status.REGRESSED, f"newly broken: {is_broken}"))
    failed_before, fails = (
        next((each.failure for runs in side.values() for each in runs if each.failure), None)
        for side in (old, new)
    )
    if fails and old and not failed_before:
        return _JudgedChange(Change(name, Status.REGRESSED, f"newly failing: {fails}"))
    if was_broken and new:
        note = f"broken in the old results: {was_broken}"
        return _JudgedChange(Change(name, Status.INCONCLUSIVE, note))
    if not old or not new:
        note = f"only in the {'old' if old else 'new'} results"
        return _JudgedChange(Change(name, Status.MISSING, note))
    everything = [each for side in (old, new) for runs in side.values() for each in runs]
    usual = {benchmark.usual_clock for benchmark in everything}
    clock = clock or (usual.pop() if len(usual) == 1 else "wall")
    machines = [by_machine(side, clock) for side in (old, new)]
    if not (shared := [machine for machine in machines[1] if machine in machines[0]]):
        note = " against ".join(", ".join(side) for side in machines)
        return _JudgedChange(Change(name, Status.OTHER_HARDWARE, note))
    sides = [side[shared[0]] for side in machines]
    if any(clock not in each.clocks for side in sides for runs in side for each in runs):
        note = f"{clock} time was not measured in every run"
        return _JudgedChange(Change(name, Status.INCONCLUSIVE, note), lacks_clock=True)
    if all(each.with_stalls for side in sides for runs in side for each in runs):
        return _judge_on_all_steps(name, sides[0], sides[1], limit)
    return _judge(name, clock, sides[0], sides[1], limit)


def _judge_on_all_steps(name: str, old: Processes, new: Processes, limit: float) -> _JudgedChange:
    whole = [[list(map(_on_all_steps, runs)) for runs in side] for side in (old, new)]
    judged, steady = (
        _judge(name, "wall", whole[0], whole[1], limit),
        _judge(name, "wall", old, new, limit).row,
    )
    if (judged.row.ratio or 1) <= limit * (steady.ratio or 1) or not (steady.old and steady.new):
        return judged
    typical = f"{duration(steady.old)} to {duration(steady.new)}"
    note = f"stalls add to it: a typical step went from {typical}"
    return judged._replace(row=replace(judged.row, note=note))


def _judge(name: str, clock: str, old: Processes, new: Processes, limit: float) -> _JudgedChange:
    before, after = (
        [median(each.clocks[clock].median for each in runs) for runs in side] for side in (old, new)
    )
    row = Change(name, Status.INCONCLUSIVE, "", clock, median(before), median(after))
    row = replace(row, old_processes=len(before), new_processes=len(after))
    paces = None if clock == "device" else _host_paces(old, new)
    host = median(paces[1]) / median(paces[0]) if paces else 1.0
    note = ""
    if max(host, 1 / host) > limit:
        note = f"the host's speed changed: a fixed loop took {ratio_text(host)} as long"

    # The lowest and the highest ratio that the runs' own confidence intervals allow.
    olds, news = ([each.clocks[clock] for runs in side for each in runs] for side in (old, new))
    low = min(time.low for time in news) / max(max(time.high, time.median) for time in olds)
    high = max(time.high for time in news) / min(time.low or time.median for time in olds)
    clear = max(limit, _CLEAR_RATIO if old[0][0].repeated else _CLEAR_RATIO_IF_ONCE)
    status = Status.INCONCLUSIVE
    if low / max(1, host) > clear:
        status = Status.REGRESSED
    elif high / min(1, host) < 1 / clear:
        status = Status.IMPROVED

    p_value = None
    if len(before) + len(after) < _FEWEST_FOR_A_TEST:
        ratio = median(after) / median(before)
        within = max(ratio, 1 / ratio) <= limit
        advice = "there are too few processes to rule out noise; give each side several runs"
    else:
        change = _difference(before, after, paces)
        p_value, margin = change.chance_of(abs(change.value)), change.margin(0.05)
        ratio, low, high = (
            math.exp(min(max(change.value + offset, -_LARGEST_LOG), _LARGEST_LOG))
            for offset in (0, -margin, margin)
        )
        within, advice = (
            1 / limit < low and high < limit,
            "its interval includes the limit; repeat with more processes to decide",
        )
        if low > limit or high < 1 / limit:
            advice = (
                "its interval is clear of the limit, while the gate allows only 1% false alarms "
            )
            advice += "over all benchmarks together; repeat with more processes"
        note += ", and the change is corrected for that" if note else ""
    if status == Status.INCONCLUSIVE and within:
        status = Status.UNCHANGED
    row = replace(row, status=status, note=note, ratio=ratio, low=low, high=high)
    return _JudgedChange(row, p_value, advice)


def _host_paces(old: Processes, new: Processes) -> list[list[float]] | None:
    """Each process's time for a fixed loop, as a shared or virtual core can halve its speed."""
    if not all(each.host_pace for side in (old, new) for runs in side for each in runs):
        return None
    return [[median(each.host_pace or 0 for each in runs) for runs in side] for side in (old, new)]


def _difference(old: list[float], new: list[float], paces: list[list[float]] | None) -> Difference:
    if paces is None:
        return difference([math.log(time) for time in old], [math.log(time) for time in new])
    before, after = (
        [(math.log(pace), math.log(time)) for pace, time in zip(*side, strict=True)]
        for side in zip(paces, (old, new), strict=True)
    )
    return adjusted_difference(before, after)
