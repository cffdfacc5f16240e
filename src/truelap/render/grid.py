"""A table of text, for the terminal or for Markdown."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truelap.render.layout import WIDTH, printable, wrap

_MARKUP = re.compile(r"[\\`*_{}\[\]|~#!$]|(?<=\w):(?=\S)")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;"}


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    note: str = ""
    """Too long for a cell of the terminal's table, so it goes beneath."""


@dataclass(frozen=True)
class Grid:
    """The first column holds names, and the others short text."""

    title: str
    setting: str
    header: Sequence[str]
    rows: Sequence[Row]
    footer: Sequence[tuple[str, str]] = ()
    """Labelled lines beneath."""


def as_text(grid: Grid) -> Iterator[str]:
    table = [
        [printable(cell) for cell in row] for row in (grid.header, *(r.cells for r in grid.rows))
    ]
    widths = [max(len(row[i]) for row in table) for i in range(len(grid.header))]
    room = max(1, WIDTH - 2 - sum(width + 2 for width in widths[1:]))
    room = min(
        room, max(len(row[0]) for row in table if len(row[0]) <= max(room, len(table[0][0])))
    )
    for (name, *cells), note in zip(table, ["", *(row.note for row in grid.rows)], strict=True):
        if len(name) > room:  # names often differ only at their ends, so none is cut
            yield from wrap("  ", name)
            name = ""
        rest = "".join(f"  {cell:>{width}}" for cell, width in zip(cells, widths[1:], strict=True))
        if line := f"  {name:<{room}}{rest}".rstrip():
            yield line
        yield from wrap("    ", note)


def as_markdown(grid: Grid) -> Iterator[str]:
    noted = any(row.note for row in grid.rows)
    yield f"**{escaped(grid.title) or '-'}** {escaped(grid.setting)}\n"
    yield _markdown_row([*grid.header, *["note"] * noted])
    yield "| --- |" + " ---: |" * (len(grid.header) - 1) + " --- |" * noted
    for row in grid.rows:
        yield _markdown_row([*row.cells, *[row.note] * noted])
    yield ""
    yield from (f"- {escaped(label)}: {escaped(text)}" for label, text in grid.footer)


def escaped(text: str) -> str:
    """Inert in Markdown: no markup, no HTML, and no mention of a user."""
    marked = _MARKUP.sub(lambda found: rf"\{found[0]}", printable(text).strip())
    return re.sub("[&<>@]", lambda found: _ENTITIES[found[0]], marked)


def _markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(escaped, cells))} |"
