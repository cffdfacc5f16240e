"""A report as Markdown, escaped so that text from users cannot act as markup."""

import re
from collections.abc import Iterator, Sequence

from truelap.render.blocks import Block, Charts, Facts, Report, Table
from truelap.render.text import bars, printable

_MARKUP = re.compile(r"[\\`*_{}\[\]|~#!$]|(?<=\w):(?=\S)")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;"}
_INDENT = "&ensp;"  # Markdown strips a cell's plain spaces


def to_markdown(report: Report) -> str:
    heading = f"**{_escaped(report.title) or '-'}** {_escaped(report.setting)}"
    findings = [
        f"- **{_escaped(code)}** {_escaped(message)} {_escaped(remedy)}"
        for code, message, remedy in report.findings
    ]
    parts = [heading, _escaped(report.verdict), "\n".join(findings), *map(_block, report.blocks)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Charts):
        return ""
    if isinstance(block, Table):
        return "\n".join(_table(block)) if block.rows else ""
    if isinstance(block, Facts):
        lines = (f"- {_escaped(label)}: {_escaped(text)}" for label, text in block.lines if text)
        body = "\n".join(lines)
    else:
        body = "\n".join(f"    {printable(line)}" for line in block.lines)
    return f"**{_escaped(block.title)}**\n\n{body}" if block.title and body else body


def _table(table: Table) -> Iterator[str]:
    def line(indent: int, name: str, cells: Sequence[str], *rest: str) -> str:
        padding = [""] * (width - len(cells))
        texts = " | ".join(map(_escaped, (name, *cells, *padding, *rest)))
        return f"| {_INDENT * indent}{texts} |"

    width = max(len(table.header), *(len(row.cells) for row in table.rows))
    extra = [column for column in (bars(table), [row.note for row in table.rows]) if any(column)]
    yield line(0, table.title, table.header, *[""] * len(extra))
    yield "| --- |" + " ---: |" * width + " --- |" * len(extra)
    for row, *rest in zip(table.rows, *extra, strict=True):
        yield line(row.indent, row.name, row.cells, *rest)


def _escaped(text: str) -> str:
    """Escape Markdown, HTML and @mentions, so that the text is shown as it is."""
    marked = _MARKUP.sub(lambda found: rf"\{found[0]}", printable(text).strip())
    return re.sub("[&<>@]", lambda found: _ENTITIES[found[0]], marked)
