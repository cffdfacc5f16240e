"""The report of `methods`."""

from collections.abc import Iterator
from itertools import groupby

from truelap.core.units import duration
from truelap.features.timers.result import Methods
from truelap.features.timing import view as timing_report
from truelap.render.layout import label, printable, wrap


def title(methods: Methods) -> tuple[str, str]:
    return methods.name, methods.timing.hardware


def lines(methods: Methods) -> Iterator[str]:
    for timer, group in groupby(methods.rows, key=lambda row: row.timer):
        rows = list(group)
        if len({row.note for row in rows}) == 1 and not any(row.time for row in rows):
            yield from wrap(label(timer), f"not measured: {rows[0].note}", indent=4)
            continue
        yield f"  {printable(timer)}"
        for row in rows:
            time = duration(row.time.median) if row.time else "-"
            note = row.note if row.time else f"not measured: {row.note}"
            yield from wrap(f"    {printable(row.variant):<20}{time:>8}  ", note)
    yield from wrap(label("fixed cost"), _fixed_cost(methods))


def conclusion(methods: Methods) -> str:
    return timing_report.conclusion(methods.timing)


def _fixed_cost(methods: Methods) -> str:
    if methods.per_call is None or not methods.loops:
        return "not measured: the loops' times do not grow with their length"
    lengths = list(methods.loops)
    fitted = f"fitted over {lengths[0]} to {lengths[-1]} calls"
    if methods.fixed_cost is None:
        return f"lost in the noise, beside {duration(methods.per_call)} a call ({fitted})"
    return (
        f"a synchronised loop of n calls takes {duration(methods.fixed_cost)} + n x "
        f"{duration(methods.per_call)} ({fitted})"
    )
