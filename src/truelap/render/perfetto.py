"""Timelines in the Trace Event format, which ui.perfetto.dev and chrome://tracing open."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from truelap.features.comparison.result import Comparison
from truelap.features.timers.result import Methods
from truelap.features.timing.result import Timing
from truelap.features.training.result import Run
from truelap.render.layout import printable
from truelap.results.base import Result
from truelap.trace.timeline import HOST, Span, Timeline, Track

_Event = dict[str, Any]


def to_perfetto(results: Sequence[Result]) -> str:
    """A process for each call or rank, and in it a thread for each track."""
    if not (found := [each for result in results for each in _timelines(result)]):
        raise ValueError(
            "there is no timeline to export: only the results of bench, compare and run have one"
        )
    origins: dict[object, float] = {}
    for _, timeline, job in found:
        origins[job] = min(origins.get(job, timeline.began or 0.0), timeline.began or 0.0)
    events: list[_Event] = []
    for process, (name, timeline, job) in enumerate(found, 1):
        events += _process(process, name, timeline, (timeline.began or 0.0) - origins[job])
    return json.dumps({"traceEvents": events}, allow_nan=False, separators=(",", ":")) + "\n"


def _timelines(result: Result) -> Iterator[tuple[str, Timeline, object]]:
    """Each with its name, and a key that those on one clock share."""
    if isinstance(result, Run) and result.timeline:
        rank = result.rank if result.rank and result.rank.size > 1 else None
        name = f"{result.name}, rank {rank.number}" if rank else result.name
        yield name, result.timeline, (rank.job, rank.size) if rank else id(result)
    elif isinstance(result, Timing):
        for own in result.ranks or [result]:
            name = result.name if own.rank is None else f"{result.name}, rank {own.rank}"
            yield name, own.timeline or _untraced(own), id(own)
    elif isinstance(result, Methods):
        yield from _timelines(result.timing)
    elif isinstance(result, Comparison):
        for candidate in result.candidates:
            yield from _timelines(candidate.timing)


def _untraced(timing: Timing) -> Timeline:
    host = Track(HOST, (0.0,), (timing.host.median,), (0,), ("the call, by its median",))
    return Timeline((host,), f"No GPU work was traced: {timing.methods.get('device')}")


def _process(process: int, name: str, timeline: Timeline, offset: float) -> Iterator[_Event]:
    def about(what: str, thread: int, **facts: object) -> _Event:
        return {"ph": "M", "name": what, "pid": process, "tid": thread, "args": facts}

    yield about("process_name", 0, name=printable(name))
    yield about("process_sort_index", 0, sort_index=process)
    yield about("process_labels", 0, labels=printable(timeline.method))
    rows = [(t.name, row) for t in timeline.tracks for row in _rows(t)]
    for order, (track, spans) in enumerate(rows, 1):
        thread = 1000 * process + order  # Perfetto takes a thread's number to be unique
        yield about("thread_name", thread, name=printable(track))
        yield about("thread_sort_index", thread, sort_index=order)
        for label, start, end in spans:
            began, ended = (round(1e6 * (offset + moment), 3) for moment in (start, end))
            times = {"ts": began, "dur": round(ended - began, 3)}
            yield {"ph": "X", "name": printable(label), "pid": process, "tid": thread, **times}


def _rows(spans: Track) -> list[list[Span]]:
    """A viewer drops slices that overlap in part, as kernels that start early do."""
    rows: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        row = next((row for row in rows if row[-1].end <= span.start + 2e-9), None)
        if row is None:
            rows.append([span])
        else:
            row[-1] = row[-1]._replace(end=min(row[-1].end, span.start))
            row.append(span)
    return rows
