"""Results as plain text, 80 columns wide: a body, the findings, and a verdict in one sentence."""

from collections.abc import Iterator

from truelap.report import (
    checkup,
    cold,
    comparison,
    diff,
    job,
    methods,
    run,
    scaling,
    sweep,
    timing,
    tuning,
    verification,
)
from truelap.report.grid import Grid, as_text
from truelap.report.layout import folded, heading, label, wrap
from truelap.results.base import Result
from truelap.results.comparison import Comparison

# Each module has `conclusion`, and either `title` and `lines` or, if its body is a table, `grid`.
_REPORTS = {
    "bench": timing,
    "doctor": checkup,
    "cold": cold,
    "methods": methods,
    "compare": comparison,
    "verify": verification,
    "sweep": sweep,
    "diff": diff,
    "run": run,
    "loader": tuning,
    "job": job,
    "scale": scaling,
}


def render(result: Result) -> str:
    grid, own = grid_of(result), _REPORTS[result.kind]
    lines = list(table(grid)) if grid else [*heading(*own.title(result)), *own.lines(result)]
    for candidate in result.candidates if isinstance(result, Comparison) else ():
        lines += timing.further_passes(candidate.timing)
    for finding in result.findings:
        lines += wrap("! ", f"{finding.code}: {finding.message} {finding.remedy}")
    return folded("\n".join([*lines, *wrap("", conclusion(result))]))


def table(grid: Grid) -> Iterator[str]:
    yield from heading(grid.title, grid.setting)
    yield from as_text(grid)
    for name, text in grid.footer:
        yield from wrap(label(name), text)


def grid_of(result: Result) -> Grid | None:
    make = getattr(_REPORTS[result.kind], "grid", None)
    return make(result) if make else None


def heading_of(result: Result) -> tuple[str, str]:
    """Its name, and where and how it was measured."""
    grid = grid_of(result)
    return (grid.title, grid.setting) if grid else _REPORTS[result.kind].title(result)


def conclusion(result: Result) -> str:
    return str(_REPORTS[result.kind].conclusion(result))
