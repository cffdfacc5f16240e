"""A timeline as a chart, with a row for the host and one for each of the GPU's streams."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from truelap.core.stats.series import union_length
from truelap.core.units import duration
from truelap.render.blocks import Piece, Row, Table
from truelap.render.plots import MOST_BARS, Colour, only_some
from truelap.trace.model import TO_DEVICE, TO_HOST
from truelap.trace.timeline import CALL, LAPS, STEPS, WAITING, Span, Timeline, Track

PHASE_COLOURS = {
    "data": Colour.ORANGE,
    "transfer": Colour.PINK,
    "forward": Colour.BLUE,
    "backward": Colour.TEAL,
    "communication": Colour.RED,
    "optimizer": Colour.PURPLE,
    "other": Colour.GREY,
}
_WORK, _COPY, _LAP = "GPU work", "copy to or from the host", "lap"
_COLOURS = {
    CALL: Colour.BLUE,
    **PHASE_COLOURS,
    WAITING: Colour.OLIVE,
    _LAP: Colour.GREY,
    _WORK: Colour.GREEN,
    _COPY: Colour.PINK,
}
_STEPS_SHOWN = 8  # without a GPU trace; more would make the phases too narrow to see


def of_call(timeline: Timeline) -> Table:
    end = max((span.end for track in timeline.tracks for span in track), default=0.0)
    return _chart("One call on the host and the GPU", timeline, 0.0, end, timeline.method, [])


def of_run(timeline: Timeline) -> Table:
    """Chart the steps traced on the GPU, or else the last few steps or runs of the longest lap."""
    spans: Mapping[str, list[Span]] = {track.name: list(track) for track in timeline.tracks}
    work = [span for track in timeline.tracks if track.on_gpu for span in track]
    laps = _by_name(spans.get(LAPS, [])).values()
    steps = spans.get(STEPS) or max(laps, key=lambda lap: (len(lap) > 1, _busy(lap)), default=[])
    if work:
        began, ended = min(span.start for span in work), max(span.end for span in work)
        steps = [step for step in steps if step.end > began and step.start < ended]
    shown = [*(steps if work else steps[-_STEPS_SHOWN:]), *work]
    began = min((span.start for span in shown), default=0.0)
    ended = max((span.end for span in shown), default=0.0)
    caption = f"From {duration(began)} into the loop"
    caption += "; tracing makes these steps longer." if work else "."
    rules = [step.start - began for step in steps if step.start > began]
    where = "the host and the GPU" if work else "the host"
    title = f"A few {STEPS if STEPS in spans else LAPS} on {where}"
    return _chart(title, timeline, began, ended, caption, rules[:MOST_BARS])


def _by_name(spans: Iterable[Span]) -> dict[str, list[Span]]:
    named = defaultdict(list)
    for span in spans:
        named[span.name].append(span)
    return named


def _busy(spans: Iterable[Span | Piece]) -> float:
    return union_length((span.start, span.end) for span in spans)


def _chart(
    title: str, timeline: Timeline, began: float, ended: float, caption: str, rules: list[float]
) -> Table:
    lanes, seen = [], set[str]()
    for track in (track for track in timeline.tracks if track.name != STEPS):
        inside = [span for span in track if min(span.end, ended) > max(span.start, began)]
        rows = _by_name(inside) if track.name == LAPS else {track.name: inside}
        for name, spans in (row for row in rows.items() if row[1]):
            seen.update(_legend_key(track, span) for span in spans)
            pieces = [_piece(track, span, began, ended) for span in spans]
            share = f", {_busy(pieces) / (ended - began):.0%} busy" if track.on_gpu else ""
            lanes.append(Row(name, [duration(_busy(pieces)) + share], pieces=pieces))
    legend = {key: colour for key, colour in _COLOURS.items() if key in seen}
    caption += " Where spans are too brief to draw, height shows the share of time that they fill."
    caption += only_some(len(lanes), MOST_BARS, "rows")
    return Table(title, lanes[:MOST_BARS], caption=caption, legend=legend, rules=rules, tall=True)


def _legend_key(track: Track, span: Span) -> str:
    if track.on_gpu:
        return _COPY if span.name in (TO_DEVICE, TO_HOST) else _WORK
    return _LAP if track.name == LAPS else span.name


def _piece(track: Track, span: Span, began: float, ended: float) -> Piece:
    name, start, end = span
    colour = _COLOURS.get(_legend_key(track, span), Colour.GREY)
    note = f"{name}: {duration(end - start)}"
    return Piece(max(start, began) - began, min(end, ended) - began, colour, note)
