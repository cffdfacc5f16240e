"""Putting results into the template, which escapes all text."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from truelap._version import VERSION
from truelap.render import text
from truelap.render.html import drawing
from truelap.render.kinds import blocks_of
from truelap.render.layout import printable
from truelap.results.base import Result
from truelap.results.summary import across_processes, worth_showing

# With many results, the rest are only listed.
_MOST_SECTIONS, _ROOM_FOR_SECTIONS = 40, 3_000_000
_MOST_ROWS, _MOST_LINES, _LONGEST_ENTRY = 15_000, 500, 200


class _Entry(NamedTuple):
    name: str
    verdict: str
    codes: str
    ok: bool
    section: Markup | None


def html_fragment(result: Result) -> str:
    """It takes its colours from the notebook around it."""
    return str(_macros().fragment(_section(result)))


def to_html(results: Sequence[Result]) -> str:
    shown, sections, room = worth_showing(results), {}, _ROOM_FOR_SECTIONS
    needs_attention = sorted(range(len(shown)), key=lambda i: (shown[i].ok, not shown[i].findings))
    for i in needs_attention[:_MOST_SECTIONS]:
        if room > 0:
            sections[i] = _section(shown[i])
            room -= len(sections[i])
    entries = [
        _Entry(
            _cut(text.heading_of(result)[0]),
            _cut(text.conclusion(result)),
            " ".join(dict.fromkeys(finding.code for finding in result.findings)),
            result.ok,
            sections.get(i),
        )
        for i, result in enumerate(shown)
        if i < _MOST_ROWS or i in sections
    ]
    across = across_processes(results, "")
    return f"{_macros().page(entries, len(shown), len(sections), across, VERSION)}\n"


def _section(result: Result) -> Markup:
    lines = text.render(result).split("\n")
    if len(lines) > _MOST_LINES:
        lines = [*lines[:_MOST_LINES], "... `truelap report` shows all of a saved result."]
    made: Markup = _macros().section(
        result, *text.heading_of(result), text.conclusion(result), blocks_of(result), lines
    )
    return made


def _cut(words: str) -> str:
    """In the middle, since names often differ only at their ends."""
    half = _LONGEST_ENTRY // 2
    return words if len(words) <= _LONGEST_ENTRY else f"{words[:half]}...{words[-half:]}"


def _machine(environment: dict[str, Any]) -> str:
    packages = environment.get("packages")
    versions = {"Python": environment.get("python"), "truelap": environment.get("truelap")}
    versions = (packages if isinstance(packages, dict) else {}) | versions
    named = (f"{name} {version}" for name, version in versions.items() if version)
    return ", ".join(filter(None, (str(environment.get("cpu") or ""), *named)))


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
    environment.globals |= {"drawing": drawing, "machine": _machine, "MOST_ROWS": _MOST_ROWS}
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment.get_template("page.html").module
