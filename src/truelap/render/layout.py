"""The pieces that all text reports are made of."""

import textwrap
import unicodedata
from itertools import accumulate

from truelap.core.stats.series import INTERVAL_BATCHES
from truelap.core.units import duration
from truelap.results.base import Estimate

WIDTH = 80
SKEWED = 1.25
_BAR = 16
_LABEL = 14


def printable(text: str) -> str:
    """Text from users and files, on one line and with terminal escapes spelt out."""
    if text.isprintable():
        return text
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp") else c
        for c in text
    )


def shortened(text: str, room: int) -> str:
    text = printable(text)
    return text if len(text) <= room else f"{text[: room - 3]}..."


def wrap(lead: str, text: str, indent: int | None = None) -> list[str]:
    hanging = " " * (len(lead) if indent is None else indent)
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=lead,
        subsequent_indent=hanging,
        break_on_hyphens=False,
    )


def folded(text: str) -> str:
    """With a break in any line that is still too long, as those with wide characters can be."""
    lines = []
    for line in text.split("\n"):
        while (fitting := _fitting(line)) < len(line):
            space = line.rfind(" ", 3 * fitting // 4, fitting + 1)
            lines.append(line[: fitting if space < 0 else space])
            line = f"  {line[len(lines[-1]) :].lstrip()}"
        lines.append(line)
    return "\n".join(lines)


def _fitting(line: str) -> int:
    if line.isascii():
        return WIDTH
    columns = accumulate(1 + (unicodedata.east_asian_width(c) in "WF") for c in line[:WIDTH])
    return sum(used <= WIDTH for used in columns)


def label(name: str) -> str:
    return f"  {printable(name)} ".ljust(_LABEL)


def heading(name: str, setting: str) -> list[str]:
    name, setting = printable(name), printable(setting)
    if len(name) + len(setting) + 2 <= WIDTH:
        return [f"{name}  {setting}".rstrip()]
    return [*wrap("", name), *wrap("  ", setting)]


def bar(value: float, longest: float, least: int = 1) -> str:
    length = max(least, round(_BAR * min(1, value / longest))) if longest else 0
    return f"{'█' * length:<{_BAR}}"


def spread(clock: Estimate) -> str:
    low, high = duration(clock.low), duration(clock.high)
    if low.split()[1] == high.split()[1]:
        low = low.split()[0]
    if len(clock.samples) == 1:
        return "1 sample"
    if len(clock.samples) < INTERVAL_BATCHES:
        return f"{low} to {high}, range of {len(clock.samples)}"
    # A median hides a cost that comes only now and then.
    mean = f", mean {duration(clock.mean)}" if clock.mean > SKEWED * clock.median else ""
    return f"{low} to {high}{mean}"
