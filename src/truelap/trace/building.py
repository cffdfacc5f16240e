"""From a traced call, or a journal's first steps, to a timeline of bounded size."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from truelap.backends.backend import Activity, TracedCall
from truelap.core.units import plural
from truelap.trace.kernel_names import demangle, shorten
from truelap.trace.timeline import (
    CALL,
    HOST,
    LAPS,
    MOST_SPANS,
    STEPS,
    WAITING,
    WAITS,
    Span,
    Timeline,
    Track,
)

if TYPE_CHECKING:
    from truelap.watching.journal import Opening, Window


def of_call(calls: Sequence[TracedCall]) -> Timeline | None:
    """Of the calls that did GPU work, the one of median length."""

    def length(call: TracedCall) -> float:
        return max(call.host, max(activity.end for activity in call.activities) - call.began)

    if not (working := sorted((call for call in calls if call.activities), key=length)):
        return None
    call = working[(len(working) - 1) // 2]
    # The two clocks agree only to microseconds, and no work can come before its call.
    origin = min(call.began, min(activity.start for activity in call.activities))
    host = {
        HOST: [Span(CALL, 0.0, call.host)],
        WAITS: [Span(WAITING, *wait) for wait in call.waits],
    }
    tracks = (*_tracks(host, 0.0), *_tracks(_streams(call.activities), origin))
    method = "One traced call. Tracing lengthens the host's part, and so the gaps."
    return Timeline(tracks, method + _left_out(len(call.activities)))


def of_run(facts: Mapping[str, Any], kind: str | None) -> Timeline | None:
    opening: Opening | None = facts.get("opening")
    if not opening or not (opening.phases or opening.laps):
        return None
    rows = {STEPS: opening.steps, HOST: opening.phases, LAPS: opening.laps}
    spans = {name: [Span(*span) for span in row] for name, row in rows.items()}
    origin = min(span.start for row in spans.values() for span in row)
    method = "The start of the run, as the host saw it."
    window: Window | None = facts.get(f"{kind} window")
    if window and window.work and min(activity.start for activity in window.work) >= origin:
        spans[WAITS] = [Span(WAITING, *wait) for wait in window.waits]
        spans |= _streams(window.work)
        method = "The start of the run. The GPU is traced in a few steps, which tracing lengthens."
        method += _left_out(window.launches)
    return Timeline(_tracks(spans, origin), method, origin + opening.epoch)


def _left_out(launches: int) -> str:
    return f" Of {plural(launches, 'launch')}, the first {MOST_SPANS:,} are kept." * (
        launches > MOST_SPANS
    )


def _streams(activities: Iterable[Activity]) -> dict[str, list[Span]]:
    streams = defaultdict(list)
    for work in sorted(activities, key=lambda activity: activity.start)[:MOST_SPANS]:
        name = shorten(demangle(work.name))
        streams[work.device, work.stream].append(Span(name, work.start, work.end))
    return {f"{gpu} stream {stream}": streams[gpu, stream] for gpu, stream in sorted(streams)}


def _tracks(rows: Mapping[str, list[Span]], origin: float) -> tuple[Track, ...]:
    return tuple(_track(name, spans[:MOST_SPANS], origin) for name, spans in rows.items() if spans)


def _track(name: str, spans: list[Span], origin: float) -> Track:
    labels = {label: i for i, label in enumerate(dict.fromkeys(span.name for span in spans))}
    return Track(
        name,
        starts=tuple(round(span.start - origin, 9) for span in spans),
        lengths=tuple(round(max(0.0, span.end - span.start), 9) for span in spans),
        labels=tuple(labels[span.name] for span in spans),
        names=tuple(labels),
    )
