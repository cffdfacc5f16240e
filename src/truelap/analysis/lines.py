"""The source lines behind "other", and those that wait for the GPU."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from truelap.measure.places import describe
from truelap.results.run import Line
from truelap.watching.journal import OTHER, PHASES, Place, Row, Traced

_MOST_LINES = 5
_WORTH_NAMING = 0.03  # of a step
_FEWEST_SAMPLES = 3


def sampled(rows: Sequence[Row]) -> dict[Place, float]:
    found: defaultdict[Place, float] = defaultdict(float)
    for row in rows:
        for place, seconds in row.places.items():
            found[place] += seconds
    return found


def iterating_share(places: dict[Place, float]) -> float:
    """The share of "other" in which the loop's `for` was asking for its next item."""
    total = sum(places.values())
    return sum(time for place, time in places.items() if place.iterating) / total if total else 0.0


def hottest(rows: Sequence[Row]) -> str | None:
    """The line in which most of the rows' time went, if there is one."""
    total = sum(sum(row.sums[: len(PHASES)]) for row in rows)
    lines = _lines((OTHER, place, time) for place, time in sampled(rows).items())
    return lines[0].place if lines and lines[0].time > total / 2 else None


def of_steady_step(
    steady: Sequence[Row], other: float, step: float, traced: Sequence[Traced], data_moved: bool
) -> tuple[Line, ...]:
    """Samples give each line its share of "other", which the clock has measured."""
    places, lines = sampled(steady), list[Line]()
    if sum(len(row.places) * row.steps for row in steady) >= _FEWEST_SAMPLES:
        scale = other / sum(places.values())
        lines = _lines(
            (PHASES.index("data") if data_moved and place.iterating else OTHER, place, time * scale)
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
    groups: defaultdict[object, defaultdict[Place, float]] = defaultdict(lambda: defaultdict(float))
    phases = {}
    for phase, place, time in times:
        groups[phase, place.line, place.callee][place] += time
        phases[phase, place.line, place.callee] = phase
    lines = []
    for key, phase in phases.items():
        top = max(groups[key], key=groups[key].__getitem__)
        inside = describe(*top.inner) if top.inner else None
        total = sum(groups[key].values())
        lines.append(Line(describe(*top.line), inside, PHASES[phase], total, waits))
    return sorted(lines, key=lambda line: -line.time)
