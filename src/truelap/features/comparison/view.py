"""The report of `compare`."""

from collections.abc import Iterator

from truelap.core.units import duration, percent, plural, ratio_range, ratio_text
from truelap.features.comparison.result import Candidate, Comparison
from truelap.render.grid import Grid, Row

_ORDER_MATTERS = 0.05


def grid(comparison: Comparison) -> Grid:
    first = comparison.candidates[0]
    others = [clock for clock in first.clocks if clock != comparison.clock]
    header = ["", comparison.clock, "ratio", "95% interval", "verdict", *others]
    rows = []
    for candidate in comparison.candidates:
        judged = ["", "", "baseline"] if candidate is first else _judged(candidate)
        times = [
            duration(candidate.clocks[c].time.median) if c in candidate.clocks else ""
            for c in others
        ]
        rows.append(Row([candidate.name, duration(candidate.time.median), *judged, *times]))
    hardware = ", ".join(dict.fromkeys(c.timing.hardware for c in comparison.candidates))
    setting = f"{hardware}, {first.timing.cache} cache"
    return Grid(comparison.name, setting, header, rows, list(_footer(comparison)))


def conclusion(comparison: Comparison) -> str:
    first, *others = comparison.candidates
    parts = [_sentence(candidate, first.name, comparison.band) for candidate in others]
    return f"By {comparison.clock} time, {'; '.join(parts)}."


def _judged(candidate: Candidate) -> list[str]:
    if candidate.outputs_differ:
        return ["", "", "outputs differ"]
    ratio = candidate.ratio
    return [ratio_text(ratio.median), ratio_range(ratio.low, ratio.high), candidate.verdict]


def _footer(comparison: Comparison) -> Iterator[tuple[str, str]]:
    methods, rounds = comparison.methods, len(comparison.candidates[0].ratio.samples)
    yield "judged on", f"{comparison.clock} time ({methods.get('clock')})"
    yield "method", f"{plural(rounds, 'paired round')} in random order; {methods.get('stop')}"
    yield "outputs", methods.get("outputs", "")
    for candidate in comparison.candidates[1:]:
        effect = candidate.order_effect
        if effect and rounds >= 30 and abs(effect - 1) > _ORDER_MATTERS:
            yield (
                "order",
                f"the ratio of {candidate.name} is {ratio_text(effect)} when it runs later",
            )


def _sentence(candidate: Candidate, first: str, band: float) -> str:
    name, ratio = candidate.name, candidate.ratio.median
    if candidate.outputs_differ:
        return f"{name} cannot be judged, as it returns something other than {first} does"
    if candidate.verdict == "equivalent":
        return f"{name} is equivalent to {first}, within {percent(band)}"
    if candidate.verdict == "inconclusive" or not ratio:
        return f"{name} against {first} is inconclusive"
    factor = max(ratio, 1 / ratio)
    size = percent(factor - 1) if factor < 1.5 else ratio_text(factor)
    return f"{name} is {size} {candidate.verdict} than {first}"
