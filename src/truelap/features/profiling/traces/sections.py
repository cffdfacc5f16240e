"""The parts of a profile's report that only a saved trace has."""

from collections.abc import Iterator

from truelap.core.units import duration, number, percent
from truelap.features.profiling.result import Cost, Profile
from truelap.render.blocks import Row, Table
from truelap.render.spreadsheet import Record
from truelap.trace.cells import OTHER, PYTHON, UNKNOWN

_MOST_RANKS = 8  # rows; the result has all
_MOST_PLACES = 3  # in which the host was while the GPU was idle
_WORTH_A_LINE = 0.1  # share of the step in which the GPU is idle, and share of that for a place


def phases(profile: Profile) -> Table:
    """On a GPU, the first and the last column add up to the step."""
    costs = {name: cost for name, cost in profile.phases.items() if name != UNKNOWN}
    if costs.keys() <= {OTHER}:
        return Table("Phases", [])
    if profile.idle is None:
        rows = [
            Row(name, [duration(cost.host), percent(cost.host / (profile.total or 1))])
            for name, cost in costs.items()
        ]
        return Table("Phases", rows, ["host", "share"])
    rows = [Row(n, [*map(duration, (c.time, c.host, c.idle or 0))]) for n, c in costs.items()]
    idle = max(0.0, profile.idle - sum(cost.idle or 0 for cost in costs.values()))
    left = profile.phases.get(UNKNOWN, Cost()).time
    rows.append(Row(UNKNOWN, [duration(round(left, 9)), "", duration(round(idle, 9))]))
    return Table("Phases", rows, ["GPU", "host", "GPU idle"])


def ranks(profile: Profile) -> Table:
    """Those that are blocked least, since the others wait for them."""
    least = sorted(profile.ranks, key=lambda each: each.exposed)[:_MOST_RANKS]
    rows = [
        Row(
            f"{each.rank} (straggler)" if each.rank == profile.straggler else str(each.rank),
            [
                *map(duration, (each.step, max(0.0, each.total - each.exposed), each.exposed)),
                *(duration(each.waiting), number(each.last_at)),
            ],
        )
        for each in sorted(least, key=lambda each: each.rank)
    ]
    more = len(profile.ranks) - len(least)
    rows += [Row(f"{more:,} more")] if more else []
    return Table("Ranks", rows, ["step", "own work", "exposed", "waiting", "last at"])


def facts(profile: Profile) -> Iterator[tuple[str, str]]:
    if (idle := profile.idle) and idle > _WORTH_A_LINE * profile.usual_step:
        longest = sorted(profile.operators.items(), key=lambda row: -(row[1].idle or 0))
        places = [
            f"{'no operator' if name == PYTHON else name} for {duration(cost.idle)}"
            for name, cost in longest[:_MOST_PLACES]
            if cost.idle and cost.idle > _WORTH_A_LINE / 2 * idle
        ]
        if places and "host" not in profile.methods:
            yield "GPU idle", f"for {duration(idle)}, while the host is in {', '.join(places)}"
    if not (own := profile.communication):
        return
    text = f"{duration(own.exposed)} exposed, {duration(own.hidden)} hidden behind other work"
    if own.transfer is not None and own.waiting is not None:
        text += f"; {duration(own.transfer)} is transfer, and {duration(own.waiting)} is waiting"
        text += " for other ranks"
    yield "collectives", text
    if own.longest and own.longest.seconds:
        wait = f"{duration(own.longest.seconds)} for rank {own.longest.for_rank}"
        yield "worst wait", f'{wait}, at a collective in the phase "{own.longest.phase}"'


def rank_records(profile: Profile) -> Iterator[Record]:
    for each in profile.ranks:
        times = {f"{key}_s": getattr(each, key) for key in ("step", "exposed", "waiting")}
        yield {"table": "ranks", "row": str(each.rank), "mean_s": each.total} | times
