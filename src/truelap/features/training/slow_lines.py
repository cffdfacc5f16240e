"""The source lines behind "other", and those that wait for the GPU."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from truelap.features.training.result import Line
from truelap.introspect.source_lines import describe, location
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.watching.journal import DATA, OTHER, PHASES, GpuStep, Place, StepSums
from truelap.watching.outliers import host_time

_MOST_LINES = 5
_LARGE = 0.2
_WORTH_A_FINDING = 0.1
_SHORTEST_LINE = 1e-3
_WORTH_NAMING = 0.03  # of a step
_MUCH = 0.4  # of a line's time, for one beneath it to be named
_FEWEST_SAMPLES, _SEEN_BY_SAMPLES = 3, 0.05


def sampled(rows: Sequence[StepSums]) -> dict[Place, float]:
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


def hottest(rows: Sequence[StepSums]) -> str | None:
    """The line in which most of the rows' time went, if there is one."""
    total = sum(host_time(row.sums) for row in rows)
    lines = _lines((OTHER, place, time) for place, time in sampled(rows).items())
    other = sum(row.sums[OTHER] for row in rows)
    share = lines[0].time / sum(line.time for line in lines) if lines else 0.0
    return lines[0].place if share * other > total / 2 and other >= _SEEN_BY_SAMPLES else None


def of_steady_step(
    steady: Sequence[StepSums],
    other: float,
    step: float,
    traced: Sequence[GpuStep],
    has_loader: bool,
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
            lines[lines.index(same)] = replace(same, inside=line.inside, waits=True)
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
        text, where = describe(*top.line), location(*top.line)
        lines.append(Line(text, inside, PHASES[phase], total, waits, where))
    return sorted(lines, key=lambda line: -line.time)


def about_lines(
    lines: Sequence[Line], step: float, other: float, idle: float | None
) -> Iterator[Finding]:
    large = [
        line
        for line in lines
        if line.time >= max(_WORTH_A_FINDING * step, _SHORTEST_LINE)
        and (line.waits or (line.phase == "other" and other >= _LARGE * step))
        # Beside a GPU that is never idle, only a wait outside the model can mislead.
        and (idle is None or idle >= _WORTH_A_FINDING or (line.waits and line.phase == "other"))
    ]
    for line in large[:3]:
        yield findings.slow_line(
            line=line.place, inside=line.inside, phase=line.phase, waits=line.waits,
            time=line.time, share=min(1, line.time / step), gpu_idle=idle,
        )  # fmt: skip
