"""Results as plain text, 80 columns wide: a body, the findings, and a verdict in one sentence."""

from collections.abc import Iterator

from truelap.features.cold import view as cold
from truelap.features.comparison import view as comparison
from truelap.features.comparison.result import Comparison
from truelap.features.correctness import view as verification
from truelap.features.distributed.job import view as job
from truelap.features.distributed.scaling import view as scaling
from truelap.features.doctor import view as checkup
from truelap.features.loaders import view as tuning
from truelap.features.regression import view as diff
from truelap.features.sweeps import view as sweep
from truelap.features.timers import view as methods
from truelap.features.timing import view as timing
from truelap.features.training import view as run
from truelap.render.grid import Grid, as_text
from truelap.render.layout import folded, heading, label, wrap
from truelap.results.base import Result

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
