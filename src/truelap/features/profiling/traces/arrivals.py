"""Which rank arrives late at the collectives.

A collective ends on all its ranks together, so it is shortest on the rank that arrives last. That
time is the transfer, and the rest is waiting.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean, median

from truelap.core.estimate import estimate
from truelap.features.profiling.result import LongestWait, TracedRank
from truelap.features.profiling.traces.job_sums import RankSums, StepTotals
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.trace import stragglers
from truelap.trace.exported.traced_steps import Exchange

_END_TOGETHER = 5e-4  # seconds; the usual collective ends on two ranks within this

_Meeting = dict[int, Exchange]  # one collective, by rank


@dataclass(frozen=True)
class Arrivals:
    ranks: tuple[TracedRank, ...]
    steps: int  # that all ranks have
    transfer: float | None = None  # seconds a step, on the mean rank; None if none could be matched
    longest: LongestWait | None = None
    straggler: Finding | None = None


def arrivals_of(ranks: Mapping[int, RankSums]) -> Arrivals:
    first, *others = ranks.values()
    names = [name for name in first.steps if all(name in other.steps for other in others)]
    steps = [{number: rank.steps[name] for number, rank in ranks.items()} for name in names]
    meetings = [meeting for step in steps for meeting in _meetings(step)]
    _require_one_run(ranks, meetings)
    waiting, caused = defaultdict[int, float](float), defaultdict[int, float](float)
    transfer, last_at, waits = 0.0, Counter[int](), []
    for meeting in meetings:
        last = min(meeting, key=lambda number: meeting[number].seconds)
        for number, own in meeting.items():
            waiting[number] += (wait := (own.seconds - meeting[last].seconds) / len(steps))
            caused[last] += wait / (len(meeting) - 1)
        transfer += meeting[last].seconds * len(meeting) / len(ranks) / len(steps)
        last_at[last] += 1
        longest = max(meeting.values())
        waits.append((longest.seconds - meeting[last].seconds, last, longest.phase))
    rows = tuple(_row(n, ranks[n], waiting[n], last_at[n]) for n in sorted(ranks))
    if not meetings:
        return Arrivals(rows, len(steps))
    found = Arrivals(rows, len(steps), transfer, LongestWait(*max(waits)))
    length = fmean(totals.window.seconds for step in steps for totals in step.values())
    if not (blocked_least := _blocked_least(steps, length)):
        return found
    late, excess = blocked_least
    # Its transfers may only be quicker, or the others may wait for a rank whose file is missing.
    if caused[late] < excess / 2:
        return found
    times = {number: _own_times(rank) for number, rank in ranks.items()}
    phase, longer_by = stragglers.slow_phase(times.pop(late), list(times.values()))
    straggler = findings.straggler(
        rank=late,
        part=phase if longer_by > excess / 2 else None,
        line=None,
        excess=excess,
        share_of_step=min(1.0, excess / length),
        last_at=last_at[late],
        collectives=sum(late in meeting for meeting in meetings),
    )
    return replace(found, straggler=straggler)


def _meetings(step: Mapping[int, StepTotals]) -> Iterator[_Meeting]:
    """A group's collectives are matched in order, if all of its ranks have as many."""
    groups = defaultdict[str, dict[int, list[Exchange]]](dict)
    for number, totals in step.items():
        for group, own in totals.collectives.items():
            groups[group][number] = own
    for members in groups.values():
        if len(members) > 1 and len(set(map(len, members.values()))) == 1:
            for together in zip(*members.values(), strict=True):
                yield dict(zip(members, together, strict=True))


def _require_one_run(ranks: Mapping[int, RankSums], meetings: list[_Meeting]) -> None:
    """Ranks that ran at different times are of two runs, unless only their clocks differ."""
    spans = {
        number: (min(times), max(times))
        for number, rank in ranks.items()
        if (times := [s.began + t for s in rank.steps.values() if s.began for t in s.window.edges])
    }
    if not spans:
        return
    early, late = min(spans, key=lambda n: spans[n][1]), max(spans, key=lambda n: spans[n][0])
    if spans[late][0] - spans[early][1] <= stragglers.CLOCKS_DIFFER:
        return
    offsets = [m[late].end - m[early].end for m in meetings if late in m and early in m]
    usual = median(offsets) if len(offsets) > 2 else None
    if usual is None or median(abs(each - usual) for each in offsets) > _END_TOGETHER:
        raise ValueError(
            f"{ranks[early].file} ends before {ranks[late].file} begins, so they are from "
            "two runs; give one job's files"
        )


def _row(number: int, rank: RankSums, waiting: float, last_at: int) -> TracedRank:
    times = ((step.window.seconds, step.total, step.exposed) for step in rank.steps.values())
    step, total, exposed = map(fmean, zip(*times, strict=True))
    return TracedRank(number, step, total, exposed, waiting, last_at)


def _blocked_least(steps: list[dict[int, StepTotals]], length: float) -> tuple[int, float] | None:
    """As for a live job, only exposed communication blocks a rank.

    Ranks begin a trace at different moments, so over a few steps their lengths are not equal. All
    therefore get the same `length`, and differ only in how long they are blocked.
    """
    own = defaultdict[int, list[float]](list)
    for step in steps:
        usual = median(totals.exposed for totals in step.values())
        for number, totals in step.items():
            own[number].append(length + usual - totals.exposed)
    return stragglers.straggler({number: estimate(own[number]) for number in own}, length)


def _own_times(rank: RankSums) -> stragglers.OwnTimes:
    clocks = {False: rank.host, True: rank.device}
    return {
        (phase, on_gpu): seconds / len(rank.steps)
        for on_gpu, phases in clocks.items()
        for phase, seconds in phases.items()
    }
