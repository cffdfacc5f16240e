"""What a process's journal says about it as one rank of a job."""

import time
from collections.abc import Sequence
from dataclasses import replace
from operator import sub

from truelap.core.estimate import estimate
from truelap.core.stats.series import INTERVAL_BATCHES, regrouped
from truelap.features.training.result import RECURRING, STEPS_KEY, LastSeen, Rank, Timed
from truelap.features.training.steady import SortedSteps, count, mean_over_steps, total_time
from truelap.introspect.source_lines import describe
from truelap.system.rank_identity import token
from truelap.watching.journal import BLOCKED, COMMUNICATION, GPU_TIMED, ProcessFacts, StepSums
from truelap.watching.outliers import host_time, length

_ALIGNED_STEPS = 128  # early steps whose blocked time is saved singly, to compare ranks by step


def timed_steps(rows: Sequence[StepSums], found: SortedSteps, exposed: float) -> Timed:
    """A rank's step times. `exposed` is communication traced on other streams, such as FSDP's."""
    lengths = [length(row.sums, row.steps) for row in rows]
    timed = _timed(rows, lengths, length(found.steps[0].sums), exposed)
    extra = [row for name in RECURRING for row in found.apart.get(name, ())]
    steps = count([row for row in extra if row.kind == found.kind])
    blocked = sum(_blocked(row) * row.steps for row in extra)
    return replace(
        timed,
        duties=max(0.0, total_time(extra) - blocked - steps * timed.own.mean),
        held_up=max(0.0, blocked - steps * timed.blocked),
    )


def _blocked(row: StepSums) -> float:
    return max(row.sums[COMMUNICATION] / row.steps, row.sums[BLOCKED] / (row.sums[GPU_TIMED] or 1))


def timed_lap(rows: Sequence[StepSums]) -> Timed:
    def whole(row: StepSums) -> float:
        return max(length(row.sums, row.steps), host_time(row.sums, row.steps))

    steady = rows[1:] or rows
    return _timed(steady, list(map(whole, steady)), whole(rows[0]), 0.0)


def _timed(rows: Sequence[StepSums], lengths: list[float], first: float, exposed: float) -> Timed:
    counts = [row.steps for row in rows]
    blocked = list(map(_blocked, rows))
    if mean_over_steps(rows, blocked) < exposed / 2:
        blocked = [exposed] * len(rows)
    own = [max(0.0, whole - part) for whole, part in zip(lengths, blocked, strict=True)]
    # Samples are means of many steps, so that a rank which is slow only now and then still shows.
    stretches = regrouped(own, counts, max(1, count(rows) // INTERVAL_BATCHES))
    return Timed(
        count=count(rows),
        mean=mean_over_steps(rows, lengths),
        own=estimate(stretches),
        blocked=mean_over_steps(rows, list(map(sub, lengths, own))),
        first=first,
        blocked_by_step={
            str(row.first): round(seconds, 7)
            for row, seconds in zip(rows, blocked, strict=True)
            if row.steps == 1 and row.first < _ALIGNED_STEPS
        },
    )


def rank_of(facts: ProcessFacts, timed: dict[str, Timed]) -> Rank | None:
    if not (identity := facts.rank or (facts.heartbeat and facts.heartbeat.identity)):
        return None
    ready = facts.first_step_at if STEPS_KEY in timed else facts.first_lap_at
    joining = (facts.group_setup or 0.0) if facts.group_ready_at <= ready else 0.0
    start = max(0.0, ready - facts.started_at - joining)
    return Rank(
        *identity,
        card=facts.gpu_uuid and token(facts.gpu_uuid),
        cpus=facts.cpus,
        cores=facts.cores,
        threads=facts.threads,
        timed=timed,
        process_start=start if ready and facts.started_at else None,
        group_setup=facts.group_setup,
        status=0 if facts.stopped else facts.status,
        lost_peer=facts.lost_peer,
        progress=_last_seen(facts),
        in_group=(facts.group_ready_at + facts.epoch, time.time()) if facts.epoch else (),
    )


def _last_seen(facts: ProcessFacts) -> LastSeen | None:
    if not (last := facts.heartbeat):
        return None
    line = last.place and describe(*last.place.line)
    if last.place and last.place.inner:
        line = f"{line}, in {describe(*last.place.inner)}"
    return LastSeen(last.collectives, last.steps, last.communicating, last.stalled, line or None)
