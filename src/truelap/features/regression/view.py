"""The report of `truelap diff`."""

from collections import Counter

from truelap.core.units import duration, percent, ratio_range
from truelap.features.regression.result import Change, Diff
from truelap.render.grid import Grid, Row

_APART = 0.01  # more than the rounding of the two times explains


def grid(diff: Diff) -> Grid:
    header = ["", "old", "new", "change", "status"]
    return Grid(
        diff.name, f"fails above {percent(diff.fail_above)}", header, list(map(_row, diff.rows))
    )


def conclusion(diff: Diff) -> str:
    counts = Counter(row.status for row in diff.rows)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    if diff.ok and not any(row.ratio for row in diff.rows):
        return f"Nothing could be compared: {summary}."
    return f"{'No regression shown' if diff.ok else 'Failed'}: {summary}."


def _row(change: Change) -> Row:
    times = ["-" if time is None else duration(time) for time in (change.old, change.new)]
    size, notes = "", [change.note]
    if change.ratio and change.low is not None and change.high is not None:
        size = f"{change.ratio - 1:+.1%}"
        processes = f"{change.old_processes} old and {change.new_processes} new processes"
        if change.old_processes == change.new_processes == 1:
            processes = "one process a side"
        evidence = f"{change.clock} time, {ratio_range(change.low, change.high)} from {processes}"
        notes.insert(0, evidence)
        read = change.new / change.old if change.old and change.new else change.ratio
        if abs(read - change.ratio) > _APART * change.ratio:
            size += "*"
            notes.insert(0, f"*fitted, where the medians alone give {read - 1:+.1%}")
    return Row([change.name, *times, size, change.status], "; ".join(filter(None, notes)))
