"""The view of `compare`."""

from collections.abc import Iterator
from dataclasses import replace

from truelap.core.units import duration, percent, plural, ratio_range, ratio_text
from truelap.features.comparison import kernel_changes
from truelap.features.comparison.result import Candidate, Comparison
from truelap.features.timing import view_parts
from truelap.features.timing.view import as_benchmark, conclusion, timelines
from truelap.render import blocks, plots
from truelap.render.blocks import Block, Chart, Charts, Facts, Report, Row, Table
from truelap.render.perfetto import NamedTimeline
from truelap.render.plots import MOST_SERIES, Axis, Colour, Plot, Series, colour_of
from truelap.render.spreadsheet import Record, clock_record
from truelap.results.base import Benchmark, View
from truelap.results.verdicts import Speed

OUTPUTS_DIFFER = "its outputs differ from the first candidate's"
REPLAYS = "it replays a stored result"
_ORDER_MATTERS = 0.05  # relative change of a ratio with the running order; less is not shown
_ROUNDS_TO_SEE_ORDER = 30  # with fewer, noise looks like an effect of the order
_COLOURS = {Speed.FASTER: Colour.GREEN, Speed.SLOWER: Colour.RED, Speed.EQUIVALENT: Colour.BLUE}


def report(comparison: Comparison) -> Report:
    hardware = ", ".join(dict.fromkeys(c.timing.hardware for c in comparison.candidates))
    setting = f"{hardware}, {comparison.candidates[0].timing.cache} cache"
    return Report(comparison.name, setting, _conclusion(comparison), _blocks(comparison))


def _blocks(comparison: Comparison) -> Iterator[Block]:
    yield Charts(_charts(comparison))
    first, rows = comparison.candidates[0], []
    others = [clock for clock in first.clocks if clock != comparison.clock]
    for each in comparison.candidates:
        judged = ["", "", Speed.BASELINE] if each is first else _judged(each)
        times = [duration(each.clocks[c].time.median) if c in each.clocks else "" for c in others]
        rows.append(Row(each.name, [duration(each.time.median), *judged, *times]))
    yield Table("", rows, [comparison.clock, "ratio", "95% interval", "verdict", *others])
    yield Facts(list(_facts(comparison)))
    yield from kernel_changes.blocks(comparison)
    for timing in (each.timing for each in comparison.candidates):
        if further := list(view_parts.blocks(timing)):  # only if options asked for them
            yield Facts([("verdict", conclusion(timing))], f"{timing.name}, by itself")
            yield from further


def _conclusion(comparison: Comparison) -> str:
    first, *others = comparison.candidates
    parts = [_sentence(candidate, first.name, comparison.band) for candidate in others]
    return f"By {comparison.clock} time, {'; '.join(parts)}."


def _judged(candidate: Candidate) -> list[str]:
    ratio, verdict = candidate.ratio, _verdict(candidate, candidate.verdict)
    return [ratio_text(ratio.median), ratio_range(ratio.low, ratio.high), verdict]


def _verdict(candidate: Candidate, speed: Speed) -> str:
    if candidate.is_wrong:
        return "cached result" if candidate.replays else "outputs differ"
    return speed


def _facts(comparison: Comparison) -> Iterator[tuple[str, str]]:
    methods, rounds = comparison.methods, len(comparison.candidates[0].ratio.samples)
    yield "judged on", f"{comparison.clock} time ({methods.get('clock')})"
    yield "method", f"{plural(rounds, 'paired round')} in random order; {methods.get('stop')}"
    yield "outputs", methods.get("outputs", "")
    for candidate in comparison.candidates[1:]:
        effect = candidate.order_effect
        if effect and rounds >= _ROUNDS_TO_SEE_ORDER and abs(effect - 1) > _ORDER_MATTERS:
            later = f"when it runs after {comparison.candidates[0].name}"
            yield "order", f"{candidate.name}'s ratio changes by {ratio_text(effect)} {later}"


def _sentence(candidate: Candidate, first: str, band: float) -> str:
    name, ratio = candidate.name, candidate.ratio.median
    if candidate.is_wrong:
        why = "it replays a stored result" if candidate.replays else "its outputs differ"
        return f"{name} takes {ratio_text(ratio)} the time of {first}, which is no speed-up: {why}"
    precision = candidate.lower_precision
    return _speed(candidate, first, band) + (f", but in {precision}" if precision else "")


def _speed(candidate: Candidate, first: str, band: float) -> str:
    name, ratio = candidate.name, candidate.ratio.median
    if candidate.verdict == Speed.EQUIVALENT:
        return f"{name} is equivalent to {first}, within {percent(band)}"
    if candidate.verdict == Speed.INCONCLUSIVE or not ratio:
        return f"{name} against {first} is inconclusive"
    factor = max(ratio, 1 / ratio)
    size = percent(factor - 1) if factor < 1.5 else ratio_text(factor)
    return f"{name} is {size} {candidate.verdict} than {first}"


def _charts(comparison: Comparison) -> Iterator[Chart]:
    shown, band = comparison.candidates[:MOST_SERIES], comparison.band
    left_out = plots.only_some(len(comparison.candidates), MOST_SERIES, "candidates")
    times = [blocks.estimate_bar(c.name, c.time, colour_of(i)) for i, c in enumerate(shown)]
    yield Table(f"{comparison.clock.capitalize()} time", times, caption=left_out)
    ratios = []
    for c in shown[1:]:
        if not c.is_wrong:
            interval, colour = (c.ratio.low, c.ratio.high), _COLOURS.get(c.verdict)
            ratios.append(blocks.ratio_row(c.name, c.ratio.median, interval, c.verdict, colour))
    caption = f"With 95% intervals; left is faster. Within {percent(band)} counts as equivalent."
    title, within = f"Time over that of {shown[0].name}", (1 / (1 + band), 1 + band)
    yield Table(title, ratios, (), Axis(unit="x", scale="log"), caption, rules=[1], band=within)
    rounds = [
        Series(each.name, plots.extremes(each.time.samples, 1), colour_of(i), "dots")
        for i, each in enumerate(shown)
    ]
    clock = Axis(scale="either", from_zero=False)
    yield Plot("Round by round", Axis("round", "#"), clock, rounds, wide=True)


def records(comparison: Comparison) -> Iterator[Record]:
    for each in comparison.candidates:
        timing = each.timing
        shared = {"candidate": each.name, "hardware": timing.hardware, "cache": timing.cache}
        for clock, judged in each.clocks.items():
            row = clock_record(clock, judged.time, "paired rounds") | shared
            row["verdict"] = _verdict(each, judged.verdict)
            if each is comparison.candidates[0]:
                row["verdict"] = Speed.BASELINE
            ratio = judged.ratio
            yield row | {"ratio": ratio.median, "ratio_low": ratio.low, "ratio_high": ratio.high}


def benchmarks(comparison: Comparison) -> Iterator[Benchmark]:
    for each in comparison.candidates:
        made = as_benchmark(each.paired_timing(), f"{comparison.name}: {each.name}", comparison)
        broken = OUTPUTS_DIFFER if each.outputs_differ else REPLAYS if each.replays else None
        yield replace(made, broken=broken)


def _timelines(comparison: Comparison) -> Iterator[NamedTimeline]:
    return (found for each in comparison.candidates for found in timelines(each.timing))


VIEW = View(report, records, benchmarks, _timelines)
