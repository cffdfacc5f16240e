"""The source lines that take the time in "other", and those that wait for the GPU."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from truelap.features.training.result import Line, Run
from truelap.features.training.steady import count, mean_of
from truelap.introspect.source_lines import describe, location
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.watching.journal import DATA, OTHER, PHASES, GpuStep, Place, StepSums
from truelap.watching.outliers import host_time

_MOST_LINES = 5  # in a result, to keep its report short
_LARGE_OTHER = 0.2  # of a step; with less in "other", only lines that wait get a finding
_WORTH_A_FINDING = 0.1  # of a step, for a line's time and for the GPU's idle time
_SHORTEST_LINE = 1e-3  # seconds a step; a quicker line gets no finding, however short the step
_WORTH_LISTING = 0.03  # of a step; quicker lines are left out of the result
_INNER_SHARE = 0.4  # of a line's time, for a line in the function that it calls to be named too
_WAITING_SHARE = 0.3  # of a line's time; tracing slows the host, which shortens its waits
_FEWEST_SAMPLES = 3  # fewer could be chance, so no line is named
_SEEN_BY_SAMPLES = 0.05  # seconds of "other"; less can fall between two samples


def sampled(rows: Sequence[StepSums], phase: int = OTHER) -> dict[Place, float]:
    found: defaultdict[Place, float] = defaultdict(float)
    for row in rows:
        for place, seconds in row.places.items():
            if place.phase == phase and seconds:
                found[place] += seconds
    return found


def _overheads_in(row: StepSums, phase: int) -> float:
    return sum(seconds for (_, own), (seconds, _) in row.overheads.items() if own == phase)


def _own_time(rows: Sequence[StepSums], phase: int) -> float:
    """The rows' seconds in a phase, without those for which no line is to blame."""
    return max(0.0, sum(row.sums[phase] - _overheads_in(row, phase) for row in rows))


def is_loading(place: Place, has_loader: bool) -> bool:
    """Whether the loop's `for` was getting a batch. With a DataLoader, only user code counts."""
    return place.iterating and (bool(place.callee) or not has_loader)  # the rest may be tqdm


def loading_share(places: dict[Place, float], has_loader: bool) -> float:
    """The share of "other" in which the loop's `for` was getting a batch."""
    loading = sum(time for place, time in places.items() if is_loading(place, has_loader))
    return loading / sum(places.values()) if loading else 0.0


def hottest(rows: Sequence[StepSums]) -> str | None:
    """The line in which most of the rows' time went, if there is one."""
    line, share = hottest_in_other(rows)
    return line.place if line and share > 0.5 else None


def hottest_in_other(rows: Sequence[StepSums]) -> tuple[Line | None, float]:
    """The slowest line outside the model and its loader, and its share of the rows' time."""
    lines = _lines((OTHER, place, time) for place, time in sampled(rows).items())
    if not lines or (other := _own_time(rows, OTHER)) < _SEEN_BY_SAMPLES:
        return None, 0.0
    share = lines[0].time / sum(line.time for line in lines)
    return lines[0], share * other / sum(host_time(row.sums) for row in rows)


def that_grew(quick: Sequence[StepSums], slow: Sequence[StepSums], phase: int) -> str | None:
    """The line that has most of what a phase takes longer in the `slow` rows, if one has."""
    more = defaultdict[Place, float](float)
    for rows, sign in ((quick, -1), (slow, 1)):
        places = sampled(rows, phase)
        for place, time in places.items():
            more[place] += sign * time / sum(places.values()) * mean_of(rows, phase)
    growth = mean_of(slow, phase) - mean_of(quick, phase)
    lines = _lines((phase, place, time) for place, time in more.items())
    if not lines or lines[0].time < growth / 2 or growth * count(slow) < _SEEN_BY_SAMPLES:
        return None
    return ", in ".join(filter(None, (lines[0].place, lines[0].inside)))


def of_steady_step(
    steady: Sequence[StepSums], step: float, traced: Sequence[GpuStep], has_loader: bool
) -> tuple[Line, ...]:
    """The slowest lines. Samples give each its share of "other", which the clock has measured."""
    places, lines = sampled(steady), list[Line]()
    if places and sum(len(sampled([row])) * row.steps for row in steady) >= _FEWEST_SAMPLES:
        scale = _own_time(steady, OTHER) / count(steady) / sum(places.values())
        lines = _lines(
            (DATA if is_loading(place, has_loader) else OTHER, place, time * scale)
            for place, time in places.items()
        )
    waits = (wait for entry in traced for wait in entry.waiting)
    for line in _lines(((p, place, time / len(traced)) for p, place, time in waits), waits=True):
        same = next((o for o in lines if (o.place, o.phase) == (line.place, line.phase)), None)
        if same is None:
            lines.append(line)
        elif line.time > _WAITING_SHARE * same.time:
            lines[lines.index(same)] = replace(same, inside=line.inside, waits=True)
    lines.sort(key=lambda line: -line.time)
    return tuple(line for line in lines[:_MOST_LINES] if line.time >= _WORTH_LISTING * step)


def _lines(times: Iterable[tuple[int, Place, float]], waits: bool = False) -> list[Line]:
    groups: dict[tuple[int, object, str], defaultdict[Place, float]] = {}
    for phase, place, time in times:
        groups.setdefault((phase, place.line, place.callee), defaultdict(float))[place] += time
    lines = []
    for (phase, _, _), places in groups.items():
        top, total = max(places, key=places.__getitem__), sum(places.values())
        inner = top.inner if top.inner != top.line else None  # as a comprehension's is
        inside = describe(*inner) if inner and places[top] >= _INNER_SHARE * total else None
        text, where = describe(*top.line), location(*top.line)
        lines.append(Line(text, inside, PHASES[phase], total, waits, where))
    return sorted(lines, key=lambda line: -line.time)


def about_lines(run: Run, step: float) -> Iterator[Finding]:
    idle, may_be_waits = run.idle, 0.0
    if run.device and run.device.busy is None:  # events show no waits, only that the GPU is behind
        may_be_waits = run.phases["other"] - run.device.phases["other"]
    large = [
        line
        for line in run.lines
        if line.time >= max(_WORTH_A_FINDING * step, _SHORTEST_LINE, 2 * may_be_waits)
        and (line.waits or (line.phase == "other" and run.phases["other"] >= _LARGE_OTHER * step))
        and (line.waits or not (run.generation and ".generate(" in line.place))
        # If the GPU is hardly idle, no line costs time, but a wait in "other" looks as if it did.
        and (idle is None or idle >= _WORTH_A_FINDING or (line.waits and line.phase == "other"))
    ]
    for line in large[:3]:
        yield findings.slow_line(
            line=line.place,
            inside=line.inside,
            phase=line.phase,
            waits=line.waits,
            time=line.time,
            share=min(1, line.time / step),
            gpu_idle=idle,
            may_load=not (run.has_loader or run.generation),
        )
