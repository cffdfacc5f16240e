"""Reports as Markdown, where users' text stays text."""

import re
from collections.abc import Sequence

from truelap.render.grid import as_markdown, escaped
from truelap.render.text import conclusion, grid_of, render
from truelap.results.base import Result
from truelap.results.summary import across_processes, worth_showing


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
