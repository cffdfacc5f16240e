"""Reports as HTML and Markdown, where users' text stays text."""

import html
import re
from collections.abc import Sequence

from truelap.report.grid import as_markdown, escaped
from truelap.report.summary import across_processes, worth_showing
from truelap.report.text import conclusion, grid_of, render
from truelap.results.base import Result


def html_fragment(result: Result) -> str:
    return f"<pre>{html.escape(render(result))}</pre>"


def to_html(results: Sequence[Result]) -> str:
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width">',
            '<meta name="color-scheme" content="light dark">\n<title>truelap</title>',
            *map(html_fragment, worth_showing(results)),
            "</html>\n",
        ]
    )


def to_markdown(results: Sequence[Result]) -> str:
    across = across_processes(results, "each is shown below")
    return "\n".join(
        [*(as_markdown(across) if across else ()), *map(_markdown, worth_showing(results))]
    )


def _markdown(result: Result) -> str:
    if not (grid := grid_of(result)):
        return _fenced(render(result))
    findings = (f"- **{escaped(f.code)}** {escaped(f.message)}" for f in result.findings)
    return "\n".join([escaped(conclusion(result)), "", *as_markdown(grid), *findings, ""])


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}\n"
