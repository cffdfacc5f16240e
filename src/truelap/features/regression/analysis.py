"""Whether saved benchmarks have regressed. The process is the unit of evidence.

Samples within a process share its memory layout, its core and its moment. Treating them as
independent calls most identical runs different.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from truelap.core.stats.groups import Difference, adjusted_difference, difference, holm
from truelap.core.units import ratio_text
from truelap.features.regression.result import STATUSES, Change, Diff
from truelap.results.base import Result
from truelap.results.benchmarks import Benchmark, benchmarks_in

_FALSE_ALARMS = 0.01
# Two processes of the same code seldom differ by this much.
_CLEAR, _CLEAR_IF_ONCE = 1.25, 3.0
_FEWEST_FOR_A_TEST = 4
_LARGEST_LOG = 50
_MORE_PROCESSES = "more processes would tell"

Files = Mapping[str, Sequence[Result]]
"""The results in each file, by its name."""
_Runs = dict[str, list[Benchmark]]
"""One benchmark's results, by process."""
_Side = list[list[Benchmark]]
"""The same without names, on one kind of hardware."""


def diff(old: Files, new: Files, fail_above: float, clock: str | None = None) -> Diff:
    before, after = by_name(old), by_name(new)
    if not before.keys() & after.keys():
        raise ValueError(
            f"the two sides have no benchmark in common: the old one has {_some(before)}, "
            f"and the new one {_some(after)}"
        )
    lost_some = bool(before.keys() - after.keys())
    judged = [
        _change(name, before.get(name, {}), after.get(name, {}), 1 + fail_above, clock, lost_some)
        for name in before | after
    ]
    tested = [i for i, (_, chance) in enumerate(judged) if chance is not None]
    rows = [row for row, _ in judged]
    for i, stands in zip(
        tested, holm([judged[i][1] or 0 for i in tested], _FALSE_ALARMS), strict=True
    ):
        ratio = rows[i].ratio or 1
        if stands and max(ratio, 1 / ratio) > 1 + fail_above:
            note = rows[i].note.removesuffix(_MORE_PROCESSES).removesuffix("; ")
            rows[i] = replace(rows[i], status="regressed" if ratio > 1 else "improved", note=note)
    if clock and all(row.note == _unmeasured(clock) for row in rows if row.status != "missing"):
        raise ValueError(f"no benchmark has {clock} time on both sides")
    rows.sort(key=lambda row: STATUSES.index(row.status))
    return Diff(name="diff", rows=tuple(rows), fail_above=fail_above)


def by_name(files: Files) -> dict[str, _Runs]:
    found: defaultdict[str, _Runs] = defaultdict(dict)
    for file, results in files.items():
        seen: dict[tuple[str, str], Benchmark] = {}
        for benchmark in (each for result in results for each in benchmarks_in(result)):
            # A result that does not name its process shares one with the rest of its file.
            process = benchmark.process or file
            if seen.setdefault((benchmark.name, process), benchmark) != benchmark:
                raise ValueError(
                    f"{file} has two results named {benchmark.name!r} from one process; "
                    "give each its own name"
                )
            found[benchmark.name].setdefault(process, []).append(benchmark)
    return dict(found)


def _unmeasured(clock: str) -> str:
    return f"{clock} time was not measured in every run"


def _some(names: Mapping[str, object]) -> str:
    shown = ", ".join(map(repr, list(names)[:3]))
    return (f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown) or "none"


def _change(
    name: str, old: _Runs, new: _Runs, limit: float, clock: str | None, lost_some: bool
) -> tuple[Change, float | None]:
    """With the chance that noise between processes made it, where they are enough to tell."""
    was_broken, is_broken = (
        next((each.broken for runs in side.values() for each in runs if each.broken), None)
        for side in (old, new)
    )
    # A sweep's point that fails as a whole has a name of its own, without a candidate's.
    if is_broken and not was_broken and (old or lost_some):
        return Change(name, "regressed", f"newly broken: {is_broken}"), None
    if was_broken and new:
        return Change(name, "inconclusive", f"broken in the old results: {was_broken}"), None
    if not old or not new:
        return Change(name, "missing", f"only in the {'old' if old else 'new'} results"), None
    everything = [each for side in (old, new) for runs in side.values() for each in runs]
    usual = {benchmark.usual_clock for benchmark in everything}
    clock = clock or (usual.pop() if len(usual) == 1 else "wall")
    machines = [by_machine(side, clock) for side in (old, new)]
    if not (shared := [machine for machine in machines[1] if machine in machines[0]]):
        note = " against ".join(", ".join(side) for side in machines)
        return Change(name, "other-hardware", note), None
    sides = [side[shared[0]] for side in machines]
    if any(clock not in each.clocks for side in sides for runs in side for each in runs):
        return Change(name, "inconclusive", _unmeasured(clock)), None

    return _judge(name, clock, sides[0], sides[1], limit)


def _judge(
    name: str, clock: str, old: _Side, new: _Side, limit: float
) -> tuple[Change, float | None]:
    before, after = (
        [median(each.clocks[clock].median for each in runs) for runs in side] for side in (old, new)
    )
    row = Change(name, "inconclusive", "", clock, median(before), median(after))
    row = replace(row, old_processes=len(before), new_processes=len(after))
    paces = None if clock == "device" else _host_paces(old, new)
    host = median(paces[1]) / median(paces[0]) if paces else 1.0
    notes = [f"the host itself took {ratio_text(host)} as long"] * (max(host, 1 / host) > limit)

    # The most and the least that the intervals within the runs allow.
    olds, news = ([each.clocks[clock] for runs in side for each in runs] for side in (old, new))
    low = min(time.low for time in news) / max(max(time.high, time.median) for time in olds)
    high = max(time.high for time in news) / min(time.low or time.median for time in olds)
    status, clear = "inconclusive", max(limit, _CLEAR if old[0][0].repeated else _CLEAR_IF_ONCE)
    if low / max(1, host) > clear:
        status = "regressed"
    elif high / min(1, host) < 1 / clear:
        status = "improved"

    chance = None
    if len(before) + len(after) < _FEWEST_FOR_A_TEST:
        ratio = median(after) / median(before)
        within = max(ratio, 1 / ratio) <= limit
        advice = (
            f"advisory: {'slower' if ratio > 1 else 'faster'}, but one process can be by chance"
        )
    else:
        change = _difference(before, after, paces)
        chance, margin = change.chance_of(abs(change.value)), change.margin(0.05)
        ratio, low, high = (
            math.exp(min(max(change.value + offset, -_LARGEST_LOG), _LARGEST_LOG))
            for offset in (0, -margin, margin)
        )
        within, advice = 1 / limit < low and high < limit, _MORE_PROCESSES
        notes = [f"{note}, which is allowed for" for note in notes]
    if status == "inconclusive" and within:
        status = "unchanged"
    note = "; ".join([*notes, *[advice] * (status == "inconclusive")])
    return replace(row, status=status, note=note, ratio=ratio, low=low, high=high), chance


def _host_paces(old: _Side, new: _Side) -> list[list[float]] | None:
    """For each process of each side. A shared or virtual core can halve its speed for seconds."""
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


def by_machine(runs: _Runs, clock: str) -> dict[str, _Side]:
    """Processes by their hardware. The host's clocks depend on the CPU as well as the GPU."""
    machines = defaultdict(list)
    for results in runs.values():
        first = results[0]
        parts = [first.hardware] if clock == "device" else [first.hardware, first.cpu]
        machines[" with ".join(dict.fromkeys(parts))].append(results)
    return machines
