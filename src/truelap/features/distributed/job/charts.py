"""The pictures of a job: where its step goes, and a heat map of its ranks."""

import math
from collections.abc import Iterator, Mapping, Sequence

from truelap.core.units import duration, plural
from truelap.features.distributed.job.result import Job
from truelap.render.blocks import Piece, Row, Table, stacked
from truelap.render.plots import Axis, Colour

_PARTS = {"own work": Colour.BLUE, "communication": Colour.RED}
_PARTS["waiting for slower ranks"] = Colour.ORANGE
_MOST_CELLS = 128  # across the heat map; narrower ones cannot be seen on a phone
MOST_NAMED = 8  # ranks that each get a tick; more would overlap
_LEAST_CONTRAST = 0.1  # of a step, so that noise does not look like a straggler
_FAINTEST = 0.1  # opacity of the quickest rank's cell


def of_job(job: Job) -> Iterator[Table]:
    yield steps("Where the job's step goes", [job] if job.latency else [])
    yield from heat_map(job, "The ranks")


def steps(title: str, jobs: Sequence[Job]) -> Table:
    rows = []
    for job in jobs:
        times = dict(zip(_PARTS, (job.compute, job.communication, job.waiting), strict=True))
        total = duration(sum(times.values()))
        rows.append(Row(plural(job.ranks, "rank"), [total], pieces=stacked(times, _PARTS)))
    return Table(title, rows, legend=_PARTS)


def heat_map(job: Job, title: str) -> Iterator[Table]:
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
    lanes = []
    for name, times in rows.items():
        colour = Colour.PURPLE if name == "blocked" else Colour.RED
        cells = _cells(dict(zip(ranks, times, strict=True)), full, colour)
        lanes.append(Row(name, [f"{duration(min(times))} to {duration(max(times))}"], pieces=cells))
    caption = f"Deeper colour means longer than on the quickest rank, by up to {duration(full)}."
    caption += " Phases are the host's time." if members[0].phases else ""
    caption += " A cell is the slowest of several ranks." if len(ranks) > _MOST_CELLS else ""
    ticks = {float(rank): str(rank) for rank in ranks if len(ranks) <= MOST_NAMED}
    yield Table(title, lanes, (), Axis("rank", "#", from_zero=False, ticks=ticks), caption)


def _cells(times: Mapping[int, float], full: float, colour: str) -> Sequence[Piece]:
    ranks, least = sorted(times), min(times.values())
    size, cells = math.ceil(len(ranks) / _MOST_CELLS), []
    for some in (ranks[at : at + size] for at in range(0, len(ranks), size)):
        rank = max(some, key=times.__getitem__)
        strength = _FAINTEST + (1 - _FAINTEST) * (times[rank] - least) / (full or 1)
        note = f"rank {rank}: {duration(times[rank])}"
        cells.append(Piece(some[0] - 0.49, some[-1] + 0.49, colour, note, strength))
    return cells
