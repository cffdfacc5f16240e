"""The view of a job's ranks. It is one screen, however many there are."""

from collections import Counter
from collections.abc import Hashable, Iterator
from statistics import fmean

from truelap.core.units import duration, number, percent, plural
from truelap.features.distributed.job import charts
from truelap.features.distributed.job.result import Job, Member
from truelap.render.blocks import Block, Charts, Facts, Report, Row, Table
from truelap.render.spreadsheet import clock_record
from truelap.results import findings
from truelap.results.base import Benchmark, Result, View
from truelap.results.benchmarks import benchmark_of
from truelap.results.findings import listed
from truelap.results.verdicts import Bound

_MOST_ROWS = 8  # ranks; of more, the table shows the slowest, the quickest and a mean of the rest
_EXPORTED = ("compute", "communication", "waiting", "process_start", "group_setup", "first_step")
_SHOWN = ("data", "forward", "backward")
_WORTH_NAMING = 0.1  # of a step; less waiting or communication is left out of the conclusion


def report(job: Job) -> Report:
    nodes = len({member.node for member in job.members})
    where = plural(job.ranks, "rank") + (f" on {plural(nodes, 'node')}" if nodes > 1 else "")
    setting = ", ".join(filter(None, (job.hardware, where)))
    return Report(job.name, setting, conclusion(job), _blocks(job, nodes))


def _blocks(job: Job, nodes: int) -> Iterator[Block]:
    yield Charts(charts.of_job(job))
    phases = [phase for phase in _SHOWN if any(m.phases.get(phase) for m in job.members)]
    groups = [[member] for member in job.members]
    if len(groups) > _MOST_ROWS:
        few, members = _MOST_ROWS // 2 - 1, sorted(job.members, key=lambda member: -member.own)
        groups = [*([m] for m in members[:few]), members[few:-few], *([m] for m in members[-few:])]
    header = ["count", "lap" if job.lap else "step", "own", "blocked", *phases]
    yield Table("Ranks", [_row(group, phases, nodes) for group in groups], header)
    yield Facts(list(_facts(job)))


def _row(members: list[Member], phases: list[str], nodes: int) -> Row:
    first = members[0]
    name = f"{first.rank}" + (f" (node {first.node})" if nodes > 1 else "")
    times = [(m.latency, m.own, m.blocked, *(m.phases.get(p, 0) for p in phases)) for m in members]
    means = (duration(fmean(column)) for column in zip(*times, strict=True))
    steps = number(min(member.steps for member in members))
    return Row(name if len(members) == 1 else f"{len(members):,} others", [steps, *means])


def _facts(job: Job) -> Iterator[tuple[str, str]]:
    if job.lap:
        yield "timed", f"the lap {job.lap!r}, without its first pass"
    if job.samples and not job.communicates and all(m.latency for m in job.members):
        together = sum(job.samples / job.ranks / member.latency for member in job.members)
        yield "together", f"{number(round(together, 0))} samples/s"
    elif job.latency and job.latency.mean and job.communicates:
        rate = (
            f"; {number(round(job.samples / job.latency.mean, 0))} samples/s" if job.samples else ""
        )
        parts = f"{duration(job.compute)} own work, {duration(job.communication)} communication"
        parts += f", {duration(job.waiting)} waiting for slower ranks"
        yield "job", f"{duration(job.latency.mean)}: {parts}{rate}"
    verdicts = Counter(member.verdict for member in job.members if member.verdict != Bound.UNKNOWN)
    if verdicts:
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common(3))
        yield "by rank", f"{counts}; `truelap report --rank N` shows one rank"
    names = "process", "group set-up", "first lap" if job.lap else "first step"
    starts = zip(names, (job.process_start, job.group_setup, job.first_step), strict=True)
    if known := [f"{name} {duration(time)}" for name, time in starts if time is not None]:
        yield "start-up", ", ".join(known)
    if job.ended:
        yield "ended", job.ended


def conclusion(job: Job) -> str:
    if job.failed:
        return f"The job failed at {listed(job.failed)}."
    if not job.latency or not (step := job.latency.mean):
        return "No steps were seen on any rank."
    takes = f"A {'lap' if job.lap else 'step'} takes {duration(step)}"
    if not job.communicates:
        quickest = duration(min(job.latencies.values(), default=step))
        return (
            f"{takes} at most and {quickest} at least; no rank waits, as they do not communicate."
        )
    if job.straggler is not None:
        phase = f", which is slow in {job.straggler_phase}" if job.straggler_phase else ""
        return f"{takes}, and the job is held up by rank {job.straggler}{phase}."
    if findings.ranks_disagree.among(job.findings):
        return "These ranks' steps differ so much that they do not seem to be one job."
    if job.waiting > _WORTH_NAMING * step:
        share = percent(job.waiting / step)
        return f"{takes}, {share} of it waiting, though not always for the same rank."
    judged = "no rank that reported is a straggler" if job.missing else "no rank is a straggler"
    if not job.straggler_sought:
        judged = "there were too few ranks or steps to find a straggler"
    if job.communication > _WORTH_NAMING * step:
        return f"{takes}, {percent(job.communication / step)} of it communication; {judged}."
    return f"{takes}; {judged}."


def job_records(job: Job) -> Iterator[dict[str, object]]:
    shared = {"hardware": job.hardware, "ranks": job.ranks}
    times = {f"{key}_s": getattr(job, key) for key in _EXPORTED}
    yield clock_record("job", job.latency) | shared | times | {"straggler": job.straggler}
    for member in job.members:
        own = {"rank": member.rank, "samples": member.steps, "blocked_s": member.blocked}
        yield {"clock": "rank", "mean_s": member.latency, **shared, **own}


def as_benchmark(job: Job, within: Result) -> Benchmark:
    name = f"{within.name} ({plural(job.ranks, 'rank')})"
    broken = None if job.latency and job.ok else "the job failed"
    return benchmark_of(
        within,
        name,
        job.hardware,
        {"wall": job.latency},
        broken=broken,
        with_stalls=job.with_stalls,
    )


def _summary_of(job: Job) -> Hashable:
    """The job whose ranks this result sums up, unless only one of its ranks is known."""
    return (job.token, job.ranks) if len(job.missing) + 1 < job.ranks else ()


VIEW = View(report, job_records, lambda job: [as_benchmark(job, job)], summary_of=_summary_of)
