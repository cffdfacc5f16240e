"""The report of `sweep`, and its rows as records."""

from collections.abc import Iterator
from typing import Any

from truelap.core.units import amount, duration, plural, ratio_text
from truelap.features.sweeps.result import Crossover, Point, Sweep
from truelap.render.grid import Grid, Row
from truelap.results.base import Estimate


def grid(sweep: Sweep) -> Grid:
    compared = any(row.ratio for row in sweep.rows)
    header = ["", sweep.clock, "throughput", *["ratio"] * compared, "verdict"]
    rows = []
    for point in sweep.rows:
        rates = [amount(rate, unit) for unit, rate in point.rates.items()] or [""]
        differs = "outputs-differ" in point.codes
        ratio = ratio_text(point.ratio.median) if point.ratio and not differs else ""
        verdict = "outputs differ" if differs else point.verdict or "failed"
        time = duration(point.time.median) if point.time else "-"
        cells = [point.name, time, rates[0], *[ratio] * compared, verdict]
        rows.append(Row(cells, point.error or ", ".join(rates[1:])))
    hardware = ", ".join(dict.fromkeys(row.hardware for row in sweep.rows if row.hardware))
    setting = f"{hardware}, {sweep.cache} cache" if hardware else ""
    footer = [("crossover", _crossover(crossover)) for crossover in sweep.crossovers]
    return Grid(sweep.name, setting, header, rows, footer)


def conclusion(sweep: Sweep) -> str:
    failed = sum(row.time is None for row in sweep.rows)
    done = f"{len(sweep.rows) - failed} measured" + (f" and {failed} failed" if failed else "")
    if differing := sum("outputs-differ" in row.codes for row in sweep.rows):
        return f"Failed: outputs differ in {differing:,} of {len(sweep.rows):,} rows; {done}."
    several = any(row.ratio for row in sweep.rows)
    found = f", with {plural(len(sweep.crossovers), 'crossover')}" if several else ""
    found += f": {_crossover(sweep.crossovers[0])}" if len(sweep.crossovers) == 1 else ""
    return f"{'Interrupted' if sweep.interrupted else 'Swept'}: {done}{found}."


def records(sweep: Sweep, taken: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    """An axis that has the name of another column, or one that is `taken`, becomes "axis NAME"."""
    for row in sweep.rows:
        figures = _figures(row)
        clashes = (*figures, *taken)
        yield {f"axis {a}" if a in clashes else a: v for a, v in row.params.items()} | figures


def to_pandas(sweep: Sweep) -> Any:
    try:
        import pandas
    except ImportError:
        raise ImportError("to_pandas needs pandas: pip install pandas") from None
    return pandas.DataFrame(list(records(sweep)))


def _figures(row: Point) -> dict[str, Any]:
    def of(time: Estimate | None, part: str = "median") -> float | None:
        return getattr(time, part) if time else None

    return {
        "candidate": row.candidate,
        "time": of(row.time),
        "low": of(row.time, "low"),
        "high": of(row.time, "high"),
        "wall_time": of(row.wall),
        "device_time": of(row.device),
        "throughput": row.throughput,
        "unit": next(iter(row.rates), None),
        "ratio": of(row.ratio),
        "verdict": row.verdict,
        "findings": " ".join(row.codes),
        "error": row.error,
    }


def _crossover(found: Crossover) -> str:
    others = "".join(f", for {axis}={value}" for axis, value in found.params.items())
    return (
        f"{found.after} overtakes {found.before} between {found.axis}={found.low} and "
        f"{found.high}, near {float(f'{found.at:.2g}'):,.12g}{others}"
    )
