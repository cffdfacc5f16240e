"""The report of a job's ranks. It is one screen, however many there are."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from truelap.core.units import duration, number, percent, plural
from truelap.features.distributed.job.diagnosis import listed
from truelap.features.distributed.job.result import Job, Member
from truelap.render.grid import Grid, Row

_MOST_ROWS = 8
_SHOWN = ("data", "forward", "backward")
_WORTH_NAMING = 0.1


def grid(job: Job) -> Grid:
    nodes = len({member.node for member in job.members})
    where = plural(job.ranks, "rank") + (f" on {plural(nodes, 'node')}" if nodes > 1 else "")
    phases = [phase for phase in _SHOWN if any(m.phases.get(phase) for m in job.members)]
    header = ["rank", "count", "lap" if job.lap else "step", "own", "blocked", *phases]
    members = sorted(job.members, key=lambda member: member.own, reverse=True)
    if len(members) > _MOST_ROWS:
        few = _MOST_ROWS // 2 - 1
        rows = [_row([member], phases, nodes) for member in (*members[:few], *members[-few:])]
        rows.insert(few, _row(members[few:-few], phases, nodes))
    else:
        rows = [_row([member], phases, nodes) for member in job.members]
    setting = ", ".join(filter(None, (job.hardware, where)))
    return Grid(job.name, setting, header, rows, list(_footer(job)))


def _row(members: list[Member], phases: list[str], nodes: int) -> Row:
    first = members[0]
    name = f"{first.rank}" + (f" (node {first.node})" if nodes > 1 else "")
    times = [(m.latency, m.own, m.blocked, *(m.phases.get(p, 0) for p in phases)) for m in members]
    means = (duration(fmean(column)) for column in zip(*times, strict=True))
    steps = number(min(member.steps for member in members))
    return Row([name if len(members) == 1 else f"{len(members):,} others", steps, *means])


def _footer(job: Job) -> Iterator[tuple[str, str]]:
    if job.lap:
        yield "timed", f"the lap {job.lap!r}, apart from its first pass"
    if job.latency and job.latency.mean:
        rate = f"; {number(round(job.samples / job.latency.mean))} samples/s" if job.samples else ""
        yield (
            "job",
            f"{duration(job.latency.mean)}: {duration(job.compute)} own work, "
            f"{duration(job.communication)} communication, {duration(job.waiting)} waiting for "
            f"slower ranks{rate}",
        )
    verdicts = Counter(member.verdict for member in job.members if member.verdict != "unknown")
    if verdicts:
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common(3))
        yield "by rank", f"{counts}; `truelap report --rank N` shows one"
    starts = {"process": job.process_start, "group": job.group_setup, "first": job.first_step}
    if known := [f"{name} {duration(time)}" for name, time in starts.items() if time is not None]:
        yield "start-up", ", ".join(known)
    if job.ended:
        yield "ended", job.ended


def conclusion(job: Job) -> str:
    if job.failed:
        return f"The job failed at {listed(job.failed)}."
    if not job.latency or not (step := job.latency.mean):
        return "No steps were seen on any rank."
    takes = f"A {'lap' if job.lap else 'step'} takes {duration(step)}"
    if job.straggler is not None:
        phase = f", which is slow in {job.straggler_phase}" if job.straggler_phase else ""
        return f"{takes}, and the job is held up by rank {job.straggler}{phase}."
    if any(finding.code == "ranks-disagree" for finding in job.findings):
        return "These ranks do not seem to be one job."
    if job.waiting > _WORTH_NAMING * step:
        share = percent(job.waiting / step)
        return f"{takes}, {share} of it waiting, though not always for the same rank."
    judged = "no rank straggles" if not job.missing else "none of the ranks seen straggles"
    if len(job.members) < 2 or min(member.steps for member in job.members) < 7:
        judged = "too little was seen to tell whether a rank straggles"
    if job.communication > _WORTH_NAMING * step:
        return f"{takes}, {percent(job.communication / step)} of it communication; {judged}."
    return f"{takes}; {judged}."
