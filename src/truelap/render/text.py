"""A report as plain text, 80 columns wide: its blocks, its findings, and last its verdict."""

import math
import textwrap
import unicodedata
from collections.abc import Iterator
from itertools import accumulate, zip_longest

from truelap.render.blocks import Code, Facts, Report, Table

WIDTH = 80  # columns, so that a report fits any terminal
_BAR_WIDTH = 16  # characters in the longest bar, which leaves room for the figures
_NAME_WIDTH = 10  # characters in the narrowest column of names, so that most blocks line up
_ROOM_FOR_A_NOTE = 30  # characters; with less, a note goes beneath its row


def to_text(report: Report) -> str:
    title, setting = printable(report.title), printable(report.setting)
    lines = [f"{title}  {setting}".rstrip()]
    if len(title) + len(setting) + 2 > WIDTH:
        lines = [*wrap("", title), *wrap("  ", setting)]
    for block in report.blocks:
        if isinstance(block, Table):
            lines += _table(block)
        elif isinstance(block, Facts):
            lines += _facts(block)
        elif isinstance(block, Code):
            lines += wrap("  ", block.title)
            lines += (part for line in block.lines for part in wrap("    ", line, 8))
    for code, message, remedy in report.findings:
        lines += wrap("! ", f"{code}: {message} {remedy}")
    return folded("\n".join([*lines, *wrap("", report.verdict)]))


def bars(table: Table) -> list[str]:
    """Each row's bar in block characters, or no bars if fewer than two rows have one."""
    lengths = [sum(piece.end - piece.start for piece in row.pieces) for row in table.rows]
    longest = max([0.0, *lengths, *table.axis.spans])
    if sum(bool(row.pieces) for row in table.rows) < 2 or not 0 < longest < math.inf:
        return []
    return ["█" * round(_BAR_WIDTH * max(0.0, length / longest)) for length in lengths]


def _facts(facts: Facts) -> Iterator[str]:
    lines = [(label, text) for label, text in facts.lines if text]
    yield from wrap("  ", facts.title if lines else "")
    indent = "    " if facts.title else "  "
    for label, text in lines:
        prefix = f"{indent}{printable(label):<{_NAME_WIDTH + 1}} "
        yield from wrap(prefix, text, None if len(prefix) <= WIDTH - _ROOM_FOR_A_NOTE else 4)


def _table(table: Table) -> Iterator[str]:
    if not table.rows:
        return
    indent = "  " if table.title else ""
    indents = ["", *(indent + " " * row.indent for row in table.rows)]
    bare = [table.title, *(row.name.lstrip(" ") for row in table.rows)]
    names = [spaces + printable(name) for spaces, name in zip(indents, bare, strict=True)]
    grid = [list(map(printable, cells)) for cells in (table.header, *(r.cells for r in table.rows))]
    widths = [max(map(len, column)) for column in zip_longest(*grid, fillvalue="")]
    room = max(1, WIDTH - 2 - sum(width + 2 for width in widths))
    fitting = [len(name) for name in names[0 if table.header else 1 :] if len(name) <= room]
    name_width = min(room, max([_NAME_WIDTH, *fitting]))
    drawn = bars(table) if name_width + _BAR_WIDTH + 2 <= room else []
    notes = ["", *(row.note for row in table.rows)]
    rows = zip_longest(indents, names, grid, notes, ["", *drawn], fillvalue="")
    for spaces, name, cells, note, bar in rows:
        if len(name) > name_width:  # names often differ only at their ends, so none is cut
            yield from wrap(f"  {spaces}", name.removeprefix(spaces))
            name = ""
        line = f"  {name:<{name_width}}"
        line += "".join(f"  {cell:>{w}}" for cell, w in zip_longest(cells, widths, fillvalue=""))
        line += f"  {bar:<{_BAR_WIDTH}}" if drawn else ""
        if note and WIDTH - len(line) - 2 >= _ROOM_FOR_A_NOTE:
            yield from wrap(f"{line}  ", note) or [line.rstrip()]
        else:
            yield from filter(None, (line.rstrip(), *wrap(f"    {spaces}", note)))


def printable(text: str) -> str:
    """Escape control characters, so that text from users and files cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp") else c
        for c in text
    )


def shortened(text: str, room: int) -> str:
    text = printable(text)
    return text if len(text) <= room else f"{text[: room - 3]}..."


def wrap(prefix: str, text: str, indent: int | None = None) -> list[str]:
    hanging = " " * (len(prefix) if indent is None else indent)
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=prefix,
        subsequent_indent=hanging,
        break_on_hyphens=False,
    )


def folded(text: str) -> str:
    """Break any line that is still wider than WIDTH, as one with double-width characters can be."""
    lines = []
    for line in text.split("\n"):
        while (fitting := _characters_that_fit(line)) < len(line):
            space = line.rfind(" ", 3 * fitting // 4, fitting + 1)
            lines.append(line[: fitting if space < 0 else space])
            line = f"  {line[len(lines[-1]) :].lstrip()}"
        lines.append(line)
    return "\n".join(lines)


def _characters_that_fit(line: str) -> int:
    if line.isascii():
        return WIDTH
    columns = accumulate(1 + (unicodedata.east_asian_width(c) in "WF") for c in line[:WIDTH])
    return sum(used <= WIDTH for used in columns)
