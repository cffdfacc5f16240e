"""The figures of a job, and of `truelap scale`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from truelap.core.units import duration, plural
from truelap.features.distributed.job import view as job_report
from truelap.features.distributed.job.result import Job, Scaling
from truelap.features.distributed.scaling import view as scaling_report
from truelap.render.blocks import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    Axis,
    Block,
    Dot,
    Lane,
    Lanes,
    Piece,
    Plot,
    Series,
    stacked,
)

_PARTS = {"own work": BLUE, "communication": RED, "waiting for slower ranks": ORANGE}
_MOST_CELLS, _MOST_NAMED = 128, 8
_LEAST_CONTRAST = 0.1  # of a step, so that noise does not look like a straggler
_FAINTEST = 0.1


def of_job(job: Job) -> Iterator[Block]:
    if job.latency:
        yield Lanes("Where the job's step goes", Axis(), [_step(job)], legend=_PARTS)
    yield from _heat_map(job, "The ranks")
    yield replace(job_report.grid(job), title="By rank", setting="")


def _step(job: Job) -> Lane:
    times = dict(zip(_PARTS, (job.compute, job.communication, job.waiting), strict=True))
    return Lane(plural(job.ranks, "rank"), duration(sum(times.values())), stacked(times, _PARTS))


def _heat_map(job: Job, title: str) -> Iterator[Lanes]:
    if len(members := job.members) < 2:
        return
    rows = {"own work": [member.own for member in members]}
    for phase in (phase for phase in members[0].phases if phase != "communication"):
        rows[phase] = [member.phases.get(phase, 0.0) for member in members]
    rows = {name: times for name, times in rows.items() if any(times)}
    rows["blocked"] = [member.blocked for member in members]
    step = max(member.latency for member in members)
    full = max(_LEAST_CONTRAST * step, *(max(times) - min(times) for times in rows.values()))
    ranks = [member.rank for member in members]
    lanes = [
        Lane(
            name,
            f"{duration(min(times))} to {duration(max(times))}",
            _cells(
                dict(zip(ranks, times, strict=True)), full, PURPLE if name == "blocked" else RED
            ),
        )
        for name, times in rows.items()
    ]
    caption = f"Deeper colour is longer than in the quickest rank, the deepest by {duration(full)}."
    caption += " Phases are the host's time." * bool(members[0].phases)
    caption += " A cell is the slowest of several ranks." * (len(ranks) > _MOST_CELLS)
    ticks = {float(rank): str(rank) for rank in ranks if len(ranks) <= _MOST_NAMED}
    yield Lanes(title, Axis("rank", "#", from_zero=False, ticks=ticks), lanes, caption)


def _cells(times: Mapping[int, float], full: float, colour: str) -> Sequence[Piece]:
    ranks, least = sorted(times), min(times.values())
    size, cells = math.ceil(len(ranks) / _MOST_CELLS), []
    for some in (ranks[at : at + size] for at in range(0, len(ranks), size)):
        rank = max(some, key=times.__getitem__)
        strength = _FAINTEST + (1 - _FAINTEST) * (times[rank] - least) / (full or 1)
        note = f"rank {rank}: {duration(times[rank])}"
        cells.append(Piece(some[0] - 0.49, some[-1] + 0.49, colour, note, strength))
    return cells


def of_scaling(scaling: Scaling) -> Iterator[Block]:
    if measured := [size for size in scaling.rows if size.speedup and size.ranks > 0]:
        yield _against_the_ideal(scaling, measured[0].ranks)
        steps = [_step(size.job) for size in measured]
        yield Lanes("Where a step goes at each size", Axis(), steps, legend=_PARTS)
        largest = measured[-1]
        yield from _heat_map(largest.job, f"The ranks, at {largest.ranks}")
    yield scaling_report.sizes(scaling)


def _against_the_ideal(scaling: Scaling, base: int) -> Plot:
    found = [
        Dot(size.ranks, size.speedup, note=f"{size.speedup:.2f}x")
        for size in scaling.rows
        if size.speedup
    ]
    guessed = [Dot(each.ranks, each.speedup) for each in scaling.projections]
    counts = sorted({dot.x for dot in (*found, *guessed)})
    series = [
        Series("ideal", [Dot(ranks, ranks / base) for ranks in counts], GREY, "guide"),
        Series("projected, not measured", guessed, ORANGE, "rings"),
        Series("measured", found, GREEN),
    ]
    ticks = {ranks: f"{ranks:.0f}" for ranks in counts if len(counts) <= _MOST_NAMED}
    x = Axis("ranks", "#", "either", from_zero=False, ticks=ticks)
    return Plot("Speed-up against the ideal", x, Axis(unit="x", scale="either"), series, wide=True)
