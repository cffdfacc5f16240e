"""A file's steps, each with what its places and operators cost, as for a live profile."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from truelap.core.log import progress_bar
from truelap.trace import cells
from truelap.trace.cells import Cell, EventCosts, Slice, Spent
from truelap.trace.exported.columns import Column, Covered, Rows, are_outermost, each_row, middles
from truelap.trace.exported.composites import COMPOSITES
from truelap.trace.exported.event_tables import Events
from truelap.trace.exported.launches import launches_of
from truelap.trace.exported.passes_in_file import autograd_in
from truelap.trace.exported.places import Places
from truelap.trace.exported.step_windows import Window, windows_of
from truelap.trace.exported.vocabulary import Kind, Signature
from truelap.trace.model import Activity, HostCall, OperatorCall, Trace

_AT_A_TIME = 20_000  # events of one kind and thread that become Python objects
_MOST_PIECES = 12  # of that size in a step that is kept for its timeline and its kernels' limits
_FREE = EventCosts(0, 0, 0)  # what recording cost is not known, so it stays in the host's times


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
    # Of a file's last step, if it is small enough: its GPU work, and the host's slices by thread.
    trace: Trace | None = None
    slices: list[list[Slice]] = field(default_factory=list)


class _ThreadOperators(NamedTuple):
    rows: Rows  # without those inside an operator that does work
    starts: Column
    reach: Column  # the latest end so far


class FileSteps:
    def __init__(self, events: Events) -> None:
        self._events, self._labels = events, events.labels
        self._autograd = autograd = autograd_in(events.tables)
        others = np.unique(events.tables[Kind.OPERATOR]["thread"]).tolist()
        threads = list(dict.fromkeys([autograd.main, autograd.thread, *others]))
        self.places = Places(events, autograd, threads)
        self._launches = launches_of(events, autograd, threads)
        self.windows, self._busy = windows_of(events, self._launches)
        self._operators = {thread: self._outermost(thread) for thread in threads}
        self._collectives_on_host = events.tables[Kind.COLLECTIVE]["start"].copy()
        moments = [self._launches.moments, self._launches.call_moments]
        for thread, own in self._operators.items():
            moments += [own.starts, *self.places.changes(thread)]
        self._cuts = np.unique(np.concatenate([each[_AT_A_TIME::_AT_A_TIME] for each in moments]))

    def __iter__(self) -> Iterator[TracedStep]:
        return map(self._step, self.windows)

    def _outermost(self, thread: int) -> _ThreadOperators:
        rows = self._events.tables[Kind.OPERATOR]
        rows = rows[rows["thread"] == thread]
        is_composite = self._events.by_label(Signature, lambda label: label.name in COMPOSITES)
        rows = rows[are_outermost(rows, can_hold=~is_composite[rows["label"]])]
        return _ThreadOperators(rows, rows["start"].copy(), np.maximum.accumulate(rows["end"]))

    def _step(self, window: Window) -> TracedStep:
        edges = window.edges
        step = TracedStep(window, *self._collectives(*edges))
        cuts = self._cuts[slice(*np.searchsorted(self._cuts, edges, "right"))].tolist()
        if window is self.windows[-1] and len(cuts) < _MOST_PIECES:
            step.trace = Trace((), *edges)
        for start, end in pairwise(sorted({*edges, *cuts})):
            if cuts:  # only a long trace has any
                progress_bar("adding up", start / self.windows[-1].end)
            self._add_piece(step, start, end)
        return step

    def _collectives(self, start: float, end: float) -> tuple[dict[str, list[Exchange]], float]:
        """Those of the GPU; if it has no work, those of the host."""
        launches = self._launches
        if len(launches.work):
            own = launches.between(start, end)
            is_collective = launches.is_collective[own]
            rows, moments = launches.work[own][is_collective], launches.moments[own][is_collective]
        else:
            own = slice(*np.searchsorted(self._collectives_on_host, (start, end)))
            rows, moments = (
                self._events.tables[Kind.COLLECTIVE][own],
                self._collectives_on_host[own],
            )
        groups, phases = defaultdict[str, list[Exchange]](list), self.places.phases_at(moments)
        for (began, ended, _, label, _), phase in zip(rows.tolist(), phases, strict=True):
            if (group := getattr(self._labels[label], "group", "")) is not None:
                groups[group].append(Exchange(ended - began, ended, phase))
        covered = Covered(rows["start"], rows["end"])
        return groups, float((covered.ends - covered.starts).sum())

    def _add_piece(self, step: TracedStep, start: float, end: float) -> None:
        own, calls = self._launches.between(start, end), self._launches.calls_between(start, end)
        work, shares = self._launches.work[own], self._launches.shares[own]
        activities = self._activities(work)
        threads = np.full(len(work), self._autograd.main)  # which takes those without a launch
        for thread in list(self._operators)[1:]:
            threads[np.isin(work["number"], calls["number"][calls["thread"] == thread])] = thread
        for thread in self._operators:
            slices, is_own = self._slices(thread, start, end), threads == thread
            launched = list(compress(activities, is_own.tolist()))
            waits = self._waits(calls[calls["thread"] == thread])
            found = cells.tallied(slices, launched, waits, _FREE, shares[is_own].tolist())
            if thread in (self._autograd.main, self._autograd.thread):
                self._add_idle(found, slices)
                step.slices += [slices] if step.trace else []
            else:  # its host time runs beside the step's
                found = {cell: spent for cell, spent in found.items() if spent.device}
                for spent in found.values():
                    spent.host = spent.wait = 0.0
            for cell, spent in found.items():
                (tally := step.tallies[cells.naming_compiled_code(cell)]).add(spent)
                tally.work += spent.work if step.trace else []
        if step.trace:
            step.trace = Trace((*step.trace.activities, *activities), *step.window.edges)

    def _activities(self, work: Rows) -> list[Activity]:
        return [
            Activity._make(
                (*(own := self._labels[label].activity)[:4], start, end, launch, *own[7:])
            )
            for start, end, _, label, launch in work.tolist()
        ]

    def _slices(self, thread: int, start: float, end: float) -> list[Slice]:
        rows, starts, reach = self._operators[thread]
        rows = rows[np.searchsorted(reach, start, "right") : np.searchsorted(starts, end)]
        operators = [
            OperatorCall((own := self._labels[label]).name, began, ended, own.shapes)
            for began, ended, _, label, _ in rows.tolist()
        ]
        stretches = self.places.stretches(thread, start, end)
        return cells.sliced(stretches, operators, COMPOSITES.__contains__, _FREE)

    def _waits(self, calls: Rows) -> list[HostCall]:
        """Each call, shortened to the time in which the GPU worked: only then can it be waiting."""
        middle, half = middles(calls), self._busy.between(calls["start"], calls["end"]) / 2
        rows = each_row(calls["label"], middle - half, middle + half, calls["number"])
        return [HostCall(self._labels[label], *rest) for label, *rest in rows]

    def _add_idle(self, tallies: dict[Cell, Spent], slices: Sequence[Slice]) -> None:
        if len(self._launches.work):
            moments = np.array([piece.start for piece in slices])
            gaps = np.diff(moments) - self._busy.between(moments[:-1], moments[1:])
            for piece, gap in zip(slices, gaps.tolist(), strict=False):
                if gap > 0 and piece.cell:
                    tallies[piece.cell].idle += gap
