"""The source lines behind "other", and those that wait for the GPU."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from truelap.features.training.result import Line
from truelap.introspect.source_lines import describe
from truelap.watching.journal import DATA, OTHER, PHASES, Place, Row, Traced
from truelap.watching.outliers import host_time

_MOST_LINES = 5
_WORTH_NAMING = 0.03  # of a step
_MUCH = 0.4  # of a line's time, for one beneath it to be named
_FEWEST_SAMPLES, _SEEN_BY_SAMPLES = 3, 0.05


def sampled(rows: Sequence[Row]) -> dict[Place, float]:
    found: defaultdict[Place, float] = defaultdict(float)
    for row in rows:
        for place, seconds in row.places.items():
            found[place] += seconds
    return found


def is_loading(place: Place, has_loader: bool) -> bool:
    """Whether the loop's `for` was asking for a batch. Around a loader, that may be tqdm."""
    return place.iterating and (bool(place.callee) or not has_loader)


def loading_share(places: dict[Place, float], has_loader: bool) -> float:
    """Of "other"."""
    loading = sum(time for place, time in places.items() if is_loading(place, has_loader))
    return loading / sum(places.values()) if loading else 0.0


def hottest(rows: Sequence[Row]) -> str | None:
    """The line in which most of the rows' time went, if there is one."""
    total = sum(host_time(row.sums) for row in rows)
    lines = _lines((OTHER, place, time) for place, time in sampled(rows).items())
    other = sum(row.sums[OTHER] for row in rows)
    share = lines[0].time / sum(line.time for line in lines) if lines else 0.0
    return lines[0].place if share * other > total / 2 and other >= _SEEN_BY_SAMPLES else None


def of_steady_step(
    steady: Sequence[Row], other: float, step: float, traced: Sequence[Traced], has_loader: bool
) -> tuple[Line, ...]:
    """Samples give each line its share of "other", which the clock has measured."""
    places, lines = sampled(steady), list[Line]()
    if sum(len(row.places) * row.steps for row in steady) >= _FEWEST_SAMPLES:
        scale = other / sum(places.values())
        lines = _lines(
            (DATA if is_loading(place, has_loader) else OTHER, place, time * scale)
            for place, time in places.items()
        )
    waits = (wait for entry in traced for wait in entry.waiting)
    for line in _lines(((p, place, time / len(traced)) for p, place, time in waits), waits=True):
        same = next((o for o in lines if (o.place, o.phase) == (line.place, line.phase)), None)
        if same is None:
            lines.append(line)
        elif line.time > same.time / 2:
            lines[lines.index(same)] = Line(same.place, line.inside, same.phase, same.time, True)
    lines.sort(key=lambda line: -line.time)
    return tuple(line for line in lines[:_MOST_LINES] if line.time >= _WORTH_NAMING * step)


def _lines(times: Iterable[tuple[int, Place, float]], waits: bool = False) -> list[Line]:
    groups: dict[tuple[int, object, str], defaultdict[Place, float]] = {}
    for phase, place, time in times:
        groups.setdefault((phase, place.line, place.callee), defaultdict(float))[place] += time
    lines = []
    for (phase, _, _), places in groups.items():
        top, total = max(places, key=places.__getitem__), sum(places.values())
        inside = describe(*top.inner) if top.inner and places[top] >= _MUCH * total else None
        lines.append(Line(describe(*top.line), inside, PHASES[phase], total, waits))
    return sorted(lines, key=lambda line: -line.time)
