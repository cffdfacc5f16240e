"""Pictures of sweeps and verifications. No window opens, and no global state changes."""

import io
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truelap.report.layout import printable
from truelap.results.base import Result
from truelap.results.sweep import Point, Sweep
from truelap.results.verification import Verification
from truelap.system.writing import PICTURES, destination, write_whole

_WIDE_RANGE = 10
_MARKERS = "ox+s^"


def plot(result: Result, path: str | os.PathLike[str]) -> None:
    target = destination(path, PICTURES)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"axes.grid": True, "grid.alpha": 0.3, "text.usetex": False}):
        figure = Figure(figsize=(8, 6), layout="constrained")
        upper, lower = figure.subplots(2, sharex=True, height_ratios=(3, 2))
        upper.set_title(_plain(result.name))
        if isinstance(result, Sweep):
            _sweep(result, upper, lower)
        elif isinstance(result, Verification):
            _verification(result, upper, lower)
        picture = io.BytesIO()
        figure.savefig(picture, format=Path(path).suffix[1:].lower(), dpi=130)
    write_whole(target, picture.getvalue())


def _plain(text: object) -> str:
    """Dollars would start a formula, and a leading underscore would hide a legend's entry."""
    plain = printable(str(text)).replace("$", r"\$")
    return f" {plain}" if plain.startswith("_") else plain


def _sweep(sweep: Sweep, times: Any, rates: Any) -> None:
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    if not (rows := [row for row in sweep.rows if row.time]):
        raise ValueError("there is nothing to plot: no point was measured")
    values = {
        axis: list(dict.fromkeys(r.params[axis] for r in sweep.rows)) for axis in rows[0].params
    }
    numeric = [a for a in values if all(type(value) in (int, float) for value in values[a])]
    axis = max(values, key=lambda a: (len(values[a]) > 1, a in numeric, len(values[a])))
    places = {value: value if axis in numeric else i for i, value in enumerate(values[axis])}
    lines: defaultdict[str, list[Point]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: places[row.params[axis]]):
        others = (f"{a}={v}" for a, v in row.params.items() if a != axis and len(values[a]) > 1)
        lines[", ".join(filter(None, (row.candidate, *others)))].append(row)

    style = {"marker": "o", "markersize": 4, "linestyle": "-" if axis in numeric else "none"}
    for name, points in lines.items():
        xs = [places[point.params[axis]] for point in points]
        measured = [point.time for point in points if point.time]
        differs = any("outputs-differ" in point.codes for point in points)
        label = _plain(name) + " (outputs differ)" * differs
        (line,) = times.plot(xs, [time.median for time in measured], label=label, **style)
        ends = [time.low for time in measured], [time.high for time in measured]
        times.vlines(xs, *ends, color=line.get_color(), alpha=0.5)
        rates.plot(xs, [point.throughput or math.nan for point in points], **style)
    for crossover in (found for found in sweep.crossovers if found.axis == axis):
        times.axvline(crossover.at, color="grey", linestyle=":")

    if axis in numeric and _is_wide(list(places)):
        rates.set_xscale("log")
        rates.xaxis.set_minor_formatter(NullFormatter())
    if len(places) <= 12:
        rates.set_xticks(list(places.values()), map(_plain, places))
    rates.set_xlabel(_plain(axis))
    for panel, label, unit, figures in (
        (times, f"{sweep.clock} time", "s", [row.time.median for row in rows if row.time]),
        (rates, "throughput", next(iter(rows[0].rates), ""), [r.throughput or 0 for r in rows]),
    ):
        panel.set_ylabel(_plain(label))
        if _is_wide(figures):
            panel.set_yscale("log")
            if max(figures) < _WIDE_RANGE**3 * min(figures):
                panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        else:
            panel.set_ylim(bottom=0)
        panel.yaxis.set_major_formatter(EngFormatter(_plain(unit)))
        panel.yaxis.set_minor_formatter(NullFormatter())
    if any(lines):
        times.legend()


def _is_wide(values: Sequence[float]) -> bool:
    return min(values) > 0 and max(values) > _WIDE_RANGE * min(values)


def _verification(verification: Verification, values: Any, errors: Any) -> None:
    if not (traced := [(row, row.trace) for row in verification.rows if row.trace]):
        raise ValueError("there is nothing to plot: no device's numbers could be compared")
    outputs = {trace.output: trace for _, trace in traced}

    def draw(panel: Any, step: int, series: Sequence[float | None], **style: Any) -> None:
        numbers = [math.nan if value is None else value for value in series]
        panel.plot(range(0, step * len(series), step), numbers, **style)

    def named(name: str, output: str) -> str:
        return _plain(name if len(outputs) == 1 else f"{name}, {output}")

    for output, trace in outputs.items():
        line = {"color": "0.6", "linewidth": 0.8, "marker": "_"}
        draw(values, trace.step, trace.expected, label=named("reference", output), **line)
    for i, (row, trace) in enumerate(traced):
        style = {"color": f"C{i}", "marker": _MARKERS[i % len(_MARKERS)], "markersize": 4}
        style |= {"linestyle": "none", "fillstyle": "none"}
        draw(values, trace.step, trace.values, label=named(row.device, trace.output), **style)
        draw(errors, trace.step, trace.errors, **style)
    if any(error for _, trace in traced for error in trace.errors):
        errors.set_yscale("log", nonpositive="mask")
    values.set_ylabel(_plain(", ".join(outputs)))
    values.legend()
    step = traced[0][1].step
    errors.set_ylabel("relative error" if step == 1 else f"relative error, largest of {step}")
    errors.set_xlabel("element")
