"""The figures of `sweep` and `verify`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from truelap.core.units import amount, duration, plural
from truelap.features.correctness import view as verification_report
from truelap.features.correctness.analysis import FOR_ONE_ELEMENT
from truelap.features.correctness.result import Verification
from truelap.features.sweeps import view as sweep_report
from truelap.features.sweeps.result import Point, Sweep
from truelap.render.axes import are_far_apart
from truelap.render.blocks import (
    GREY,
    MOST_SERIES,
    RED,
    Axis,
    Block,
    Dot,
    Plot,
    Series,
    colour_of,
    first_of,
)

_MOST_NAMED, _MOST_FAILED = 8, 3


def of_sweep(sweep: Sweep) -> Iterator[Block]:
    yield from _curves(sweep)
    yield replace(sweep_report.grid(sweep), title="Points", setting="")


def _curves(sweep: Sweep) -> Iterator[Plot]:
    """Along the axis of numbers that has most values, with a curve for each choice of the rest."""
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
    moved = _beside_the_logarithms(places) if axis in numeric else {}
    least = min(at for text, at in places.items() if text not in moved)
    places |= moved
    curves: defaultdict[str, list[tuple[float, Point]]] = defaultdict(list)
    for row in rows:
        others = (f"{a}={row.params.get(a)}" for a in values if a != axis and len(values[a]) > 1)
        name = ", ".join(filter(None, (row.candidate, *others)))
        curves[name].append((places[str(row.params.get(axis))], row))

    unit, times, rates = next(iter(rows[0].rates), ""), [], []
    for i, (name, points) in enumerate(list(curves.items())[:MOST_SERIES]):
        points.sort(key=lambda pair: pair[0])
        name += " (outputs differ)" * any("outputs-differ" in row.codes for _, row in points)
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

    named = len(places) <= _MOST_NAMED or axis not in numeric or moved
    ticks = {at: text for text, at in places.items() if named}
    spans = list(places.values()) if axis in numeric else [-0.5, len(places) - 0.5]
    x = Axis(axis, "", "either", from_zero=False, ticks=ticks, spans=spans)
    rules = [c.at for c in sweep.crossovers if c.axis == axis and c.at >= least][:MOST_SERIES]
    caption = "Dotted lines are crossovers." * bool(rules)
    caption += " Values of 0 or less are not placed to scale." * bool(moved)
    caption += first_of(len(curves), MOST_SERIES, "curves")
    if failed := [row.name for row in sweep.rows if not row.time]:
        more = f" and {len(failed) - _MOST_FAILED:,} more" * (len(failed) > _MOST_FAILED)
        caption += f" Failed, and so not drawn: {'; '.join(failed[:_MOST_FAILED])}{more}."
    # Crossovers are interpolated between logarithms, so that is where the curves meet.
    y = Axis(scale="log" if rules else "either")
    yield Plot(f"{sweep.clock.capitalize()} time", x, y, times, caption, rules)
    yield Plot("Throughput", x, Axis(unit=unit, scale="either"), rates, rules=rules)


def _beside_the_logarithms(places: dict[str, float]) -> dict[str, float]:
    """Places for the few values that would keep a wide range off a logarithmic axis."""
    positive = [at for at in places.values() if at > 0]
    rest = sorted((text for text in places if places[text] <= 0), key=places.__getitem__)
    if len(rest) >= len(positive) or not are_far_apart(positive):
        return {}
    gap = min(10.0, (max(positive) / min(positive)) ** (1 / (len(positive) - 1)))
    return {text: min(positive) * gap ** (i - len(rest)) for i, text in enumerate(rest)}


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 1e300


def of_verification(verification: Verification) -> Iterator[Block]:
    yield from _overlay(verification)
    yield replace(verification_report.grid(verification), title="Devices", setting="")


def _overlay(verification: Verification) -> Iterator[Plot]:
    if not (traced := [(row, row.trace) for row in verification.rows if row.trace][:MOST_SERIES]):
        return
    outputs = {trace.output: trace for _, trace in traced}

    def dots(step: int, series: Sequence[float | None]) -> list[Dot]:
        return [Dot(i * step, value) for i, value in enumerate(series) if value is not None]

    def named(name: str, output: str) -> str:
        return name if len(outputs) == 1 else f"{name}, {output}"

    values = [
        Series(named("reference", output), dots(trace.step, trace.expected), GREY, "line")
        for output, trace in outputs.items()
    ]
    errors, caption = [], ""
    last = max(trace.step * len(trace.errors) for _, trace in traced) - 1
    x = Axis("element", "#", from_zero=False, spans=[0, last])
    for i, (row, trace) in enumerate(traced):
        own = Series(named(row.device, trace.output), (), colour_of(i), "dots" if i else "rings")
        values.append(replace(own, dots=dots(trace.step, trace.values)))
        inexact = dots(trace.step, [error or None for error in trace.errors])
        errors.append(replace(own, dots=inexact, style="dots"))
        if limit := FOR_ONE_ELEMENT * (row.tolerance or 0):
            allowed = [Dot(end, limit) for end in x.spans]
            errors.append(
                Series(f"limit for an element, {row.device}", allowed, own.colour, "guide")
            )
        errors.append(Series("", [dot for dot in inexact if dot.y > limit], RED, "rings"))
        if row.nan_mismatches:
            count = plural(row.nan_mismatches, "element")
            caption += f" Not drawn: NaN or infinity on {row.device}, in {count}."
    step = traced[0][1].step
    sampled = f"One element in {step:,} is drawn, so a wrong one may not be." * (step > 1) + caption
    yield Plot(f"Values of {', '.join(outputs)}", x, Axis(unit=""), values, sampled, wide=True)
    largest = f"The largest of each {step:,} elements. " * (step > 1)
    caption = f"{largest}Exact ones are left out, and those beyond the limit ringed.{caption}"
    yield Plot("Relative error", x, Axis(unit="", scale="log"), errors, caption, wide=True)
