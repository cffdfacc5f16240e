"""The figures of `compare` and `truelap diff`: ratios with their intervals."""

from collections.abc import Iterator
from dataclasses import replace

from truelap.core.units import percent, ratio_text
from truelap.features.comparison import view as comparison_report
from truelap.features.comparison.result import Comparison
from truelap.features.regression import view as diff_report
from truelap.features.regression.result import Diff
from truelap.render.blocks import (
    BLUE,
    GREEN,
    GREY,
    MOST_LANES,
    MOST_SERIES,
    RED,
    Axis,
    Block,
    Lane,
    Lanes,
    Plot,
    Series,
    colour_of,
    estimate_bar,
    first_of,
)
from truelap.render.calls import extremes

_COLOURS = {"faster": GREEN, "improved": GREEN, "slower": RED, "regressed": RED}
_COLOURS |= {"equivalent": BLUE, "unchanged": BLUE}
_RATIO = Axis(unit="x", scale="log")


def _ratio(name: str, ratio: float, low: float, high: float, verdict: str) -> Lane:
    dot = ratio, _COLOURS.get(verdict, GREY)
    return Lane(name, f"{ratio_text(ratio)}, {verdict}", interval=(low, high), dot=dot)


def of_comparison(comparison: Comparison) -> Iterator[Block]:
    shown, clock, band = comparison.candidates[:MOST_SERIES], comparison.clock, comparison.band
    left_out = first_of(len(comparison.candidates), MOST_SERIES, "candidates")
    lanes = [estimate_bar(each.name, each.time, colour_of(i)) for i, each in enumerate(shown)]
    yield Lanes(f"{clock.capitalize()} time", Axis(), lanes, left_out)
    ratios = [
        Lane(each.name, "outputs differ")
        if each.outputs_differ
        else _ratio(each.name, each.ratio.median, each.ratio.low, each.ratio.high, each.verdict)
        for each in shown[1:]
    ]
    caption = (
        f"With 95% intervals; left is faster. Within the band, {percent(band)}, is equivalent."
    )
    title, within = f"Time over that of {shown[0].name}", (1 / (1 + band), 1 + band)
    yield Lanes(title, _RATIO, ratios, caption, rules=[1], band=within)
    yield replace(comparison_report.grid(comparison), title="On each clock", setting="")
    rounds = [
        Series(each.name, extremes(each.time.samples, 1), colour_of(i), "dots")
        for i, each in enumerate(shown)
    ]
    times = Axis(scale="either", from_zero=False)
    yield Plot("Round by round", Axis("round", "#"), times, rounds, wide=True)


def of_diff(diff: Diff) -> Iterator[Block]:
    lanes = [
        _ratio(row.name, row.ratio, row.low, row.high, row.status)
        for row in diff.rows
        if row.ratio and row.low is not None and row.high is not None
    ]
    if lanes:
        caption = f"Left is faster. The band is the limit, {percent(diff.fail_above)}."
        caption += first_of(len(lanes), MOST_LANES, "benchmarks")
        band = 1 / (1 + diff.fail_above), 1 + diff.fail_above
        yield Lanes("New time over old", _RATIO, lanes[:MOST_LANES], caption, rules=[1], band=band)
    yield replace(diff_report.grid(diff), title="Benchmarks", setting="")
