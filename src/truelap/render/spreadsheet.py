"""Records as CSV, with times in seconds."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping

from truelap.core.estimate import Estimate
from truelap.render.text import printable

Record = Mapping[str, object]  # one row of the file, by column

COLUMNS = (
    *("name", "clock", "median_s", "mean_s", "low_s", "high_s", "samples"),
    *("method", "hardware", "cache", "verdict", "findings"),
)


def to_csv(records: Iterable[Record]) -> str:
    rows = [{_escaped(key): _escaped(value) for key, value in record.items()} for record in records]
    # The columns that all results share come first, and then those of particular kinds.
    columns = dict.fromkeys([*COLUMNS, *(column for row in rows for column in row)])
    writer = csv.DictWriter(text := io.StringIO(), list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def clock_record(name: str, time: Estimate | None, method: str = "") -> dict[str, object]:
    if time is None:
        return {"clock": name, "method": f"not measured: {method}"}
    figures = (name, time.median, time.mean, time.low, time.high, len(time.samples), method)
    return dict(zip(COLUMNS[1:], figures, strict=False))


def mean_records(group: str, times: Mapping[str, float | None]) -> Iterator[dict[str, object]]:
    return ({"clock": f"{group}: {name}", "mean_s": time} for name, time in times.items())


def _escaped(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
