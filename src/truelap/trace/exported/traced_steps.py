"""A file's steps, each with what its places and operators cost, as for a live profile."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from truelap.trace import cells
from truelap.trace.cells import Cell, EventCosts, Slice, Spent
from truelap.trace.exported.columns import Column, Covered, Rows, are_outermost, each_row, middles
from truelap.trace.exported.composites import COMPOSITES
from truelap.trace.exported.events import Events, Kind, Signature, WorkLabel
from truelap.trace.exported.passes_in_file import autograd_in
from truelap.trace.exported.places import Places
from truelap.trace.model import Activity, HostCall, OperatorCall, Trace

_AT_A_TIME = 20_000  # events of one kind and thread that become Python objects
_MOST_PIECES = (
    12  # of that size in a step that is kept whole, for its timeline and its kernels' limits
)
_QUEUED = 1e-3  # seconds; work that starts so long after its launch has waited for other work
_UNFINISHED = 0.5  # of the usual number of events; the profiler stopped in a last step with fewer
_FREE = EventCosts(0, 0, 0)  # what recording cost is not known, so it stays in the host's times


class Window(NamedTuple):
    name: str  # such as "ProfilerStep#5"; "" if the file marks no steps
    start: float  # on the host
    end: float
    seconds: float  # from the end of the last step's work to the end of its own, on host and GPU
    idle: float  # the part of that in which no GPU worked


class Exchange(NamedTuple):
    """One collective on one rank."""

    seconds: float
    end: float
    phase: str  # in which the host launched it


@dataclass
class TracedStep:
    window: Window
    collectives: dict[str, list[Exchange]]  # each group's, in order
    communicating: float  # seconds in which any collective ran
    tallies: dict[Cell, Spent] = field(default_factory=lambda: defaultdict(Spent))
    # If the step is small enough to keep whole: its GPU work, and the host's slices by thread.
    trace: Trace | None = None
    slices: list[list[Slice]] = field(default_factory=list)


class FileSteps:
    def __init__(self, events: Events) -> None:
        self._events, tables = events, events.tables
        self._autograd = autograd = autograd_in(tables)
        operators = tables[Kind.OPERATOR]
        threads = [autograd.main, autograd.thread, *np.unique(operators["thread"]).tolist()]
        self._threads = list(dict.fromkeys(threads))
        self.places = Places(events, autograd, self._threads)
        self._match_launches(tables[Kind.WORK], tables[Kind.CALL])
        self.windows = self._windows()
        can_hold = ~self._by_label(Signature, lambda label: label.name in COMPOSITES)
        own = (operators[operators["thread"] == thread] for thread in self._threads)
        self._operators = [rows[are_outermost(rows, can_hold[rows["label"]])] for rows in own]
        self._reach = [np.maximum.accumulate(rows["end"]) for rows in self._operators]
        self._on_host = tables[Kind.COLLECTIVE]["start"].copy()
        self._starts = [rows["start"].copy() for rows in self._operators]
        moments = [self._launched, self._call_moments, *self._starts]
        moments += [each for thread in self._threads for each in self.places.changes(thread)]
        self._cuts = np.unique(np.concatenate([each[_AT_A_TIME::_AT_A_TIME] for each in moments]))

    def __iter__(self) -> Iterator[TracedStep]:
        return map(self._step, self.windows)

    def _by_label(self, kind: type, value: Callable[..., object], dtype: type = bool) -> Column:
        labels = self._events.labels
        return np.array([isinstance(each, kind) and value(each) for each in labels] + [0], dtype)

    def _match_launches(self, work: Rows, calls: Rows) -> None:
        """Order the work by when it was launched, and keep the calls that launch or wait."""
        by_id = calls[np.argsort(calls["number"], kind="stable")]
        launched, is_matched = work["start"].copy(), np.isin(work["number"], calls["number"])
        own_call = by_id[np.searchsorted(by_id["number"], work["number"][is_matched])]
        launched[is_matched] = middles(own_call)
        if is_matched.any():  # ids rise, so work with a lower one was launched before the trace
            launched[work["number"] < work["number"][is_matched].min()] = -np.inf
        order = np.argsort(launched, kind="stable")
        self._work, self._launched = work[order], launched[order]
        labels = self._work["label"]
        self._is_collective = self._by_label(WorkLabel, lambda w: w.activity.is_collective)[labels]
        gpus = self._by_label(WorkLabel, lambda w: hash(w.activity.device), int)[labels]
        # Work from before the trace is left out, so it takes no share from the rest.
        ends = np.where(self._launched < 0, self._work["start"], self._work["end"])
        self._shares = cells.busy_shares(self._work["start"], ends, gpus, self._is_collective)
        launches = np.isin(calls["number"], work["number"])
        waits = self._by_label(str, lambda name: "Synchronize" in name)[calls["label"]]
        waits &= np.isin(calls["thread"], [*self._threads, *np.unique(calls["thread"][launches])])
        calls = calls[launches | waits]
        self._calls = calls = calls[np.argsort(middles(calls), kind="stable")]
        self._call_moments = middles(calls)
        # A thread without operators has its calls billed to the one that runs the step just then.
        autograd, foreign = self._autograd, ~np.isin(calls["thread"], self._threads)
        in_backward = autograd.backward.holds(self._call_moments[foreign])
        calls["thread"][foreign] = np.where(in_backward, autograd.thread, autograd.main)

    def _windows(self) -> list[Window]:
        names, starts, ends = self._marked() or self._whole()
        ends[-1] = max(starts[-1], min(ends[-1], self._stopped()))
        firsts, lasts = np.searchsorted(self._launched, (starts, ends))
        work, began = self._work, starts[0]
        if lasts[-1] > firsts[0]:  # the clock starts once the GPU is free for the first step
            earliest, launched = (
                work["start"][firsts[0] : lasts[-1]].min(),
                self._launched[firsts[0]],
            )
            is_free_only_then = earliest - launched > _QUEUED or launched == began
            earlier = work["end"][: firsts[0]].max(initial=began)
            began = earliest if is_free_only_then else min(earlier, earliest)
        self._busy = Covered(np.append(work["start"], 0.0), np.append(work["end"], began))
        windows, reached = list[Window](), began
        for name, start, end, first, last in zip(names, starts, ends, firsts, lasts, strict=True):
            since = max(start, reached) if windows else began
            reached = float(work["end"][first:last].max(initial=max(end, since)))
            idle = max(0.0, reached - since - float(self._busy.between(since, reached)))
            windows.append(Window(name, start, end, float(reached - since), float(idle)))
        return windows

    def _marked(self) -> tuple[list[str], list[float], list[float]] | None:
        tables = self._events.tables
        marks = tables[Kind.STEP][are_outermost(tables[Kind.STEP])]
        starts = marks["start"]
        ends = np.minimum(marks["end"], np.append(starts[1:], np.inf))
        launches, operators = (
            np.diff(np.searchsorted(moments, (starts, ends)), axis=0)[0]
            for moments in (self._launched, tables[Kind.OPERATOR]["start"].copy())
        )
        count, events = len(marks), launches + operators
        if not self._events.is_whole and launches.any():  # the GPU's events come last in a file
            count = max(1, np.flatnonzero(launches)[-1])
        elif count > 1 and events[-1] < _UNFINISHED * np.median(events[:-1]):
            count -= 1
        names = [self._events.labels[label] for label in marks["label"][:count]]
        return (names, starts[:count].tolist(), ends[:count].tolist()) if count else None

    def _whole(self) -> tuple[list[str], list[float], list[float]]:
        """The time before the first launch is mostly the profiler's own start."""
        tables, launched = self._events.tables, self._launched[self._launched >= 0]
        kinds = Kind.PART, Kind.OPERATOR, Kind.MODULE, Kind.CALL
        starts = [tables[kind]["start"][:1] for kind in (kinds[:1] if len(launched) else kinds)]
        start = np.concatenate((*starts, launched[:1])).min()
        end = max(
            launched.max(initial=start), *(tables[k]["end"].max(initial=start) for k in kinds)
        )
        return [""], [float(start)], [float(np.nextafter(end, np.inf))]

    def _stopped(self) -> float:
        """When the profiler began its own last wait for the GPU, which is no part of a step."""
        operators = self._events.tables[Kind.OPERATOR]
        latest = max(operators["end"].max(initial=0.0), self._launched.max(initial=0.0))
        waits = self._calls["start"][self._calls["start"] > latest]
        return float(waits[-1]) if len(waits) else np.inf

    def _step(self, window: Window) -> TracedStep:
        edges = window.start, window.end
        step = TracedStep(window, *self._collectives(*edges))
        cuts = self._cuts[slice(*np.searchsorted(self._cuts, edges, "right"))].tolist()
        for start, end in pairwise(sorted({*edges, *cuts})):
            self._add_piece(step, start, end, keeps_all=len(cuts) < _MOST_PIECES)
        return step

    def _collectives(self, start: float, end: float) -> tuple[dict[str, list[Exchange]], float]:
        """Those of the GPU; if it has no work, those of the host."""
        own, labels = slice(*np.searchsorted(self._launched, (start, end))), self._events.labels
        rows, launched = (
            each[own][self._is_collective[own]] for each in (self._work, self._launched)
        )
        if len(self._work) == 0:
            rows = self._events.tables[Kind.COLLECTIVE]
            rows = rows[slice(*np.searchsorted(self._on_host, (start, end)))]
            launched = rows["start"]
        groups = defaultdict[str, list[Exchange]](list)
        phases = self.places.phases_at(launched)
        for (began, ended, _, label, _), phase in zip(rows.tolist(), phases, strict=True):
            if (group := getattr(labels[label], "group", "")) is not None:
                groups[group].append(Exchange(ended - began, ended, phase))
        covered = Covered(rows["start"], rows["end"])
        return groups, float((covered.ends - covered.starts).sum())

    def _add_piece(self, step: TracedStep, start: float, end: float, keeps_all: bool) -> None:
        own, labels = slice(*np.searchsorted(self._launched, (start, end))), self._events.labels
        calls = self._calls[slice(*np.searchsorted(self._call_moments, (start, end)))]
        work, shares = self._work[own], self._shares[own]
        activities = [
            Activity._make(
                (*(known := labels[label].activity)[:4], began, ended, number, *known[7:])
            )
            for began, ended, _, label, number in work.tolist()
        ]
        left = np.full(len(work), True)
        for index, thread in reversed(
            list(enumerate(self._threads))
        ):  # the main one takes the rest
            own_calls = calls[calls["thread"] == thread]
            mine = left & np.isin(work["number"], own_calls["number"]) if index else left
            left = left & ~mine
            slices = cells.sliced(
                self.places.stretches(thread, start, end),
                self._operators_of(index, start, end),
                COMPOSITES.__contains__,
                _FREE,
            )
            launched = [activities[at] for at in np.flatnonzero(mine).tolist()]
            found = cells.tallied(
                slices, launched, self._waits(own_calls), _FREE, shares[mine].tolist()
            )
            runs_the_step = thread in (self._autograd.main, self._autograd.thread)
            if runs_the_step:
                self._add_idle(found, slices)
                step.slices += [slices] if keeps_all else []
            for cell, spent in found.items():
                spent.host, spent.wait = (spent.host, spent.wait) if runs_the_step else (0.0, 0.0)
                if runs_the_step or spent.device:
                    tally = step.tallies[cells.naming_compiled_code(cell)]
                    tally.add(spent)
                    tally.work += spent.work if keeps_all else []
        if keeps_all:
            earlier = step.trace.activities if step.trace else ()
            step.trace = Trace((*earlier, *activities), step.window.start, step.window.end)

    def _operators_of(self, index: int, start: float, end: float) -> list[OperatorCall]:
        first = np.searchsorted(self._reach[index], start, "right")
        rows = self._operators[index][first : np.searchsorted(self._starts[index], end)]
        labels = self._events.labels
        return [
            OperatorCall((own := labels[label]).name, began, ended, own.shapes)
            for began, ended, _, label, _ in rows.tolist()
        ]

    def _waits(self, calls: Rows) -> list[HostCall]:
        """Each call, shortened to the time in which the GPU worked: only then can it be waiting."""
        middle, half = middles(calls), self._busy.between(calls["start"], calls["end"]) / 2
        rows = each_row(calls["label"], middle - half, middle + half, calls["number"])
        return [HostCall(self._events.labels[label], *rest) for label, *rest in rows]

    def _add_idle(self, tallies: dict[Cell, Spent], slices: Sequence[Slice]) -> None:
        if len(self._work):
            moments = np.array([piece.start for piece in slices])
            gaps = np.diff(moments) - self._busy.between(moments[:-1], moments[1:])
            for index in np.flatnonzero(gaps > 0).tolist():
                if cell := slices[index].cell:
                    tallies[cell].idle += gaps.item(index)
