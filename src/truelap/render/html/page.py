"""Putting results into the template, which escapes all text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from truelap._version import VERSION
from truelap.render.blocks import Report
from truelap.render.html import drawing, trees
from truelap.render.text import printable, to_text

_MOST_SECTIONS = 40  # results shown in full, so that the page opens quickly; the rest are listed
_ROOM_FOR_SECTIONS = 3_000_000  # characters of HTML for those results, for the same reason
_MOST_ROWS = 15_000  # in a table or in the list of results, for the same reason
_MOST_LINES = 500  # in the copy of a report as text, for the same reason
_LONGEST_ENTRY = 200  # characters of a name or a verdict in the list, so that it stays a few lines


def html_fragment(report: Report) -> str:
    """One report for a notebook, in the colours of the notebook's theme."""
    return str(_macros().fragment(_section(report)))


def to_html(reports: Sequence[Report], overview: Report | None = None) -> str:
    """A whole page. Of many reports, those that need attention are drawn and the rest listed."""
    sections, room = {}, _ROOM_FOR_SECTIONS
    by_urgency = sorted(range(len(reports)), key=lambda i: (reports[i].ok, not reports[i].findings))
    for i in by_urgency[:_MOST_SECTIONS]:
        if room > 0:
            sections[i] = _section(reports[i])
            room -= len(sections[i])
    entries = [
        {
            "name": _shortened_in_the_middle(report.title),
            "verdict": _shortened_in_the_middle(report.verdict),
            "codes": " ".join(dict.fromkeys(code for code, _, _ in report.findings)),
            "section": sections.get(i),
        }
        for i, report in enumerate(reports)
        if i < _MOST_ROWS or i in sections
    ]
    return f"{_macros().page(entries, len(reports), len(sections), overview, VERSION)}\n"


def _section(report: Report) -> Markup:
    report = replace(report, blocks=list(report.blocks))
    lines = to_text(report).split("\n")
    if len(lines) > _MOST_LINES:
        lines = [*lines[:_MOST_LINES], "... `truelap report` shows all of a saved result."]
    return Markup(_macros().section(report, lines))


def _shortened_in_the_middle(words: str) -> str:
    """Cut long text in the middle, since names often differ only at their ends."""
    half = _LONGEST_ENTRY // 2
    return words if len(words) <= _LONGEST_ENTRY else f"{words[:half]}...{words[-half:]}"


@cache
def _macros() -> Any:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals |= {"drawing": drawing, "trees": trees, "MOST_ROWS": _MOST_ROWS}
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment.get_template("page.html").module
