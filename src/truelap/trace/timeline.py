"""What host and GPU did, moment by moment, in one call or a run's first steps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from truelap.core.units import plural
from truelap.trace.kernel_table import demangle, shorten
from truelap.trace.model import Activity, Trace

HOST, WAITS, STEPS, LAPS = "host", "host waits", "steps", "laps"
MODULES = "modules"
CALL, WAITING = "the call", "waiting for the GPU"
MOST_SPANS = 4000  # for all GPU streams together, and for each host track; it keeps files small


class Span(NamedTuple):
    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Track:
    """One row of a timeline: the host's or a GPU stream's. Spans are in columns, to save space."""

    name: str
    starts: tuple[float, ...] = field(repr=False)
    lengths: tuple[float, ...] = field(repr=False)
    labels: tuple[int, ...] = field(repr=False)
    """Each span's index into `names`."""
    names: tuple[str, ...] = field(repr=False)

    def __post_init__(self) -> None:
        if not len(self.starts) == len(self.lengths) == len(self.labels) > 0:
            raise ValueError("a track needs a length and a label for each of its starts")
        if not 0 <= min(self.labels) <= max(self.labels) < len(self.names):
            raise ValueError("a track has a label that is not among its names")

    @property
    def on_gpu(self) -> bool:
        return self.name not in (HOST, WAITS, STEPS, LAPS, MODULES)

    def __iter__(self) -> Iterator[Span]:
        for label, start, length in zip(self.labels, self.starts, self.lengths, strict=True):
            yield Span(self.names[label], start, start + length)


@dataclass(frozen=True)
class Timeline:
    """Tracks of spans, in seconds from the timeline's start. `method` says how they were got."""

    tracks: tuple[Track, ...]
    method: str
    began: float | None = None
    """A run's start, in seconds since 1970 by its node's clock, so that ranks can be aligned."""


def of_call(calls: Sequence[Trace]) -> Timeline | None:
    """The timeline of the call of median length, among those that did GPU work."""

    def length(call: Trace) -> float:
        return max(call.end, max(activity.end for activity in call.activities)) - call.start

    if not (working := sorted((call for call in calls if call.activities), key=length)):
        return None
    call = working[(len(working) - 1) // 2]
    # Host and GPU clocks agree only to microseconds, so shift work that seems to precede its call.
    origin = min(call.start, min(activity.start for activity in call.activities))
    host = {HOST: [Span(CALL, call.start, call.end)], WAITS: _waits(call)}
    tracks = (*_tracks(host, call.start), *_tracks(_streams(call.activities), origin))
    method = "One traced call. Tracing slows the host, which widens the GPU's gaps."
    return Timeline(tracks, method + _left_out(len(call.activities)))


def of_steps(
    host: Mapping[str, Sequence[Span]], epoch: float, trace: Trace | None, launches: int
) -> Timeline:
    """The timeline of a run's first steps. Adding `epoch` to a time gives seconds since 1970."""
    spans, origin = dict(host), min(span.start for row in host.values() for span in row)
    method = "The start of the run, as the host saw it."
    if trace and trace.activities and min(work.start for work in trace.activities) >= origin:
        spans |= {WAITS: _waits(trace), **_streams(trace.activities)}
        method = "The start of the run. Only a few steps show the GPU, and tracing slows those."
        method += _left_out(launches)
    return Timeline(_tracks(spans, origin), method, origin + epoch)


def of_profiled_step(modules: Sequence[Span], step: Span, work: Sequence[Activity]) -> Timeline:
    origin = min([step.start, *(activity.start for activity in work)])
    longest = sorted(modules, key=lambda span: span.start - span.end)[:MOST_SPANS]
    host = {HOST: [step], MODULES: sorted(longest, key=lambda span: span.start)}
    method = "One profiled step. Profiling slows the host, which widens the GPU's gaps."
    return Timeline(_tracks(host | _streams(work), origin), method + _left_out(len(work)))


def _waits(trace: Trace) -> list[Span]:
    return [Span(WAITING, wait.start, wait.end) for wait in trace.waits]


def _left_out(launches: int) -> str:
    cut = f" Of {plural(launches, 'launch')}, the first {MOST_SPANS:,} are kept."
    return cut if launches > MOST_SPANS else ""


def _streams(activities: Iterable[Activity]) -> dict[str, list[Span]]:
    streams = defaultdict(list)
    for work in sorted(activities, key=lambda activity: activity.start)[:MOST_SPANS]:
        name = shorten(demangle(work.name))
        streams[work.device, work.stream].append(Span(name, work.start, work.end))
    return {f"{gpu} stream {stream}": streams[gpu, stream] for gpu, stream in sorted(streams)}


def _tracks(rows: Mapping[str, Sequence[Span]], origin: float) -> tuple[Track, ...]:
    return tuple(_track(name, spans[:MOST_SPANS], origin) for name, spans in rows.items() if spans)


def _track(name: str, spans: Sequence[Span], origin: float) -> Track:
    labels = {label: i for i, label in enumerate(dict.fromkeys(span.name for span in spans))}
    return Track(
        name,
        starts=tuple(round(span.start - origin, 9) for span in spans),
        lengths=tuple(round(max(0.0, span.end - span.start), 9) for span in spans),
        labels=tuple(labels[span.name] for span in spans),
        names=tuple(labels),
    )
