"""The view of `verify`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from truelap.core.estimate import median_text
from truelap.core.units import plural
from truelap.features.correctness.result import Cause, DeviceRow, Verification
from truelap.render.blocks import Block, Charts, Facts, Report, Row, Table
from truelap.render.plots import MOST_SERIES, Axis, Colour, Dot, Plot, Series, colour_of
from truelap.render.spreadsheet import Record, clock_record
from truelap.results.base import View, nothing
from truelap.results.findings import FOR_ONE_ELEMENT, limit_exceeded, partly_checked

_HEADER = ("mean error", "largest", "tolerance", "with copies", "without copies", "result")
_WHY = {
    Cause.RANDOM: "the result changes from call to call",
    Cause.CACHED: "it replays a stored result",
    Cause.LOWER_PRECISION: "it computes in a lower precision",
}
_EXPORTED = ("device", "relative_error", "largest_error", "tolerance", "nan_mismatches", "worst")


def report(verification: Verification) -> Report:
    gpus = verification.environment.get("gpus")
    cards = gpus.values() if isinstance(gpus, dict) else ()
    names = (str(card.get("name")) for card in cards if isinstance(card, dict))
    hardware = ", ".join(dict.fromkeys([str(verification.environment.get("cpu")), *names]))
    skipped = [(device, f"not tried: {why}") for device, why in verification.skipped.items()]
    blocks: list[Block] = [
        Table("", list(map(_row, verification.rows)), _HEADER),
        Facts(
            [("reference", verification.reference), ("backward", verification.backward), *skipped]
        ),
        Charts(_overlay(verification)),
    ]
    return Report(verification.name, hardware, conclusion(verification), blocks)


def conclusion(verification: Verification) -> str:
    def devices(ok: bool, cause: Cause | None = None) -> str:
        rows = (row for row in verification.rows if row.ok == ok)
        return ", ".join(r.device for r in rows if (r.cause if r.cause in _WHY else None) == cause)

    raising = [row.device for row in verification.rows if row.raised]
    if (wrong := devices(ok=False)) == ", ".join(raising) != "":
        agrees = f", but agrees with the reference on {right}" if (right := devices(True)) else ""
        return f"Failed: it raises on {wrong}{agrees}."
    if wrong:
        return f"Failed: no agreement with the reference on {wrong}."
    for cause, why in _WHY.items():
        if affected := devices(False, cause):
            return f"Not verified: {why} on {affected}."
    if verification.is_own_reference and devices(ok=True) == "cpu":
        return "Nothing to check: only the CPU ran, and its own result is the reference."
    tf32 = ", as far as TF32 allows" if any(row.cause for row in verification.rows) else ""
    verdict = "Partly verified" if partly_checked.among(verification.findings) else "Verified"
    return f"{verdict}: agrees with the reference on {devices(ok=True)}{tf32}."


def _error(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}" if error else "0"


def _row(row: DeviceRow) -> Row:
    errors = map(_error, (row.relative_error, row.largest_error))
    tolerance = "exact" if row.tolerance == 0 else _error(row.tolerance)
    times = map(median_text, (row.host_time, row.resident_time))
    notes = [row.problem, row.worst and f"{'least exact' if row.ok else 'worst'}: {row.worst}"]
    if not row.ok:
        notes.insert(0, row.found_with and f"after timing, with {row.found_with}")
        notes.append(limit_exceeded(row.relative_error, row.largest_error, row.tolerance))
    if count := row.nan_mismatches:
        notes.append(f"NaN or infinity on one side only, in {plural(count, 'element')}")
    result = row.cause if row.cause in (Cause.TF32, Cause.RANDOM) else "ok" if row.ok else "FAILED"
    cells = [*errors, tolerance, *times, result]
    return Row(row.device, cells, "; ".join(filter(None, notes)))


def _overlay(verification: Verification) -> Iterator[Plot]:
    if not (traced := [(row, row.trace) for row in verification.rows if row.trace][:MOST_SERIES]):
        return
    outputs = {trace.output: trace for _, trace in traced}

    def dots(step: int, series: Sequence[float | None]) -> list[Dot]:
        return [Dot(i * step, value) for i, value in enumerate(series) if value is not None]

    def named(name: str, output: str) -> str:
        return name if len(outputs) == 1 else f"{name}, {output}"

    values = [
        Series(named("reference", output), dots(trace.step, trace.expected), Colour.GREY, "line")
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
            name = f"limit for an element, {row.device}"
            errors.append(Series(name, allowed, own.colour, "guide"))
        errors.append(Series("", [dot for dot in inexact if dot.y > limit], Colour.RED, "rings"))
        if row.nan_mismatches:
            count = plural(row.nan_mismatches, "element")
            caption += f" Not drawn: NaN or infinity on {row.device}, in {count}."
    step = traced[0][1].step
    sampled = f"One element in {step:,} is drawn, so a wrong one may be missed." if step > 1 else ""
    title = f"Values of {', '.join(outputs)}"
    yield Plot(title, x, Axis(unit=""), values, sampled + caption, wide=True)
    largest = f"Each dot is the largest error in {step:,} elements. " if step > 1 else ""
    caption = f"{largest}Errors of zero are left out; those over the limit are ringed.{caption}"
    yield Plot("Relative error", x, Axis(unit="", scale="log"), errors, caption, wide=True)


def records(verification: Verification) -> Iterator[Record]:
    for row in verification.rows:
        own = {key: getattr(row, key) for key in _EXPORTED}
        own["verdict"] = row.cause or ("ok" if row.ok else "failed")
        for name, time in (("host data", row.host_time), ("resident", row.resident_time)):
            yield clock_record(f"wall, {name}", time, row.problem or "") | own


VIEW = View(report, records, benchmarks=nothing)
