"""Saving results in the format that a file's name asks for."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from truelap.report.pages import to_html, to_markdown
from truelap.report.table import to_csv
from truelap.report.trackers import to_bencher, to_github
from truelap.results.base import Result
from truelap.results.store import to_json
from truelap.system.writing import destination, write_whole

_FORMATS: dict[str, Callable[[Sequence[Result]], str]] = {
    ".json": to_json,
    ".html": to_html,
    ".md": to_markdown,
    ".csv": to_csv,
}
_TRACKERS = {"github": to_github, "bencher": to_bencher}


def save(
    results: Result | Iterable[Result], path: str | os.PathLike[str], *, format: str | None = None
) -> None:
    """Write one result or several. The extension picks the format; only .json can be loaded.

    `format` can instead ask for the JSON of "github" (github-action-benchmark) or "bencher".
    """
    items = (
        [results]
        if isinstance(results, Result) or not isinstance(results, Iterable)
        else list(results)
    )
    for item in items:
        if not isinstance(item, Result):
            raise TypeError(f"only truelap's results can be saved, not {type(item).__name__}")
    if format not in (None, *_TRACKERS):
        raise ValueError(f"format must be one of {', '.join(_TRACKERS)}, not {format!r}")
    target = destination(path, [".json"]) if format else destination(path)
    write = _TRACKERS[format] if format else _FORMATS[Path(path).suffix.lower()]
    write_whole(target, write(items).encode())
