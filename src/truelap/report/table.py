"""Results as CSV: a row for each clock or check, in seconds."""

import csv
import io
from collections.abc import Iterator, Sequence

from truelap.report.text import printable
from truelap.results.base import Result
from truelap.results.checkup import Checkup
from truelap.results.timing import Timing

_COLUMNS = (
    *("name", "clock", "median_s", "mean_s", "low_s", "high_s", "samples"),
    *("method", "hardware", "cache", "verdict", "findings"),
)


def to_csv(results: Sequence[Result]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    for result in results:
        shared = {"name": result.name, "findings": " ".join(f.code for f in result.findings)}
        for row in _rows(result):
            writer.writerow({key: _inert(value) for key, value in (shared | row).items()})
    return text.getvalue()


def _rows(result: Result) -> Iterator[dict[str, object]]:
    if isinstance(result, Checkup):
        for check in result.checks:
            outcome = "" if check.measured is None else "wrong" if check.failed else "ok"
            row = {"name": check.name, "median_s": check.measured, "method": check.method}
            yield {**row, "verdict": outcome}
    if isinstance(result, Timing):
        shared = {"hardware": result.hardware, "cache": result.cache, "verdict": result.verdict}
        for name in ("wall", "host", "pipelined", "device"):
            method = result.methods.get(name, "")
            if (clock := getattr(result, name)) is None:
                yield {**shared, "clock": name, "method": f"not measured: {method}"}
                continue
            figures = (clock.median, clock.mean, clock.low, clock.high, len(clock.samples), method)
            yield {**shared, "clock": name, **dict(zip(_COLUMNS[2:], figures, strict=False))}
        yield {**shared, "clock": "first_call", "median_s": result.first_call, "samples": 1}


def _inert(value: object) -> object:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
