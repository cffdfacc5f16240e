"""What a process's journal says about it as one rank of a job."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truelap.core.stats.series import INTERVAL_BATCHES, regrouped
from truelap.features.training.result import Progress, Rank, Timed
from truelap.features.training.steady import RECURRING, Sorted, count, estimate_of, total_time
from truelap.introspect.source_lines import describe
from truelap.results.base import estimate
from truelap.system.rank_identity import token
from truelap.watching.journal import BLOCKED, COMMUNICATION, PACED, Beat, Row
from truelap.watching.outliers import host_time, length

STEPS = ""
"""The key of the steps among a rank's laps."""
_ALIGNED_STEPS = 128


def timed_steps(rows: Sequence[Row], found: Sorted, exposed: float) -> Timed:
    """`exposed` is what a trace saw of communication on streams of its own, as FSDP's is."""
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


def _blocked(row: Row) -> float:
    return max(row.sums[COMMUNICATION] / row.steps, row.sums[BLOCKED] / (row.sums[PACED] or 1))


def timed_lap(rows: Sequence[Row]) -> Timed:
    def whole(row: Row) -> float:
        return max(length(row.sums, row.steps), host_time(row.sums, row.steps))

    steady = rows[1:] or rows
    return _timed(steady, list(map(whole, steady)), whole(rows[0]), 0.0)


def _timed(rows: Sequence[Row], lengths: list[float], first: float, exposed: float) -> Timed:
    counts = [row.steps for row in rows]
    blocked = list(map(_blocked, rows))
    if estimate_of(rows, blocked).mean < exposed / 2:
        blocked = [exposed] * len(rows)
    own = [max(0.0, whole - part) for whole, part in zip(lengths, blocked, strict=True)]
    # Means, so that a rank which is slow only every few steps shows.
    stretches = regrouped(own, counts, max(1, count(rows) // INTERVAL_BATCHES))
    return Timed(
        count=count(rows),
        mean=estimate_of(rows, lengths).mean,
        own=estimate(stretches),
        blocked=estimate_of(
            rows, [whole - part for whole, part in zip(lengths, own, strict=True)]
        ).mean,
        first=first,
        blocked_by_step={
            str(row.first): round(time, 7)
            for row, time in zip(rows, blocked, strict=True)
            if row.steps == 1 and row.first < _ALIGNED_STEPS
        },
    )


def rank_of(facts: dict[str, Any], timed: dict[str, Timed]) -> Rank | None:
    beat: Beat | None = facts.get("beat")
    if not (identity := facts.get("rank") or (beat and beat.identity)):
        return None
    set_up = facts.get("group set-up")
    ready = facts.get("first step at" if STEPS in timed else "first lap at")
    before = facts.get("group at", 0) <= (ready or 0)
    return Rank(
        number=identity.rank,
        size=identity.size,
        job=identity.job,
        node=identity.node,
        card=token(facts["card"]) if "card" in facts else None,
        cpus=tuple(facts.get("cpus", ())),
        cores=facts.get("cores"),
        threads=facts.get("threads"),
        timed=timed,
        process_start=max(0.0, ready - facts["started at"] - before * (set_up or 0))
        if ready and "started at" in facts
        else None,
        group_setup=set_up,
        status=0 if facts.get("stopped") else facts.get("status"),
        lost_peer=facts.get("lost peer"),
        progress=beat and _progress(beat),
    )


def _progress(beat: Beat) -> Progress:
    line = beat.place and describe(*beat.place.line)
    if beat.place and beat.place.inner:
        line = f"{line}, in {describe(*beat.place.inner)}"
    return Progress(beat.collectives, beat.steps, beat.communicating, beat.stalled, line or None)
