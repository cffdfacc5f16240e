"""Timelines in the Trace Event format, which ui.perfetto.dev and chrome://tracing open."""

import json
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from truelap.render.text import printable
from truelap.trace.timeline import Span, Timeline, Track

_Event = dict[str, Any]


class NamedTimeline(NamedTuple):
    name: str
    timeline: Timeline
    clock: Hashable  # timelines with an equal key, such as a job's ranks, are aligned in time


def to_perfetto(timelines: Sequence[NamedTimeline]) -> str:
    """The trace as JSON, with a process for each timeline and a thread for each of its tracks."""
    origins: dict[Hashable, float] = {}
    for _, timeline, clock in timelines:
        origins[clock] = min(origins.get(clock, math.inf), timeline.began or 0.0)
    events: list[_Event] = []
    for process, (name, timeline, clock) in enumerate(timelines, 1):
        events += _process(process, name, timeline, (timeline.began or 0.0) - origins[clock])
    return json.dumps({"traceEvents": events}, allow_nan=False, separators=(",", ":")) + "\n"


def _process(process: int, name: str, timeline: Timeline, offset: float) -> Iterator[_Event]:
    def metadata(what: str, thread: int, **facts: object) -> _Event:
        return {"ph": "M", "name": what, "pid": process, "tid": thread, "args": facts}

    yield metadata("process_name", 0, name=printable(name))
    yield metadata("process_sort_index", 0, sort_index=process)
    yield metadata("process_labels", 0, labels=printable(timeline.method))
    rows = [(t.name, row) for t in timeline.tracks for row in _rows(t)]
    for order, (track, spans) in enumerate(rows, 1):
        thread = 1000 * process + order  # Perfetto needs thread ids to differ across processes
        yield metadata("thread_name", thread, name=printable(track))
        yield metadata("thread_sort_index", thread, sort_index=order)
        for label, start, end in spans:
            began, ended = (round(1e6 * (offset + moment), 3) for moment in (start, end))
            times = {"ts": began, "dur": round(ended - began, 3)}
            yield {"ph": "X", "name": printable(label), "pid": process, "tid": thread, **times}


def _rows(spans: Track) -> list[list[Span]]:
    """Put overlapping spans (kernels that start early) in extra rows, or a viewer drops them."""
    rows: list[list[Span]] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        row = next((row for row in rows if row[-1].end <= span.start + 2e-9), None)
        if row is None:
            rows.append([span])
        else:
            row[-1] = row[-1]._replace(end=min(row[-1].end, span.start))
            row.append(span)
    return rows
