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
    clock: Hashable
    """Timelines with the same key were on one clock, as the ranks of a job are, and are aligned."""


def to_perfetto(found: Sequence[NamedTimeline]) -> str:
    """A process for each timeline, and in it a thread for each track."""
    origins: dict[Hashable, float] = {}
    for _, timeline, clock in found:
        origins[clock] = min(origins.get(clock, math.inf), timeline.began or 0.0)
    events: list[_Event] = []
    for process, (name, timeline, clock) in enumerate(found, 1):
        events += _process(process, name, timeline, (timeline.began or 0.0) - origins[clock])
    return json.dumps({"traceEvents": events}, allow_nan=False, separators=(",", ":")) + "\n"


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
