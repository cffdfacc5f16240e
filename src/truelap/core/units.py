"""Numbers and names as they appear in findings and reports."""

from enum import Enum

_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


class Word(str, Enum):
    """An enumeration whose members equal their text, and print and are saved as that text."""

    __str__, __repr__ = str.__str__, str.__repr__


def duration(seconds: float) -> str:
    """A time to three significant digits, in the unit that suits it, as in `1.25 ms`."""
    if seconds == 0:
        return "0 s"
    rounded = float(f"{seconds:.3g}") or seconds
    size, unit = unit_of_time(rounded)
    value = round(rounded / size, 6)
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def long_duration(seconds: float) -> str:
    """A rough time that may be long, as in `3.5 hours`."""
    units = ((86_400, "day"), (3_600, "hour"), (60, "minute"), (1, "second"))
    size, unit = next((pair for pair in units if seconds >= 2 * pair[0]), units[-1])
    return plural(float(f"{seconds / size:.2g}"), unit)


def unit_of_time(seconds: float) -> tuple[float, str]:
    """The unit that suits a time: its length in seconds, and its symbol."""
    return next((pair for pair in _UNITS if seconds >= pair[0]), _UNITS[-1])


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}." if clause else ""


def plural(count: float, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number(count)} {noun}{ending}"


def number(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 or count % 1 == 0 else f"{count:.3g}"


def amount(value: float, unit: str) -> str:
    """Three significant digits with a decimal prefix, as in `4.25 TB/s`."""
    rounded = float(f"{value:.3g}")
    power = sum(rounded >= 1000**step for step in range(1, len(_PREFIXES)))
    return f"{rounded / 1000**power:.3g} {_PREFIXES[power]}{unit}"


def times(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio < 9.95 else f"{ratio:,.0f}x"


def percent(share: float) -> str:
    if 9.995 <= share < 1e6 or 0 < share < 1e-6:  # which would otherwise get an exponent
        return f"{100 * share:,.0f}%"
    return f"{100 * share:.3g}%" if share >= 0.1 else f"{100 * share:.2g}%"


def ratio_text(ratio: float) -> str:
    return f"{_ratio(ratio)}x"


def ratio_range(low: float, high: float) -> str:
    return f"{_ratio(low)} to {_ratio(high)}x"


def _ratio(ratio: float) -> str:
    """A ratio's digits: three decimals near 1, where tenths of a percent matter."""
    if 0.8 < ratio < 1.25:
        return f"{ratio:.3f}"
    return f"{ratio:,.0f}" if 99.95 <= ratio < 1e9 else f"{ratio:#.3g}"


def duration_or_dash(seconds: float | None) -> str:
    return "-" if seconds is None else duration(seconds)
