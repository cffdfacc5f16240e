"""The view of `truelap diff`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from truelap.core.units import duration_or_dash, percent, ratio_range
from truelap.features.regression.result import Change, Diff, Status
from truelap.render.blocks import Charts, Report, Row, Table, ratio_row
from truelap.render.plots import MOST_BARS, Axis, Colour, only_some
from truelap.render.spreadsheet import Record
from truelap.results.base import View, nothing

_COLOURS = {Status.IMPROVED: Colour.GREEN, Status.REGRESSED: Colour.RED}
_COLOURS |= {Status.UNCHANGED: Colour.BLUE}
_COLUMNS = {"status": "verdict", "note": "method", "old": "old_s", "new": "median_s"}
_COLUMNS |= {"low": "ratio_low", "high": "ratio_high"}
_ROUNDING = 0.01  # of the ratio; rounding the two times shown cannot explain a larger mismatch


def report(diff: Diff) -> Report:
    table = Table("", list(map(_row, diff.rows)), ["old", "new", "change", "status"])
    setting = f"fails above {percent(diff.fail_above)}"
    return Report(diff.name, setting, conclusion(diff), [Charts(_ratios(diff)), table])


def _ratios(diff: Diff) -> Iterator[Table]:
    rows = [
        ratio_row(row.name, row.ratio, (row.low, row.high), row.status, _COLOURS.get(row.status))
        for row in diff.rows
        if row.ratio and row.low is not None and row.high is not None
    ]
    caption = f"Left is faster. The band shows the allowed change, {percent(diff.fail_above)}."
    caption += only_some(len(rows), MOST_BARS, "benchmarks")
    axis, band = Axis(unit="x", scale="log"), (1 / (1 + diff.fail_above), 1 + diff.fail_above)
    yield Table("New time over old", rows[:MOST_BARS], (), axis, caption, rules=[1], band=band)


def conclusion(diff: Diff) -> str:
    counts = Counter(row.status for row in diff.rows)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    if diff.ok and not any(row.ratio for row in diff.rows):
        return f"Nothing could be compared: {summary}."
    doubtful = [row for row in diff.rows if row.doubt and diff.ok]
    if worst := max(doubtful, key=lambda row: row.ratio or 1, default=None):
        summary += f"; {worst.name} looks {(worst.ratio or 1) - 1:.1%} slower, but {worst.doubt}"
    return f"{'No regression shown' if diff.ok else 'Failed'}: {summary}."


def _row(change: Change) -> Row:
    times = map(duration_or_dash, (change.old, change.new))
    size, notes = "", [change.note]
    if change.ratio and change.low is not None and change.high is not None:
        size = f"{change.ratio - 1:+.1%}"
        processes = f"{change.old_processes} old and {change.new_processes} new processes"
        if change.old_processes == change.new_processes == 1:
            processes = "one old and one new process"
        evidence = f"{change.clock} time, {ratio_range(change.low, change.high)} from {processes}"
        notes.insert(0, evidence)
        of_medians = change.new / change.old if change.old and change.new else change.ratio
        if abs(of_medians - change.ratio) > _ROUNDING * change.ratio:
            size += "*"
            notes.insert(
                0, f"*from all processes; the two medians alone give {of_medians - 1:+.1%}"
            )
    return Row(change.name, [*times, size, change.status], "; ".join(filter(None, notes)))


def records(diff: Diff) -> Iterator[Record]:
    return (
        {_COLUMNS.get(key, key): v for key, v in asdict(row).items() if key != "doubt"}
        for row in diff.rows
    )


VIEW = View(report, records, benchmarks=nothing)
