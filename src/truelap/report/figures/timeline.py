"""A timeline as lanes."""

from collections import Counter
from collections.abc import Iterator, Mapping

from truelap.report.figures.model import (
    BLUE,
    GREEN,
    GREY,
    MOST_LANES,
    OLIVE,
    ORANGE,
    PINK,
    PURPLE,
    RED,
    TEAL,
    Axis,
    Lane,
    Lanes,
    Piece,
    first_of,
)
from truelap.results.timeline import CALL, HOST, LAPS, STEPS, WAITING, WAITS, Span, Timeline, Track
from truelap.results.units import duration
from truelap.stats.spans import union_length

PHASE_COLOURS = {
    "data": ORANGE,
    "transfer": PINK,
    "forward": BLUE,
    "backward": TEAL,
    "communication": RED,
    "optimizer": PURPLE,
    "other": GREY,
}
_WORK, _COPY, _LAP = "GPU work", "copy to or from the host", "lap"
_COLOURS = {CALL: BLUE, **PHASE_COLOURS, WAITING: OLIVE, _LAP: GREY, _WORK: GREEN, _COPY: PINK}
_STEPS_SHOWN = 8


def of_call(timeline: Timeline) -> Lanes:
    end = max((span.end for track in timeline.tracks for span in track), default=0.0)
    return _lanes("One call on the host and the GPU", timeline, 0.0, end, timeline.method, [])


def of_run(timeline: Timeline) -> Lanes:
    """The traced steps, or else the last few."""
    spans: Mapping[str, list[Span]] = {track.name: list(track) for track in timeline.tracks}
    work = [span for track in timeline.tracks if track.on_gpu for span in track]
    steps = spans.get(STEPS) or spans.get(LAPS) or []
    if work:
        began, ended = min(span.start for span in work), max(span.end for span in work)
        steps = [step for step in steps if step.end > began and step.start < ended]
    shown = [*(steps if work else steps[-_STEPS_SHOWN:]), *work]
    began = min((span.start for span in shown), default=0.0)
    ended = max((span.end for span in shown), default=0.0)
    caption = "From early in the run" + ", and lengthened by tracing" * bool(work) + "."
    rules = [step.start - began for step in steps if step.start > began]
    title = "A few steps on the host" + " and the GPU" * bool(work)
    return _lanes(title, timeline, began, ended, caption, rules[:MOST_LANES])


def _lanes(
    title: str, timeline: Timeline, began: float, ended: float, caption: str, rules: list[float]
) -> Lanes:
    tracks, lanes, seen = [t for t in timeline.tracks if t.name != STEPS], [], Counter[str]()
    for track in tracks[:MOST_LANES]:
        if not (keyed := list(_pieces(track, began, ended))):
            continue
        seen.update(key for key, _ in keyed)
        busy = union_length((piece.start, piece.end) for _, piece in keyed)
        share = f", {busy / (ended - began):.0%} busy" if track.on_gpu else ""
        lanes.append(Lane(track.name, duration(busy) + share, [piece for _, piece in keyed]))
    legend = {key: colour for key, colour in _COLOURS.items() if seen[key]}
    caption += " Where spans are too brief to draw, height shows the share of time that they fill."
    caption += first_of(len(tracks), MOST_LANES, "tracks")
    return Lanes(title, Axis(), lanes, caption, legend, rules, tall=True)


def _pieces(track: Track, began: float, ended: float) -> Iterator[tuple[str, Piece]]:
    for name, start, end in track:
        if min(end, ended) <= max(start, began):
            continue
        key = name if track.name in (HOST, WAITS) else _WORK if track.on_gpu else _LAP
        if track.on_gpu and name.startswith(("copy host", "copy device to host")):
            key = _COPY
        inside = max(start, began) - began, min(end, ended) - began
        yield key, Piece(*inside, _COLOURS.get(key, GREY), f"{name}: {duration(end - start)}")
