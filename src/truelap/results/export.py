"""Saving results in the format that a file's name asks for."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from truelap.catalog import to_json
from truelap.render.markdown import to_markdown
from truelap.render.perfetto import to_perfetto
from truelap.render.spreadsheet import to_csv
from truelap.results.base import Result
from truelap.results.trackers import to_bencher, to_github
from truelap.system.writing import destination, write_whole


def _to_html(results: Sequence[Result]) -> str:
    from truelap.render.html.page import to_html

    return to_html(results)


_FORMATS: dict[str, Callable[[Sequence[Result]], str]] = {
    ".json": to_json,
    ".html": _to_html,
    ".md": to_markdown,
    ".csv": to_csv,
}
_FOR_OTHER_TOOLS = {"github": to_github, "bencher": to_bencher, "perfetto": to_perfetto}


def save(
    results: Result | Iterable[Result], path: str | os.PathLike[str], *, format: str | None = None
) -> None:
    """Write one result or several. The extension picks the format; only .json can be loaded.

    `format` can instead ask for another tool's JSON: "perfetto" (a trace), "github"
    (github-action-benchmark) or "bencher".
    """
    items = (
        [results]
        if isinstance(results, Result) or not isinstance(results, Iterable)
        else list(results)
    )
    for item in items:
        if not isinstance(item, Result):
            raise TypeError(f"only truelap's results can be saved, not {type(item).__name__}")
    if format not in (None, *_FOR_OTHER_TOOLS):
        raise ValueError(f"format must be one of {', '.join(_FOR_OTHER_TOOLS)}, not {format!r}")
    target = destination(path, [".json"]) if format else destination(path)
    write = _FOR_OTHER_TOOLS[format] if format else _FORMATS[Path(path).suffix.lower()]
    write_whole(target, write(items).encode())
