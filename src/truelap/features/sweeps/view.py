"""The view of `sweep`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from truelap.core.estimate import median_text
from truelap.core.units import amount, duration, plural, ratio_text
from truelap.features.comparison.view import OUTPUTS_DIFFER, REPLAYS
from truelap.features.sweeps.result import Crossover, Point, Sweep, columns_of
from truelap.render import spreadsheet
from truelap.render.axes import are_far_apart
from truelap.render.blocks import Block, Charts, Facts, Report, Row, Table
from truelap.render.plots import MOST_SERIES, Axis, Dot, Plot, Series, colour_of, only_some
from truelap.render.spreadsheet import Record, clock_record
from truelap.results.base import Benchmark, View
from truelap.results.benchmarks import benchmark_of

_MOST_TICKS = 8  # values of an axis that each get a tick; more would overlap on a phone
_MOST_FAILED = 3  # failed points that a caption names


def report(sweep: Sweep) -> Report:
    hardware = ", ".join(dict.fromkeys(row.hardware for row in sweep.rows if row.hardware))
    setting = f"{hardware}, {sweep.cache} cache" if hardware else ""
    return Report(sweep.name, setting, conclusion(sweep), _blocks(sweep))


def _blocks(sweep: Sweep) -> Iterator[Block]:
    yield Charts(curves(sweep))
    compared, rows = any(row.ratio for row in sweep.rows), []
    for point in sweep.rows:
        rate, *further_rates = [amount(rate, unit) for unit, rate in point.rates.items()] or [""]
        ratio = ratio_text(point.ratio.median) if point.ratio else ""
        verdict = _fault(point) if point.is_wrong else point.verdict or "failed"
        cells = [median_text(point.time), rate, *([ratio] if compared else []), verdict]
        rows.append(Row(point.name, cells, point.error or ", ".join(further_rates)))
    yield Table("", rows, [sweep.clock, "throughput", *(["ratio"] if compared else []), "verdict"])
    yield Facts([("crossover", _crossover(crossover)) for crossover in sweep.crossovers])


def _fault(point: Point) -> str:
    return "cached result" if point.replays else "outputs differ"


def conclusion(sweep: Sweep) -> str:
    failed = sum(row.time is None for row in sweep.rows)
    done = f"{len(sweep.rows) - failed} measured" + (f" and {failed} failed" if failed else "")
    if faulty := [row for row in sweep.rows if row.outputs_differ or row.replays]:
        what = (
            "outputs differ" if any(row.outputs_differ for row in faulty) else "results are cached"
        )
        what += "" if any(row.is_wrong for row in faulty) else " by a lower precision's rounding"
        return f"Failed: {what} in {len(faulty):,} of {len(sweep.rows):,} rows; {done}."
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
        broken = broken or (REPLAYS if row.replays else None)
        yield replace(made, host_pace=row.host_pace, broken=broken)


VIEW = View(report, records, benchmarks)


def curves(sweep: Sweep) -> Iterator[Plot]:
    """Plots along the numeric axis with most values; a curve for each setting of the other axes."""
    rows = [row for row in sweep.rows if row.time]
    if not (rows and rows[0].params):
        return
    values: dict[str, dict[str, Any]] = {
        axis: {str(r.params.get(axis)): r.params.get(axis) for r in sweep.rows}
        for axis in rows[0].params
    }
    numeric = [axis for axis in values if all(map(_is_number, values[axis].values()))]
    axis = max(values, key=lambda a: (len(values[a]) > 1, a in numeric, len(values[a])))
    places = {
        text: float(value) if axis in numeric else i
        for i, (text, value) in enumerate(values[axis].items())
    }
    moved = _places_on_log_axis(places) if axis in numeric else {}
    least = min(at for text, at in places.items() if text not in moved)
    places |= moved
    lines: defaultdict[str, list[tuple[float, Point]]] = defaultdict(list)
    for row in rows:
        others = (f"{a}={row.params.get(a)}" for a in values if a != axis and len(values[a]) > 1)
        name = ", ".join(filter(None, (row.candidate, *others)))
        lines[name].append((places[str(row.params.get(axis))], row))

    unit, times, rates = next(iter(rows[0].rates), ""), [], []
    for i, (name, points) in enumerate(list(lines.items())[:MOST_SERIES]):
        points.sort(key=lambda pair: pair[0])
        name += next((f" ({_fault(row)})" for _, row in points if row.is_wrong), "")
        curve = Series(name, (), colour_of(i), "marked line" if axis in numeric else "rings")
        timed = [
            Dot(x, time.median, (time.low, time.high), f"{row.name}: {duration(time.median)}")
            for x, row in points
            if (time := row.time)
        ]
        rated = [
            Dot(x, rate, None, f"{row.name}: {amount(rate, unit)}")
            for x, row in points
            if (rate := row.throughput) is not None
        ]
        times.append(replace(curve, dots=timed))
        rates.append(replace(curve, dots=rated))

    named = len(places) <= _MOST_TICKS or axis not in numeric or moved
    ticks = {at: text for text, at in places.items() if named}
    spans = list(places.values()) if axis in numeric else [-0.5, len(places) - 0.5]
    x = Axis(axis, "", "either", from_zero=False, ticks=ticks, spans=spans)
    rules = [c.at for c in sweep.crossovers if c.axis == axis and c.at >= least][:MOST_SERIES]
    caption = "Dotted lines are crossovers." if rules else ""
    caption += " Values of 0 or less are not placed to scale." if moved else ""
    caption += only_some(len(lines), MOST_SERIES, "curves")
    if failed := [row.name for row in sweep.rows if not row.time]:
        more = f" and {len(failed) - _MOST_FAILED:,} more" if len(failed) > _MOST_FAILED else ""
        caption += f" Failed, and so not drawn: {'; '.join(failed[:_MOST_FAILED])}{more}."
    # Crossovers are interpolated between logarithms, so that is where the curves meet.
    y = Axis(scale="log" if rules else "either")
    yield Plot(f"{sweep.clock.capitalize()} time", x, y, times, caption, rules)
    yield Plot("Throughput", x, Axis(unit=unit, scale="either"), rates, rules=rules)


def _places_on_log_axis(places: dict[str, float]) -> dict[str, float]:
    """Positive stand-ins for a few values of 0 or less, so that a wide range can be logarithmic."""
    positive = [at for at in places.values() if at > 0]
    rest = sorted((text for text in places if places[text] <= 0), key=places.__getitem__)
    if len(rest) >= len(positive) or not are_far_apart(positive):
        return {}
    gap = min(10.0, (max(positive) / min(positive)) ** (1 / (len(positive) - 1)))
    return {text: min(positive) * gap ** (i - len(rest)) for i, text in enumerate(rest)}


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 1e300
