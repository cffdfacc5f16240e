"""The view of `sweep`."""

from collections.abc import Iterator
from dataclasses import replace

from truelap.core.estimate import median_text
from truelap.core.units import amount, plural, ratio_text
from truelap.features.comparison.view import OUTPUTS_DIFFER
from truelap.features.sweeps import charts
from truelap.features.sweeps.result import Crossover, Sweep, columns_of
from truelap.render import spreadsheet
from truelap.render.blocks import Block, Charts, Facts, Report, Row, Table
from truelap.render.spreadsheet import Record, clock_record
from truelap.results.base import Benchmark, View
from truelap.results.benchmarks import benchmark_of


def report(sweep: Sweep) -> Report:
    hardware = ", ".join(dict.fromkeys(row.hardware for row in sweep.rows if row.hardware))
    setting = f"{hardware}, {sweep.cache} cache" if hardware else ""
    return Report(sweep.name, setting, conclusion(sweep), _blocks(sweep))


def _blocks(sweep: Sweep) -> Iterator[Block]:
    yield Charts(charts.curves(sweep))
    compared, rows = any(row.ratio for row in sweep.rows), []
    for point in sweep.rows:
        rate, *further_rates = [amount(rate, unit) for unit, rate in point.rates.items()] or [""]
        ratio = ratio_text(point.ratio.median) if point.ratio and not point.outputs_differ else ""
        verdict = "outputs differ" if point.outputs_differ else point.verdict or "failed"
        cells = [median_text(point.time), rate, *([ratio] if compared else []), verdict]
        rows.append(Row(point.name, cells, point.error or ", ".join(further_rates)))
    yield Table("", rows, [sweep.clock, "throughput", *(["ratio"] if compared else []), "verdict"])
    yield Facts([("crossover", _crossover(crossover)) for crossover in sweep.crossovers])


def conclusion(sweep: Sweep) -> str:
    failed = sum(row.time is None for row in sweep.rows)
    done = f"{len(sweep.rows) - failed} measured" + (f" and {failed} failed" if failed else "")
    if differing := sum(row.outputs_differ for row in sweep.rows):
        return f"Failed: outputs differ in {differing:,} of {len(sweep.rows):,} rows; {done}."
    several = any(row.ratio for row in sweep.rows)
    found = f", with {plural(len(sweep.crossovers), 'crossover')}" if several else ""
    found += f": {_crossover(sweep.crossovers[0])}" if len(sweep.crossovers) == 1 else ""
    return f"{'Interrupted' if sweep.interrupted else 'Swept'}: {done}{found}."


def _crossover(found: Crossover) -> str:
    others = "".join(f", for {axis}={value}" for axis, value in found.params.items())
    return (
        f"{found.after} overtakes {found.before} between {found.axis}={found.low} and "
        f"{found.high}, near {float(f'{found.at:.2g}'):,.12g}{others}"
    )


def records(sweep: Sweep) -> Iterator[Record]:
    for point in sweep.rows:
        columns = columns_of(point, spreadsheet.COLUMNS)
        own = {key: value for key, value in columns.items() if key not in ("time", "low", "high")}
        timed = clock_record(sweep.clock, point.time, point.error or "")
        yield {**timed, "hardware": point.hardware, "cache": sweep.cache, **own}


def benchmarks(sweep: Sweep) -> Iterator[Benchmark]:
    for row in sweep.rows:
        clocks = {"wall": row.wall, "device": row.device, sweep.clock: row.time}
        name = f"{sweep.name}: {row.name}"
        made = benchmark_of(sweep, name, row.hardware, clocks, sweep.clock, sweep.cache)
        broken = row.error or (OUTPUTS_DIFFER if row.outputs_differ else None)
        yield replace(made, host_pace=row.host_pace, broken=broken)


VIEW = View(report, records, benchmarks)
