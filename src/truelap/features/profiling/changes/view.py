"""The view of `truelap diff` for two profiles."""

from collections.abc import Iterator

from truelap.core.units import duration, duration_or_dash, percent
from truelap.features.profiling.changes.result import ProfileDiff, Shift
from truelap.render.blocks import Block, Charts, Facts, Report, Row, Table, bar
from truelap.render.plots import MOST_BARS, Colour
from truelap.render.spreadsheet import Record
from truelap.render.text import shortened
from truelap.results.base import View, nothing

_MOST_ROWS = 6  # of each table, so that the report fits one screen
_LONGEST_NAME = 100  # characters; a kernel's name can have thousands
_DRIFT = 0.03  # a common change that is worth saying
_TABLES = ("modules", "operators", "kernels")


def report(changes: ProfileDiff) -> Report:
    return Report(changes.name, changes.setting, _conclusion(changes), _blocks(changes))


def _blocks(changes: ProfileDiff) -> Iterator[Block]:
    yield Charts(_bars(changes))
    for table in _TABLES:
        shifts = getattr(changes, table)
        rows = [
            Row(
                shortened(each.name or "the model", _LONGEST_NAME),
                [duration_or_dash(each.old), duration_or_dash(each.new), _change(each)],
            )
            for each in shifts[:_MOST_ROWS]
        ]
        rows += [Row(f"{len(shifts) - len(rows):,} more")] if len(shifts) > len(rows) else []
        yield Table(table.capitalize(), rows, ["old", "new", "change"])
    if changes.clock == "host":
        yield Facts([("noise", "a module's host time can vary by a fifth between two runs")])
    if abs(changes.drift - 1) > _DRIFT:
        common = _change(Shift("", 1.0, changes.drift))
        yield Facts([("drift", f"most modules changed by {common}; those shown differ from that")])


def _bars(changes: ProfileDiff) -> Iterator[Table]:
    rows = [
        bar(
            each.name or "the model",
            abs(each.change),
            Colour.RED if each.change > 0 else Colour.GREEN,
        )
        for each in changes.modules[:MOST_BARS]
    ]
    yield Table("Change by module", rows, legend={"slower": Colour.RED, "faster": Colour.GREEN})


def _change(shift: Shift) -> str:
    if not (shift.old and shift.new):
        return "new" if shift.new else "gone"
    return f"{'+' if shift.change >= 0 else '-'}{percent(abs(shift.change) / shift.old)}"


def _conclusion(changes: ProfileDiff) -> str:
    total, clock = changes.total, "GPU" if changes.clock == "device" else "Host"
    times = f"{duration_or_dash(total.old)} to {duration_or_dash(total.new)} ({_change(total)})"
    if not changes.modules:
        return f"{clock} time went from {times}, and no module stands out."
    first = changes.modules[0]
    way = f"{duration(abs(first.change))} {'more' if first.change > 0 else 'less'}"
    return f"{clock} time went from {times}; {first.name or 'the model'} takes {way}."


def records(changes: ProfileDiff) -> Iterator[Record]:
    for table, shifts in (
        ("totals", [changes.total]),
        *((t, getattr(changes, t)) for t in _TABLES),
    ):
        for each in shifts:
            times = {"old_s": each.old, "new_s": each.new}
            yield {"clock": changes.clock, "table": table, "row": each.name, **times}


VIEW = View(report, records, nothing)
