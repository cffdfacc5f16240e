"""Merging the ranks of a job."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import NamedTuple

from truelap.core.estimate import Estimate, estimate
from truelap.features.distributed.job import diagnosis
from truelap.features.distributed.job.result import Job, Member
from truelap.features.training.all_steps import with_stalls
from truelap.features.training.result import RECURRING, STEPS_KEY, TRAINING_STEP, Rank, Run, Timed
from truelap.results import findings
from truelap.results.base import Result
from truelap.results.verdicts import Bound
from truelap.trace import stragglers

_FEWEST_STEPS = 5  # steady steps; fewer cannot tell a slow rank from noise
_DISAGREEING = 1.25  # slowest step over fastest; ranks that wait for each other cannot differ so
_WORTH_NAMING = 0.15  # of the run; a rank whose work outside steady steps costs this is a straggler


class _RankTimes(NamedTuple):
    run: Run
    rank: Rank
    timed: Timed


def with_jobs(results: Sequence[Result]) -> list[Result]:
    """The results, preceded by a `Job` for each set of ranks among them."""
    groups: defaultdict[tuple[str, int], dict[int, Run]] = defaultdict(dict)
    for result in results:
        if isinstance(result, Run) and result.rank and result.rank.size > 1:
            own = groups[result.rank.job, result.rank.size]
            if own.setdefault(result.rank.number, result) != result:
                twice = f"rank {result.rank.number} is there twice"
                raise ValueError(f"{twice}, from two runs; report one run at a time")
    rest = [r for r in results if not (isinstance(r, Job) and (r.token, r.ranks) in groups)]
    return [*(merge(list(own.values()), size) for (_, size), own in groups.items()), *rest]


def merge(runs: Sequence[Run], size: int, lap: str | None = None) -> Job:
    """Merge ranks by `lap`, or else by training steps, their longest lap or any steps."""
    if size > stragglers.LARGEST_JOB:
        raise ValueError(f"a job cannot have {size:,} ranks")
    stale = _from_earlier_runs([run.rank for run in runs if run.rank])
    runs = [run for run in runs if not (run.rank and run.rank.number in stale)]
    present = sorted(((run, run.rank) for run in runs if run.rank), key=lambda p: p[1].number)
    key = _default_key(present) if lap is None else lap
    parts = [_RankTimes(run, rank, rank.timed[key]) for run, rank in present if key in rank.timed]
    nodes = {node: i for i, node in enumerate(dict.fromkeys(rank.node for _, rank in present))}
    ranks = [rank for _, rank in present]
    step = max((part.timed.mean for part in parts), default=0.0)
    ended = next((run.ended for run in runs if run.ended and not run.hit_step_limit), None)
    failed, failure = diagnosis.failure(ranks, step, cut_short=bool(ended))
    missing = tuple(sorted(set(range(size)) - {rank.number for rank in ranks}))
    job = Job(
        name=runs[0].name if runs else "",
        environment=runs[0].environment if runs else {},
        hardware=", ".join(dict.fromkeys(part.run.hardware for part in parts)),
        token=ranks[0].job if ranks else "",
        ranks=size,
        members=tuple(_member(part, nodes[part.rank.node], key) for part in parts),
        missing=missing,
        failed=failed,
        lap=key or None,
        ended=ended,
        findings=(
            *failure,
            *(
                [findings.missing_ranks(ranks=list(missing), size=size, stale=stale)]
                if missing
                else []
            ),
            *diagnosis.about_sharing(ranks),
            *filter(None, (findings.slow_precision.among(run.findings) for run in runs[:1])),
            *diagnosis.about_causes(present),
        ),
    )
    if parts:
        return _with_times(job, parts, key)
    if failed or lap:
        return job
    no_steps = [f for run in runs[:1] for f in run.findings if f.code == findings.no_steps.code]
    return replace(job, findings=(*job.findings, *no_steps))


def _from_earlier_runs(ranks: Sequence[Rank]) -> list[int]:
    """The ranks that had ended before another joined the group. Two runs can have one token."""
    timed = [rank for rank in ranks if len(rank.in_group) == 2]
    last_to_join = max((rank.in_group[0] for rank in timed), default=0.0)
    return sorted(
        r.number for r in timed if r.in_group[1] < last_to_join - stragglers.CLOCKS_DIFFER
    )


def _default_key(present: Sequence[tuple[Run, Rank]]) -> str:
    totals: defaultdict[str, float] = defaultdict(float)
    for run, rank in present:
        if STEPS_KEY in rank.timed and run.unit == TRAINING_STEP:
            return STEPS_KEY
        for name, timed in rank.timed.items():
            # A lap that runs once is set-up, if any other repeats.
            totals[name] += timed.mean * timed.count * (1 if timed.count > 1 else 1e-9)
    return max((name for name in totals if name), key=totals.__getitem__, default=STEPS_KEY)


def _member(part: _RankTimes, node: int, key: str) -> Member:
    run, rank, timed = part
    steps = run.lap_counts.get(key, 0) if key else run.steps
    phases, verdict = ({}, Bound.UNKNOWN) if key else (run.phases, run.verdict)
    return Member(rank.number, node, steps, timed.mean, timed.blocked, phases, verdict)


def _with_times(job: Job, parts: Sequence[_RankTimes], key: str) -> Job:
    slowest = max(parts, key=lambda part: part.timed.mean)
    step = slowest.timed.mean
    compute = fmean(max(0.0, part.timed.mean - part.timed.blocked) for part in parts)
    communication = min(_least_blocked(parts), max(0.0, step - compute))
    sizes = [part.run.samples for part in parts if part.run.samples and not key]
    job = replace(
        job,
        latency=replace(_samples_of(slowest, key), mean=step),
        compute=compute,
        communication=communication,
        waiting=max(0.0, step - compute - communication),
        samples=fmean(sizes) * job.ranks if len(sizes) == len(parts) else None,
        steps_per_update=slowest.run.steps / slowest.run.updates if slowest.run.updates else None,
        straggler_sought=len(parts) > 1 and all(p.timed.count >= _FEWEST_STEPS for p in parts),
        process_start=_longest(part.rank.process_start for part in parts),
        group_setup=_longest(part.rank.group_setup for part in parts),
        first_step=_longest(part.timed.first for part in parts),
    )
    means = [part.timed.mean for part in parts]
    if not key:
        job = replace(job, with_stalls=with_stalls(slowest.run, job.latency))
    # Collectives that PyTorch makes in C++ are not seen, but they keep the steps equal.
    has_group = any(part.rank.group_setup is not None for part in parts)
    may_communicate = has_group and max(means) <= _DISAGREEING * min(means)
    if len(parts) > 1 and not (may_communicate or any(part.timed.blocked for part in parts)):
        return replace(job, communicates=False, compute=step, waiting=0.0, straggler_sought=False)
    lockstep = all(part.rank.group_setup is not None and part.timed.blocked for part in parts)
    if lockstep and not job.failed and max(means) > _DISAGREEING * min(means):
        finding = findings.ranks_disagree(fastest=min(means), slowest=step)
        return replace(job, findings=(*job.findings, finding))
    if found := _straggler(parts, step):
        part, excess = found
        others = [other.run for other in parts if other is not part]
        slowest_in, _ = stragglers.slow_phase(_own_times(part.run), [*map(_own_times, others)])
        phase = None if key else slowest_in
        line = _slow_line(part.run, others, phase, excess)
        share = min(1, excess / step)
        finding = findings.straggler(
            rank=part.rank.number, share_of_step=share, part=phase, line=line, excess=excess
        )
    elif found := _busy_elsewhere(parts, step):
        part, share = found
        recurring = (name for name in part.run.apart if name in RECURRING)
        phase = max(recurring, key=partial(part.run.excess, step=step), default=None)
        line = part.run.apart[phase].line if phase else None
        finding = findings.straggler(
            rank=part.rank.number, share_of_run=share, part=phase, line=line
        )
    else:
        return job
    job = replace(job, straggler=part.rank.number, straggler_phase=phase)
    return replace(job, findings=(*job.findings, finding))


def _least_blocked(parts: Sequence[_RankTimes]) -> float:
    """The blocked time of the rank that waits least: step by step, as that rank can change."""
    least = min(part.timed.blocked for part in parts)
    each = [part.timed.blocked_by_step for part in parts]
    if len(common := set(each[0]).intersection(*each[1:])) < _FEWEST_STEPS:
        return least
    return min(least, fmean(min(times[step] for times in each) for step in common))


def _busy_elsewhere(parts: Sequence[_RankTimes], step: float) -> tuple[_RankTimes, float] | None:
    """A rank that checkpoints or validates alone, with the share of the run that this takes."""
    last = max(parts, key=lambda part: part.timed.duties)
    if not (others := [part.timed for part in parts if part is not last]):
        return None
    excess = last.timed.duties - median(timed.duties for timed in others)
    excess = min(excess, median(timed.held_up for timed in others))
    share = excess / (step * last.run.steps + last.timed.duties) if excess > 0 else 0
    return (last, share) if share >= _WORTH_NAMING else None


def _slow_line(run: Run, others: Sequence[Run], phase: str | None, excess: float) -> str | None:
    """A line whose extra cost on this rank, over the other ranks, is most of the `excess`."""

    def cost(of: Run, place: str) -> float:
        return sum(line.time for line in of.lines if line.place == place)

    places = (line.place for line in run.lines if line.phase == phase and not line.waits)
    more = {place: cost(run, place) - median(cost(o, place) for o in others) for place in places}
    return next((place for place in more if more[place] > excess / 2), None)


def _samples_of(part: _RankTimes, key: str) -> Estimate:
    lap = part.run.whole_laps().get(key) if key else None
    if lap and len(lap.samples) > 1:
        return estimate(lap.samples[1:])
    return lap or part.run.step or estimate([part.timed.mean])


def _longest(times: Iterable[float | None]) -> float | None:
    return max((time for time in times if time is not None), default=None)


def _straggler(parts: Sequence[_RankTimes], step: float) -> tuple[_RankTimes, float] | None:
    found = stragglers.straggler({i: part.timed.own for i, part in enumerate(parts)}, step)
    if not found or parts[found[0]].timed.count < _FEWEST_STEPS:
        return None
    return parts[found[0]], found[1]


def _own_times(run: Run) -> stragglers.OwnTimes:
    waits, on_gpu = (run.device.waits, run.device.phases) if run.device else ({}, {})
    return {
        (phase, is_gpus): on_gpu.get(phase, 0.0) if is_gpus else seconds - waits.get(phase, 0.0)
        for phase, seconds in run.phases.items()
        for is_gpus in (False, True)
    }
