"""Where a file's steps begin and end, and how long each takes once its GPU work counts too."""

from typing import NamedTuple

import numpy as np

from truelap.trace.exported.columns import Covered, are_outermost
from truelap.trace.exported.event_tables import Events
from truelap.trace.exported.launches import Launches
from truelap.trace.exported.vocabulary import Kind

_QUEUED = 1e-3  # seconds; work that starts so long after its launch has waited for other work
_UNFINISHED = 0.5  # of the usual events and length; the profiler stopped in a last step with less

_Marks = list[tuple[str, float, float]]  # each step's name, start and end on the host


class Window(NamedTuple):
    name: str  # such as "ProfilerStep#5"; "" if the file marks no steps
    start: float  # on the host
    end: float
    seconds: float  # from the end of the last step's work to the end of its own, on host and GPU
    idle: float  # the part of that in which no GPU worked

    @property
    def edges(self) -> tuple[float, float]:
        return self.start, self.end


def windows_of(events: Events, launches: Launches) -> tuple[list[Window], Covered]:
    """Also returns when the GPU was busy, which it counts as being before the first step."""
    *marks, (name, start, end) = _marked(events, launches) or _whole(events, launches)
    marks.append((name, start, max(start, min(end, _stopped(events, launches)))))
    work, reached = launches.work, _first_moment(launches, marks[0][1], marks[-1][2])
    busy, windows = (
        Covered(np.append(work["start"], 0.0), np.append(work["end"], reached)),
        list[Window](),
    )
    for name, start, end in marks:
        since = max(start, reached) if windows else reached
        reached = float(work["end"][launches.between(start, end)].max(initial=max(end, since)))
        idle = max(0.0, reached - since - float(busy.between(since, reached)))
        windows.append(Window(name, start, end, reached - since, idle))
    return windows, busy


def _marked(events: Events, launches: Launches) -> _Marks:
    marks = events.tables[Kind.STEP][are_outermost(events.tables[Kind.STEP])]
    starts = marks["start"]
    ends = np.minimum(marks["end"], np.append(starts[1:], np.inf))
    launched, operators = (
        np.diff(np.searchsorted(moments, (starts, ends)), axis=0)[0]
        for moments in (launches.moments, events.tables[Kind.OPERATOR]["start"].copy())
    )
    count, sizes = len(marks), (launched + operators + 1, ends - starts)
    if not events.is_whole and launched.any():  # the cut may lie within the last step's GPU work
        count = max(1, np.flatnonzero(launched)[-1])
    elif count > 1 and all(each[-1] < _UNFINISHED * np.median(each[:-1]) for each in sizes):
        count -= 1
    names = [events.labels[label] for label in marks["label"][:count]]
    return list(zip(names, starts.tolist(), ends.tolist(), strict=False))


def _whole(events: Events, launches: Launches) -> _Marks:
    """Before the first launch the profiler is still starting, so only a DataLoader counts."""
    tables, launched = events.tables, launches.moments[launches.moments >= 0]
    kinds = Kind.PART, Kind.OPERATOR, Kind.MODULE, Kind.CALL
    starts = [tables[kind]["start"][:1] for kind in (kinds[:1] if len(launched) else kinds)]
    start = np.concatenate((*starts, launched[:1])).min()
    end = max(launched.max(initial=start), *(tables[k]["end"].max(initial=start) for k in kinds))
    return [("", float(start), float(np.nextafter(end, np.inf)))]


def _stopped(events: Events, launches: Launches) -> float:
    """When the profiler began its own last wait for the GPU, which is no part of a step."""
    latest = np.append(events.tables[Kind.OPERATOR]["end"], launches.moments[-1:]).max(initial=0.0)
    waits = launches.calls["start"][launches.calls["start"] > latest]
    return float(waits[-1]) if len(waits) else np.inf


def _first_moment(launches: Launches, start: float, end: float) -> float:
    """The steps' clock starts once the GPU has finished the work that was launched before them."""
    if not len(own := launches.work[inside := launches.between(start, end)]):
        return start
    earliest, launched = float(own["start"].min()), launches.moments[inside.start]
    returned = launches.calls["end"][launches.call_moments == launched].max(initial=launched)
    if launched == start or earliest - returned > _QUEUED:
        return earliest
    return min(earliest, float(launches.work["end"][: inside.start].max(initial=start)))
