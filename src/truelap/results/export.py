"""Saving results in the format that a file's name asks for."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from truelap.render import markdown, perfetto, spreadsheet
from truelap.render.blocks import Charts
from truelap.render.plots import Plot
from truelap.results.base import Plottable, Result, report_of, view_of
from truelap.results.benchmarks import across_processes, to_bencher, to_github
from truelap.system.writing import PICTURES, destination, write_whole

SCHEMA_VERSION = 1  # of saved JSON; a release refuses files with a higher version than its own


def to_json(results: Sequence[Result]) -> str:
    shared = results[0].environment if results else {}
    entries = [{"kind": result.kind, **_fields(result)} for result in results]
    for entry in entries:
        # A result from another machine, as in a merged file, keeps its own.
        if entry["environment"] == shared:
            del entry["environment"]
    document = {"schema_version": SCHEMA_VERSION, "environment": shared, "results": entries}
    return json.dumps(document, allow_nan=False, default=_fields) + "\n"


def _fields(record: Any) -> dict[str, Any]:
    """A dataclass as a dict. Unlike `asdict`, this does not copy every sample."""
    return {field.name: getattr(record, field.name) for field in fields(record)}


def worth_showing(results: Sequence[Result]) -> list[Result]:
    """The results without those that another one summarises, as a job summarises its ranks."""
    summarised = {view_of(result).summary_of(result) for result in results} - {()}
    return [result for result in results if view_of(result).part_of(result) not in summarised]


def to_html(results: Sequence[Result]) -> str:
    from truelap.render.html import page  # only now, as Jinja is slow to load

    return page.to_html([*map(report_of, worth_showing(results))], across_processes(results, ""))


def to_markdown(results: Sequence[Result]) -> str:
    overview = across_processes(results, "each is shown below")
    reports = [overview, *map(report_of, worth_showing(results))]
    return "\n".join(map(markdown.to_markdown, filter(None, reports)))


def to_csv(results: Sequence[Result]) -> str:
    return spreadsheet.to_csv(
        {"name": result.name, "findings": " ".join(f.code for f in result.findings), **record}
        for result in results
        for record in view_of(result).records(result)
    )


def to_perfetto(results: Sequence[Result]) -> str:
    if not (found := [each for result in results for each in view_of(result).timelines(result)]):
        raise ValueError(
            "there is no timeline to export: only the results of bench, compare and run have one"
        )
    return perfetto.to_perfetto(found)


_FORMATS = {".json": to_json, ".html": to_html, ".md": to_markdown, ".csv": to_csv}
_FOR_OTHER_TOOLS = {"github": to_github, "bencher": to_bencher, "perfetto": to_perfetto}


def save(
    results: Result | Iterable[Result], path: str | os.PathLike[str], *, format: str | None = None
) -> None:
    """Write one result or several. The extension picks the format; only .json can be loaded.

    `format` can instead ask for another tool's JSON: "perfetto" (a trace), "github"
    (github-action-benchmark) or "bencher".
    """
    if isinstance(results, Result) or not isinstance(results, Iterable):
        results = [results]
    items = list(results)
    for item in items:
        if not isinstance(item, Result):
            raise TypeError(f"only truelap's results can be saved, not {type(item).__name__}")
    if format not in (None, *_FOR_OTHER_TOOLS):
        raise ValueError(f"format must be one of {', '.join(_FOR_OTHER_TOOLS)}, not {format!r}")
    target = destination(path, [".json"]) if format else destination(path)
    write = _FOR_OTHER_TOOLS[format] if format else _FORMATS[Path(path).suffix.lower()]
    write_whole(target, write(items).encode())


def plot(result: Result, path: str | os.PathLike[str]) -> None:
    from truelap.render.pictures import to_picture

    target = destination(path, PICTURES)
    if not isinstance(result, Plottable):
        raise ValueError("only a sweep or a verification can be plotted; save others as .html")
    groups = (block for block in report_of(result).blocks if isinstance(block, Charts))
    if not (plots := [c for group in groups for c in group.charts if isinstance(c, Plot)]):
        raise ValueError("there is nothing to plot: no numbers were measured or compared")
    write_whole(target, to_picture(result.name, plots, Path(path).suffix[1:].lower()))
